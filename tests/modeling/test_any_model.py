"""Models that are not compiled train and score as they do with the usual loss."""

import dataclasses
from collections.abc import Callable

import numpy as np
import pytest
import tensorflow as tf
from tensorflow import keras

import tffrun

layers, losses = keras.layers, keras.losses
N, STEPS, RATE = 48, 3, 0.1
rng = np.random.default_rng(0)
VECTORS = rng.normal(size=(N, 4)).astype("f4")
SERIES = rng.normal(size=(N, 5, 2)).astype("f4")
IMAGES = rng.integers(256, size=(N, 6, 6, 3), dtype="u1")
IDS = rng.integers(1, 9, (N, 5)) * (np.arange(5) < rng.integers(2, 6, (N, 1)))
TWO, THREE = np.arange(N) % 2, np.arange(N) % 3
TAGS = rng.integers(2, size=(N, 3))
FORECAST = (SERIES[:, :3, 0] * [1, 2, 3] + 1).astype("f4")
OF_LOGITS = losses.SparseCategoricalCrossentropy(from_logits=True)


class Residual(layers.Layer):
    """Keras cannot rebuild it from its arguments, and its `if` needs AutoGraph."""

    def __init__(self, width, squash):
        super().__init__()
        self.dense, self.squash = layers.Dense(width), squash

    def call(self, x):
        if tf.reduce_max(x) > 100:
            x = x / 100
        self.add_loss(0.01 * tf.reduce_mean(x**2))
        return x + self.squash(self.dense(x))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.norm, self.head = layers.BatchNormalization(), layers.Dense(3)
        self.gain = tf.Variable(2.0)

    def call(self, x, training=None):
        return self.head(self.norm(x, training=training)) * self.gain


def stack(*parts):
    return keras.Sequential(list(parts))


def attention():
    x = keras.Input((5, 2))
    mixed = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 2)(x, x))
    return keras.Model(x, layers.Dense(3)(layers.GlobalAveragePooling1D()(mixed)))


def adapted():
    layer = layers.Normalization()
    layer.adapt(VECTORS * 3 + 1)
    return stack(layer, layers.Dense(3, "softmax"))


def two_inputs():
    ids, series = keras.Input([5], name="ids"), keras.Input([5, 2], name="series")
    known = layers.IntegerLookup(vocabulary=[3, 1, 2])(ids)
    both = layers.Concatenate()([layers.Embedding(4, 2)(known), series])
    return keras.Model([series, ids], layers.Dense(3)(layers.Flatten()(both)))


@dataclasses.dataclass(frozen=True)
class Case:
    build: Callable
    x: object
    y: np.ndarray
    loss: object = OF_LOGITS
    settings: dict = dataclasses.field(default_factory=dict)


CASES = {
    "masked lstm": Case(
        lambda: stack(
            layers.Embedding(9, 3, mask_zero=True), layers.LSTM(4), layers.Dense(3)
        ),
        IDS,
        THREE,
    ),
    "batch norm, frozen or not": Case(
        lambda: stack(
            layers.Rescaling(1 / 255),
            layers.Conv2D(2, 3, trainable=False),
            layers.BatchNormalization(trainable=False),
            layers.Conv2D(2, 3, kernel_regularizer="l2"),
            layers.BatchNormalization(momentum=0.5),
            layers.Flatten(),
            layers.Dense(
                3, "softmax", kernel_constraint=keras.constraints.MaxNorm(0.5)
            ),
        ),
        IMAGES,
        THREE,
        "sparse_categorical_crossentropy",
    ),
    "a layer of one's own": Case(
        lambda: stack(Residual(4, tf.tanh), layers.Dense(1, tf.nn.sigmoid)),
        VECTORS,
        TWO,
        "binary_crossentropy",
    ),
    "subclassed": Case(Subclassed, VECTORS, THREE),
    "gru": Case(
        lambda: stack(layers.Bidirectional(layers.GRU(3)), layers.Dense(3)),
        SERIES,
        THREE,
    ),
    "a forecast": Case(
        lambda: stack(layers.SimpleRNN(4), layers.Dense(3)), SERIES, FORECAST, "mse"
    ),
    "a label for each step": Case(
        lambda: stack(
            layers.Embedding(9, 3, mask_zero=True),
            layers.GRU(3, return_sequences=True),
            layers.Dense(3),
        ),
        IDS,
        IDS % 3,
    ),
    "tags": Case(
        lambda: stack(layers.Dense(3, "sigmoid")), VECTORS, TAGS, "binary_crossentropy"
    ),
    "one-hot labels": Case(
        adapted, VECTORS, np.eye(3)[THREE], "categorical_crossentropy"
    ),
    "attention": Case(attention, SERIES, THREE),
    "two inputs": Case(two_inputs, {"ids": IDS, "series": SERIES}, THREE),
    "a positive amount": Case(
        lambda: stack(layers.Dense(1, "softplus")),
        VECTORS,
        np.abs(VECTORS[:, :1]),
        "poisson",
        {"loss": "poisson"},
    ),
    "a direction": Case(
        lambda: stack(layers.Dense(3)),
        VECTORS,
        FORECAST,
        "cosine_similarity",
        {"loss": "cosine_similarity"},
    ),
    "hinge": Case(
        lambda: stack(layers.Dense(1)), VECTORS, TWO, "hinge", {"loss": "hinge"}
    ),
    "its compiled loss": Case(
        lambda: stack(layers.Dense(3)),
        VECTORS,
        THREE,
        losses.CategoricalCrossentropy(True, 0.2),
        {"loss": "compiled"},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_one_clients_round_is_fit_and_the_score_is_the_saved_models(
    cluster, tmp_path, name
):
    case = CASES[name]
    x, y = case.x, case.y
    network, twin = case.build(), case.build()
    named = x if isinstance(x, dict) else {"x": x}
    plain = (
        {n: v.astype("f4") for n, v in named.items()} if named is x else x.astype("f4")
    )
    for model in (network, twin):
        model(plain)
    twin.compile(keras.optimizers.SGD(RATE), case.loss)
    if case.settings.get("loss") == "compiled":
        network.compile(loss=case.loss)
    twin.set_weights(network.get_weights())
    np.savez(tmp_path / "data.npz", y=y, **named)
    data = dict.fromkeys(["data", "eval_data"], tmp_path / "data.npz")

    result = tffrun.train(
        cluster,
        **data | case.settings,
        model=lambda: network,
        clients=1,
        rounds=1,
        epochs=STEPS,
        batch_size=N,
        client_lr=RATE,
        out=tmp_path / "run",
    )

    targets = np.eye(3)[y] if name == "its compiled loss" else y
    twin.fit(plain, targets, batch_size=N, epochs=STEPS, verbose=0)
    (trained,) = (each for each in result.model.layers if isinstance(each, keras.Model))
    for ours, theirs in zip(trained.get_weights(), twin.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)

    row, saved = result.history[-1], result.model
    if name not in ("a layer of one's own", "subclassed"):
        saved = keras.models.load_model(result.out / "model.keras")
    predictions = saved(x).numpy()
    if "eval_mae" in row:
        assert row["eval_mae"] == pytest.approx(
            np.abs(predictions - y).mean(), rel=1e-4
        )
    else:
        is_binary = predictions.shape[-1] == 1 or name == "tags"
        guesses = (
            predictions.reshape(y.shape) > 0.5 if is_binary else predictions.argmax(-1)
        )
        right = guesses == (THREE if name == "one-hot labels" else y)
        right = right[IDS > 0] if name == "a label for each step" else right
        assert row["eval_accuracy"] == pytest.approx(right.mean())
    loss = twin.evaluate(plain, targets, batch_size=N, verbose=0)
    assert row["eval_loss"] == pytest.approx(loss, rel=1e-4)
