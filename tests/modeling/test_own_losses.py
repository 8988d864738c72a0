"""What a user's model brings along: its loss, metrics, dtypes and random seeds."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tf_keras

import tffrun

N = 40
rng = np.random.default_rng(0)
X = rng.normal(size=(N, 3)).astype("f4")
both = pytest.mark.parametrize("api", [keras, tf_keras], ids=["Keras 3", "Keras 2"])


@pytest.fixture
def train(cluster, tmp_path):
    def train(data, model, **settings):
        """Three steps of one client on all of its records."""
        usual = {"clients": 1, "batch_size": N, "epochs": 3, "rounds": 1}
        usual |= {"eval_data": data, "out": tmp_path / "run"}
        return tffrun.train(cluster, data=data, model=model, **usual | settings)

    return train


def line(api, outputs, inputs=3, **options):
    dense = api.layers.Dense(outputs, kernel_initializer="zeros", **options)
    return api.Sequential([api.Input([inputs]), dense])


def assert_is_fit(result, twin, x, y, loss, **options):
    api = keras if isinstance(twin, keras.Model) else tf_keras
    twin.compile(api.optimizers.SGD(0.05), loss, jit_compile=False)
    twin.fit(x, y, batch_size=N, epochs=3, verbose=0, **options)
    for ours, theirs in zip(
        result.model.get_weights(), twin.get_weights(), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert result.history[-1]["eval_loss"] == pytest.approx(
        twin.evaluate(x, y, batch_size=N, verbose=0), rel=1e-4
    )


def pinball(y, quantiles):
    error = tf.reshape(y, [-1, 1]) - quantiles
    return tf.reduce_mean(tf.maximum([0.1, 0.9] * error, [-0.9, -0.1] * error), -1)


def cox(y, risk):
    at_risk = tf.cast(y[None, :, 0] >= y[:, None, 0], tf.float32)
    return -y[:, 1] * (risk[:, 0] - tf.math.log(at_risk @ tf.exp(risk))[:, 0])


@both
def test_quantiles_of_whole_numbers_are_trained_and_predicted(train, tmp_path, api):
    def build():
        model = line(api, 2)
        model.compile(loss=pinball)
        return model

    days = rng.integers(3, 9, N)

    result = train((X, days), build)

    assert_is_fit(result, twin := line(api, 2), X, days.astype("f4"), pinball)
    scored = tffrun.predict(result.out, (X, days), tmp_path / "p.csv", model=build)
    assert scored.metrics == pytest.approx({"loss": result.history[-1]["eval_loss"]})
    np.testing.assert_allclose(pd.read_csv(scored.out), twin(X), atol=1e-5)
    assert not tffrun.predict(result.out, (X, days), tmp_path / "p.csv").metrics


def test_a_given_loss_gets_a_label_of_another_shape_and_the_files_columns(train):
    table = pd.DataFrame(X * [1, 5, 1], columns=["z", "a", "m"])
    label = pd.DataFrame({"time": rng.exponential(size=N), "event": np.arange(N) % 2})

    result = train(
        table.join(label), line(keras, 1), label_columns=["time", "event"], loss=cox
    )

    assert_is_fit(result, line(keras, 1), table.to_numpy(), label.to_numpy("f4"), cox)


@both
def test_ignored_pixels_count_in_no_loss_and_no_accuracy(train, api):
    def build():
        first = api.layers.Dense(3, kernel_initializer="zeros")
        return api.Sequential([api.Input([4, 4, 2]), first])

    x, y = rng.normal(size=(N, 4, 4, 2)), rng.choice([0, 1, 2, 255], (N, 4, 4))
    loss = api.losses.SparseCategoricalCrossentropy(True, ignore_class=255)
    (model := build()).compile(loss=loss)

    result = train((x, y), model)

    assert_is_fit(result, twin := build(), x, y, loss)
    right = (np.argmax(twin(x), -1) == y)[y != 255]
    assert result.history[-1]["eval_accuracy"] == pytest.approx(right.mean())


@pytest.mark.parametrize("classes", [2, 3])
def test_a_mask_with_one_channel_has_classes(train, classes):
    def build():
        outputs, activation = (1, "sigmoid") if classes == 2 else (3, "softmax")
        pixels = keras.layers.Conv2D(
            outputs, 1, activation=activation, kernel_initializer="zeros"
        )
        return keras.Sequential([keras.Input([4, 4, 3]), pixels])

    x, y = (
        rng.normal(size=(N, 4, 4, 3)),
        rng.integers(classes, size=(N, 4, 4, 1)).astype("f4"),
    )
    loss = "dice" if classes == 2 else "sparse_categorical_crossentropy"
    (model := build()).compile(loss=loss)

    result = train((x, y), model)

    assert_is_fit(result, twin := build(), x, y, loss)
    guesses = twin(x).numpy()[..., 0] > 0.5 if classes == 2 else np.argmax(twin(x), -1)
    assert result.history[-1]["eval_accuracy"] == pytest.approx(
        np.mean(guesses == y[..., 0])
    )


def test_a_distance_is_not_turned_into_a_probability(train):
    def contrastive(y, distance):
        return y * distance**2 + (1 - y) * tf.nn.relu(1 - distance) ** 2

    result = train(
        (X, np.arange(N) % 2), line(keras, 1, activation="softplus"), loss=contrastive
    )

    twin = line(keras, 1, activation="softplus")
    assert_is_fit(result, twin, X, np.arange(N) % 2, contrastive)
    np.testing.assert_allclose(result.model(X), twin(X), atol=1e-5)
    assert "eval_accuracy" not in result.history[-1]


def test_weights_that_only_training_reads_carry_over_to_the_next_round(train):
    class Annealed(keras.layers.Layer):
        def build(self, _):
            self.steps = self.add_weight(
                shape=[], initializer="zeros", dtype="int32", trainable=False
            )

        def call(self, x, training=False):
            if not training:
                return x
            self.steps.assign_add(1)
            return x * keras.ops.cast(self.steps, "float32")

    def build():
        spectral = keras.layers.SpectralNormalization(keras.layers.Dense(3))
        return keras.Sequential(
            [keras.Input([3]), spectral, Annealed(), keras.layers.Dense(1)]
        )

    (twin := build()).set_weights((model := build()).get_weights())

    result = train((X, X[:, 0]), model, rounds=3, epochs=1)

    assert_is_fit(result, twin, X, X[:, 0], "mse")


def test_labels_from_1_are_not_renumbered_for_a_compiled_loss(prepare):
    (model := line(keras, 3, activation="softmax")).compile(
        loss="sparse_categorical_crossentropy"
    )
    data = X, 1 + np.arange(N) % 3

    with pytest.raises(tffrun.Error, match=r"labels go from 1 to 3.*--loss=default"):
        prepare(data=data, model=model)
    assert prepare(
        data=data, model=model, loss="default"
    ).data.encoding.target.classes == [1, 2, 3]


def test_whole_labels_are_taken_for_classes_only_without_a_loss(prepare, caplog):
    def compiled():
        model = line(keras, 1)
        model.compile(loss="mse")
        return model

    data = X, np.arange(N) % 4 + 140
    prepare(data=data, model=compiled)
    assert "taken for classes" not in caplog.text
    prepare(data=data)
    assert "140 to 143 are taken for classes" in caplog.text


def test_a_loss_of_probabilities_is_refused_for_a_built_in_models_logits(prepare):
    with pytest.raises(tffrun.Error, match="from_logits=True"):
        prepare(
            data=(X, np.arange(N) % 3),
            loss=keras.losses.SparseCategoricalCrossentropy(),
        )


def test_balanced_classes_and_a_given_metric_are_as_in_fit(train):
    y = (X[:, 0] > 0.6).astype(int)
    keras.metrics.AUC()  # The next one is numbered.
    (model := line(keras, 1, activation="sigmoid")).compile(loss="binary_crossentropy")
    metrics = [keras.metrics.AUC(num_thresholds=5), keras.metrics.FalseNegatives()]

    result = train(
        (X, y),
        model,
        class_weight="balanced",
        metrics=metrics,
        monitor="false_negatives",
    )

    twin, weights = (
        line(keras, 1, activation="sigmoid"),
        dict(enumerate(N / 2 / np.bincount(y))),
    )
    assert_is_fit(result, twin, X, y, "binary_crossentropy", class_weight=weights)
    row = result.history[-1]
    assert row["eval_auc"] == pytest.approx(
        float(keras.metrics.AUC(num_thresholds=5)(y, twin(X)))
    )
    assert row["eval_false_negatives"] == np.sum((np.ravel(twin(X)) <= 0.5) & (y == 1))


@both
def test_an_autoencoder_needs_no_label(train, tmp_path, api):
    result = train(pd.DataFrame(X, columns=["c", "b", "a"]), line(api, 3))

    assert_is_fit(result, twin := line(api, 3), X, X, "mse")
    new = pd.DataFrame(X[:, ::-1], columns=["a", "b", "c"])
    scored = tffrun.predict(result.out, new, tmp_path / "p.csv")
    np.testing.assert_allclose(pd.read_csv(scored.out), twin(X), atol=1e-5)
    assert scored.metrics["loss"] == pytest.approx(result.history[-1]["eval_loss"])


@pytest.mark.parametrize("shape", [(3,), (3, 2)])
def test_a_built_in_model_is_an_autoencoder_on_request(train, tmp_path, shape):
    x = np.random.default_rng(0).normal(size=(N, *shape))
    data = x, np.arange(N) % 2

    train(data, "2nn", task="reconstruction", eval_every=1)
    result = train(data, "2nn", task="reconstruction", eval_every=1, rounds=9)

    assert result.history[-1]["eval_loss"] < result.history[0]["eval_loss"] / 2
    scored = tffrun.predict(result.out, data, tmp_path / "p.csv")
    assert scored.metrics["loss"] == pytest.approx(result.history[-1]["eval_loss"])


def test_a_forgotten_label_is_not_taken_for_an_autoencoder(prepare):
    table = pd.DataFrame(X, columns=["a", "b", "outcome"])

    with pytest.raises(tffrun.Error, match="Say with --label_column"):
        prepare(data=table, model=lambda shape, outputs: line(keras, outputs))


@both
@pytest.mark.parametrize("kind", ["array", "table"])
def test_a_subclass_gets_whole_numbers_as_such(train, tmp_path, api, kind):
    class Rows(api.Model):
        def __init__(self):
            super().__init__()
            self.rows = self.add_weight(name="rows", shape=[5, 2], initializer="zeros")

        def call(self, ids):
            return tf.reduce_sum(tf.gather(self.rows, ids), 1)

    ids, y = rng.integers(5, size=(N, 2)), np.arange(N) % 2
    table = pd.DataFrame(ids, columns=["u", "i"]).assign(y=y)

    result = train((ids, y) if kind == "array" else table, Rows)

    assert_is_fit(
        result, Rows(), ids, y, api.losses.SparseCategoricalCrossentropy(True)
    )
    if kind == "table":
        with pytest.raises(tffrun.Error, match=r"'u' as whole numbers.*0\.5"):
            tffrun.predict(
                result.out, table.assign(u=0.5), tmp_path / "p.csv", model=Rows
            )


@both
@pytest.mark.parametrize("engine", ["tensorflow", "compiled"])
def test_seeded_dropout_moves_on_between_clients_and_rounds(
    addresses, tmp_path, api, engine
):
    def trained(clients, rounds):
        model = api.Sequential(
            [api.Input([200]), api.layers.Dropout(0.5, seed=1), line(api, 1, 200)]
        )
        result = tffrun.train(
            data=(np.ones((clients, 200)), np.full(clients, 0.5)),
            model=model,
            clients=clients,
            clients_per_round=clients,
            eval_fraction=0,
            client_lr=1e-4,
            rounds=rounds,
            out=tmp_path / f"{clients}-{rounds}",
        )
        return np.count_nonzero(result.model.get_weights()[0])

    with tffrun.connect(addresses, engine=engine):
        assert (
            165 < trained(clients=2, rounds=2) < 200
        )  # One mask of two would give 150.


def test_augmenting_layers_with_one_seed_still_agree(train):
    image = keras.Input([2, 2, 1])
    flipped = [keras.layers.RandomFlip(seed=7)(image) for _ in range(2)]
    output = line(keras, 1, 8)(
        keras.layers.Flatten()(
            keras.ops.concatenate([flipped[0] - flipped[1], flipped[0] - image], -1)
        )
    )

    result = train((rng.normal(size=(N, 2, 2, 1)), X[:, 0]), keras.Model(image, output))

    same, other = result.model.get_weights()[0].reshape(4, 2).T
    assert not same.any() and other.all()


def test_augmentation_gives_the_same_run_on_both_engines(addresses, tmp_path):
    def build():
        layers = keras.layers
        random = [
            layers.RandomRotation(0.2),
            layers.RandomZoom(0.2),
            layers.RandomFlip(),
        ]
        return keras.Sequential(
            [keras.Input([5, 5, 2]), *random, layers.Flatten(), layers.Dense(2)]
        )

    data, weights = (rng.normal(size=(50, 5, 5, 2)), np.arange(50) % 2), []
    for engine in "tensorflow", "compiled":
        with tffrun.connect(addresses, engine=engine):
            result = tffrun.train(
                data=data, model=build, rounds=2, out=tmp_path / engine
            )
        weights.append(result.model.get_weights()[0])

    np.testing.assert_allclose(*weights, atol=1e-5)


def test_loss_scaling_keeps_tiny_gradients_and_skips_an_overflow(train, tmp_path):
    def build():
        dense = keras.layers.Dense(
            1, use_bias=False, kernel_initializer="zeros", dtype="mixed_float16"
        )
        return keras.Sequential(
            [
                keras.Input([1]),
                dense,
                keras.layers.Activation("linear", dtype="float32"),
            ]
        )

    def weight(x, y, **settings):
        data = np.full((N, 1), x), np.full(N, y)
        out = tmp_path / str(y)
        return (
            train(data, build, task="regression", epochs=1, out=out, **settings)
            .model.get_weights()[0]
            .item()
        )

    assert weight(1.0, 1e-7) == pytest.approx(
        0.05 * 2e-7, rel=0.01
    )  # 5e-9 a record is 0 in float16.
    # The gradient of 12 overflows at the scales 2^15 to 2^13, which takes three rounds.
    assert weight(1.0, 6.0, rounds=4) == pytest.approx(0.05 * 12, rel=0.01)


def test_a_runs_own_regression_model_trains_on_as_it_did(train, tmp_path):
    table = pd.DataFrame({"area": 70 + 15 * X[:, 0], "y": 300 + 20 * X[:, 0]})
    first = train(table, "logreg", out=tmp_path / "first")

    again = train(table, first.out / "model.keras")

    whole = train(table, "logreg", epochs=6, out=tmp_path / "whole")
    assert again.history[-1]["eval_mae"] == pytest.approx(
        whole.history[-1]["eval_mae"], rel=1e-3
    )


@pytest.mark.parametrize("unit", [1, 3e4])
def test_robust_training_guards_the_batch_statistics(cluster, tmp_path, unit):
    x, site = np.tile([-1.0, 1.0], 50), np.arange(100) // 10
    data = {"x": unit * np.where(site, x, 1e4 * x)[:, None], "y": x + 0.5, "site": site}

    def build():
        normalised = keras.layers.BatchNormalization(momentum=0.5)
        return keras.Sequential([keras.Input([1]), normalised, keras.layers.Dense(1)])

    result = tffrun.train(
        data=data,
        client_column="site",
        model=build,
        robust=True,
        eval_fraction=0,
        rounds=8,
        out=tmp_path,
    )

    _, variance = result.model.non_trainable_weights
    assert variance.numpy() == pytest.approx(unit**2, rel=0.02)
