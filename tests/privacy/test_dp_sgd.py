"""Records are drawn, clipped and noised as the accountant assumes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from scipy import stats

import tffrun
from tffrun.modeling import digests, networks, record_gradients
from tffrun.modeling.detached import Detached
from tffrun.modeling.values import positions

PRIVATE = {"dp_unit": "record", "clients": 1, "eval_fraction": 0, "progress": False}


MODELS = {
    "dense": lambda k: ((6,), [k.Dense(5, "relu", kernel_regularizer="l2")]),
    "convolutions": lambda k: (
        (11, 10, 2),
        [
            k.Conv2D(6, 3, 2, "same", activation="relu"),
            k.Conv2D(5, (2, 3), 1, "same", dilation_rate=(2, 1), activation="tanh"),
            k.MaxPool2D(2, 1),
            k.Conv2D(6, 2, 2, activation="relu"),
            k.GroupNormalization(2),
            k.Flatten(),
        ],
    ),
    "steps": lambda k: ((4, 3), [k.Dense(4), k.Conv1D(3, 2), k.LSTM(3)]),
    "ids": lambda k: ((4,), [k.Embedding(9, 3), k.LayerNormalization(), k.Flatten()]),
    "mixing": lambda k: (
        (6,),
        [k.Dense(4), k.Lambda(lambda x: x * tf.reduce_mean(x, 0))],
    ),
}


@pytest.mark.parametrize("api", [keras, tf_keras], ids=["3", "2"])
@pytest.mark.parametrize("name", MODELS)
def test_the_sum_is_that_of_each_records_own_clipped_gradient(api, name):
    api.utils.set_random_seed(0)
    shape, layers = MODELS[name](api.layers)
    model = api.Sequential([api.Input(shape), *layers, api.layers.Dense(2)])
    network, rng = networks.of(model), np.random.default_rng(0)
    x = rng.uniform(0, 8, (9, *shape)).astype(np.float32)
    weights = np.float32([1, 1e-4, 50, np.nan, 1, np.inf, 1, 1e30, 1])
    counts = np.arange(9) != 4

    def loss_of(batch):
        return tf.reduce_sum(model(batch[0]) ** 2) * batch[1][0] + sum(model.losses)

    expected = [np.zeros(each.shape) for each in network.trainable]
    for row in 0, 1, 2, 6, 8:
        with tf.GradientTape() as tape:
            loss = loss_of((x[row : row + 1], weights[row : row + 1]))
        own = list(map(tf.convert_to_tensor, tape.gradient(loss, network.trainable)))
        for total, each in zip(
            expected, tf.clip_by_global_norm(own, 2)[0], strict=True
        ):
            total += each.numpy()
    specs = tf.TensorSpec([None, *shape]), tf.TensorSpec([None])
    found = tf.function(
        lambda *batch: record_gradients.clipped_sum(
            network, loss_of, batch, counts, 2.0
        ),
        specs,
        autograph=False,
    )(x, weights)
    tf.random.set_seed(None)

    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=2e-5)


def counter(size, *layers):
    """With the loss of `train`, each weight's gradient is its own input."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    return keras.Sequential([keras.Input((size,)), *layers, dense])


def train(x, out, model=None, **settings):
    result = tffrun.train(
        data=(x, np.zeros(len(x))),
        model=model or counter(x.shape[1]),
        loss=lambda y, output: -output,
        task="regression",
        public_data=(x, np.arange(len(x)) + 0.5),
        out=out,
        **PRIVATE | {"rounds": 1, "client_lr": 1} | settings,
    )
    return result.model.get_weights()[-1].ravel()


@pytest.fixture(params=["tensorflow", "compiled"])
def engine(request, addresses):
    """With a seed everywhere that one can be set."""
    tf.random.set_seed(1)
    with tffrun.connect(addresses, engine=request.param, seed=1):
        yield
    tf.random.set_seed(None)


def test_each_record_is_drawn_by_itself_and_in_secret(engine, tmp_path):
    settings = {
        "batch_size": 100,
        "dp_noise_multiplier": 1e-9,
        "epochs": 2,
        "rounds": 2,
    }
    x = 3 * np.eye(400, dtype=np.float32)

    runs = [100 * train(x, tmp_path / name, **settings) for name in "ab"]

    np.testing.assert_allclose(runs, np.round(runs), atol=1e-3)  # Clipped to 1.
    draws = np.round(runs).astype(int)
    expected = 800 * np.diff([0, *stats.binom.cdf(range(1, 8), 16, 0.25), 1])
    seen = np.bincount(np.clip(draws.ravel(), 1, 8))[1:]
    assert stats.chisquare(seen, expected).pvalue > 1e-9
    assert abs(np.corrcoef(draws)[0, 1]) < 0.35


def test_each_step_has_fresh_noise_even_if_nothing_is_drawn(engine, tmp_path):
    settings = {"batch_size": 1, "dp_noise_multiplier": 3, "dp_clip": 2, "rounds": 2}
    x = np.zeros((8, 20_000), np.float32)

    runs = [train(x, tmp_path / name, **settings) / (3 * 2 * 16**0.5) for name in "ab"]

    assert stats.kstest(np.ravel(runs), "norm").pvalue > 1e-9
    assert abs(np.corrcoef([*runs, np.roll(runs[0], 10_000)])[0, 1:]).max() < 0.06


def test_each_record_has_a_dropout_mask_of_its_own(cluster, tmp_path):
    settings = {"batch_size": 400, "dp_noise_multiplier": 1e-9, "dp_clip": 99}
    model = counter(50, keras.layers.Dropout(0.5))

    weights = train(np.ones((400, 50), np.float32), tmp_path, model, **settings)

    assert 0.02 < weights.std() < 0.1 and weights.mean() == pytest.approx(1, abs=0.05)


def test_a_recurrent_model_learns(cluster, tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 4, 2)).astype(np.float32)
    data = x, (x[:, -1, 0] > 0).astype(int)
    layers = keras.Input((4, 2)), keras.layers.GRU(4), keras.layers.Dense(2)
    settings = PRIVATE | {"eval_fraction": 0.25, "client_lr": 1, "rounds": 8}

    result = tffrun.train(
        data=data,
        public_data=data,
        model=keras.Sequential(layers),
        dp_noise_multiplier=0.1,
        out=tmp_path,
        **settings,
    )

    assert result.history[-1]["eval_accuracy"] > 0.8


def test_a_recurrent_models_step_has_the_same_digest_each_time():
    layers = keras.Input((3, 2)), keras.layers.SimpleRNN(2)
    network = networks.of(keras.Sequential(layers))

    def loss_of(record):
        return tf.reduce_sum(network.model(record))

    def step(x):
        return record_gradients.clipped_sum(network, loss_of, x, x[:, 0, 0] > 0, 1.0)

    traces = [Detached.of(network, step, tf.TensorSpec([None, 3, 2])) for _ in range(4)]

    assert len({digests.of_trace(each) for each in traces}) == 1


def test_no_vocabulary_lets_a_records_encoding_depend_on_another_record():
    places = positions(tf.constant(["new", "b", "other"]), ["a", "a", "a", "b"])

    assert places.numpy().tolist() == [0, 2, 0]
