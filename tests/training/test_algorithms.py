"""Linear regression on two clients, each taking full-batch steps, against NumPy."""

import numpy as np
import pytest
from tensorflow import keras

import tffrun
from tffrun.apps.training import schedules

X = np.array([-1.0, 1.0, -1.0, 1.0, 1.0, -1.0])  # Already standard, like Y.
Y = np.array([-1.0, 1.0, 1.0, 1.0, -1.0, -1.0])
CLIENTS = [slice(0, 2), slice(2, 6)]
RATE = 0.1


def line(shape, outputs):
    return keras.Sequential([keras.layers.Dense(1, None, False, "zeros")])


class Wide(keras.layers.Layer):
    """Its gradient takes 30,000 different values."""

    def build(self, shape):
        self.kernel = self.add_weight("kernel", [30_000], initializer="zeros")

    def call(self, x):
        return x * keras.backend.sum(self.kernel * np.linspace(0, 0.01, 30_000))


@pytest.fixture
def train(cluster, tmp_path):
    np.savez(tmp_path / "line.npz", x=X, y=Y, site=[0, 0, 1, 1, 1, 1])

    def train(model=line, **settings):
        result = tffrun.train(
            cluster,
            data=tmp_path / "line.npz",
            client_column="site",
            task="regression",
            eval_fraction=0,
            client_lr=RATE,
            model=model,
            out=tmp_path / "run",
            **settings,
        )
        return result.model.get_weights()[0].ravel(), result.history

    return train


def gradient(slope, rows=slice(None)):
    return np.mean(2 * (slope * X[rows] - Y[rows]) * X[rows])


def mean_update(slope, epochs, mu=0.0):
    updates = []
    for rows in CLIENTS:
        local = slope
        for _ in range(epochs):
            local -= RATE * (gradient(local, rows) + mu * (local - slope))
        updates.append(slope - local)
    return np.average(updates, weights=[2, 4])


def test_fedprox_with_server_momentum(train):
    slope = velocity = 0.0
    for _ in range(3):
        velocity = 0.9 * velocity + mean_update(slope, epochs=2, mu=3)
        slope -= velocity
    weights, _ = train(
        algorithm="fedprox",
        proximal_strength=3,
        server_momentum=0.9,
        epochs=2,
        rounds=3,
    )
    assert weights == pytest.approx([slope], rel=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "optimizer"), [("fedavg", "adam"), ("fedsgd", "yogi")]
)
def test_adaptive_server_optimizers(train, algorithm, optimizer):
    slope, first, second = 0.0, 0.0, 1e-6 * (optimizer == "yogi")
    for step in range(1, 7):
        update = gradient(slope) if algorithm == "fedsgd" else mean_update(slope, 1)
        first += 0.1 * (update - first)
        change = update**2 - second
        second += 0.001 * (
            np.sign(change) * update**2 if optimizer == "yogi" else change
        )
        rate = 0.2 * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        slope -= rate * first / (np.sqrt(second) + 1e-3)
    weights, _ = train(
        algorithm=algorithm, server_optimizer=optimizer, server_lr=0.2, rounds=6
    )
    assert weights == pytest.approx([slope], rel=1e-4)


def test_a_recipe_on_the_clients_with_adagrad_at_the_server(train):
    slope = squares = 0.0
    for rate in RATE * np.array([0.5, 1, 1, 0.5]):  # Warm-up, then half of a cosine.
        updates = []
        for rows in CLIENTS:
            local, velocity = slope, 0.0
            for _ in range(3):
                step = np.clip(gradient(local, rows), -1.5, 1.5) + 0.3 * local
                velocity = 0.5 * velocity + step
                local -= rate * velocity
            updates.append(slope - local)
        update = np.average(updates, weights=[2, 4])
        squares += update**2
        slope -= 0.1 * update / np.sqrt(squares + 1e-6)
    weights, history = train(
        rounds=4,
        epochs=9,
        max_steps=3,
        client_momentum=0.5,
        clip_norm=1.5,
        weight_decay=0.3,
        client_lr_schedule="cosine",
        warmup_rounds=2,
        server_optimizer="adagrad",
        server_lr=0.1,
    )
    assert weights == pytest.approx([slope], rel=1e-4)
    assert [row["client_lr"] for row in history] == pytest.approx(
        [0.05, 0.1, 0.1, 0.05]
    )


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        ("exponential:0.5", [1, 0.5, 0.25, 0.125]),
        ("step", [1, 1, 0.1, 0.1]),
        ("step:3:0.5", [1, 1, 1, 0.5]),
    ],
)
def test_schedules(schedule, shares):
    whole = schedules.completed(schedule, 6)
    assert [schedules.share(whole, 0, n) for n in (1, 2, 3, 4)] == pytest.approx(shares)


def test_mime_lite_gives_clients_the_servers_momentum(train):
    slope = velocity = 0.0
    for rate in RATE * 0.5 ** np.arange(3):
        ends = []
        for rows in CLIENTS:
            local = slope
            for _ in range(2):
                local -= rate * (0.9 * velocity + gradient(local, rows))
            ends.append(local)
        slope, velocity = (
            np.average(ends, weights=[2, 4]),
            0.9 * velocity + gradient(slope),
        )
    weights, _ = train(
        algorithm="mime_lite", epochs=2, rounds=3, client_lr_schedule="exponential:0.5"
    )
    assert weights == pytest.approx([slope], rel=1e-4)


def test_pooled_training_is_descent_on_all_records(train):
    slope = 0.0
    for _ in range(6):
        slope -= RATE * gradient(slope)
    weights, _ = train(algorithm="pooled", epochs=3, rounds=2, batch_size=10**7)
    assert weights == pytest.approx([slope], rel=1e-4)


@pytest.mark.parametrize("size", [1e6, 1e30])
def test_robust_training_outlasts_a_faulty_client(cluster, tmp_path, size):
    x, site = np.tile([-1.0, 1.0], 50), np.arange(100) // 10
    np.savez(tmp_path / "faulty.npz", x=np.where(site, x, x * size), y=x, site=site)
    settings = {"data": tmp_path / "faulty.npz", "client_column": "site", "model": line}
    settings |= {
        "task": "regression",
        "scaling": "raw",
        "eval_fraction": 0,
        "rounds": 4,
    }
    result = tffrun.train(
        cluster, **settings, robust=True, client_lr=0.4, out=tmp_path / "run"
    )
    assert result.model.get_weights()[0].item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    "settings", [{"algorithm": "fedsgd"}, {"algorithm": "fedprox", "compression": True}]
)
def test_batch_statistics_are_averaged_by_records(cluster, tmp_path, settings):
    def model():
        return keras.Sequential(
            [keras.layers.BatchNormalization(momentum=0.0), keras.layers.Dense(1)]
        )

    x = np.array([1.0, 3, 10, 20, 30, 40])
    np.savez(tmp_path / "two.npz", x=x, y=Y, site=[0, 0, 1, 1, 1, 1])
    result = tffrun.train(
        cluster,
        **settings,
        data=tmp_path / "two.npz",
        client_column="site",
        model=model,
        scaling="raw",
        eval_fraction=0,
        rounds=1,
        out=tmp_path / "run",
    )
    mean, variance = result.model.non_trainable_weights
    assert mean.numpy() == pytest.approx(x.mean())
    assert variance.numpy() == pytest.approx(np.average([1, 125], weights=[2, 4]))


def test_compression_sends_256_levels_near_the_true_update(train):
    weights, _ = train(lambda: keras.Sequential([Wide()]), compression=True, rounds=1)
    # The second client's gradient is 0, so only the first one's levels show.
    assert len(set(weights)) <= 256
    exact = -RATE * gradient(0) * np.linspace(0, 0.01, 30_000)
    np.testing.assert_allclose(weights, exact, atol=exact.max() / 200)


def test_privacy_adds_fresh_noise_of_the_stated_size(train, tmp_path, caplog):
    settings = {"dp_noise_multiplier": 100, "dp_clip": 1e-4, "clients_per_round": 1}
    noise = []
    for attempt in "ab":
        weights, history = train(
            lambda: keras.Sequential([Wide()]),
            public_data=tmp_path / "line.npz",
            rounds=9,
            **settings,
        )
        (tmp_path / "run").rename(tmp_path / attempt)
        assert weights.std() == pytest.approx(100 * 1e-4 * 9**0.5, rel=0.03)
        noise.append(weights)
    assert abs(np.corrcoef(noise)[0, 1]) < 0.05
    assert not any("train_loss" in row for row in history)
    assert 0 < history[0]["epsilon"] < history[-1]["epsilon"]
    assert "samples, at rate 0.5, stay secret" in caplog.text
