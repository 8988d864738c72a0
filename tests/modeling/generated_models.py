"""Draws a compiled model with its records from a seed, in either version of Keras."""

import dataclasses
import random

import numpy as np

RECORDS = 24
# bfloat16 has 8 bits, and a batch normalisation magnifies what they lose.
TOLERANCES = {"float32": 2e-5, "mixed_float16": 1e-2, "mixed_bfloat16": 3e-2}


@dataclasses.dataclass(frozen=True)
class Drawn:
    """`x` and `y` are by the names of the inputs and of the heads."""

    model: object
    x: dict
    y: dict
    weights: np.ndarray | None
    tolerance: float


def draw(keras, seed, rate):
    """The same seed gives the same architecture, records and first weights."""
    rng, state = np.random.default_rng(seed), random.getstate()
    random.seed(seed)  # Keras draws its initialisers' seeds from it.
    policy = ["float32", "float32", "float32", "mixed_bfloat16", "mixed_float16"][
        seed % 5
    ]
    keras.mixed_precision.set_global_policy(policy)
    try:
        return _draw(keras, rng, seed, rate, policy)
    finally:
        random.setstate(state)
        keras.mixed_precision.set_global_policy("float32")


def _draw(keras, rng, seed, rate, policy):
    layers = keras.layers
    inputs, x, ends = {}, {}, []
    for place in range(1 + seed % 2):
        name = f"input{place}"
        trunk = TRUNKS[(seed + 3 * place) % len(TRUNKS)]
        x[name], parts = trunk(layers, rng)
        end = inputs[name] = keras.Input(
            x[name].shape[1:], dtype=x[name].dtype.name, name=name
        )
        for part in parts:
            end = part(end)
        ends.append(layers.Dense(4, "tanh")(end))
    hidden = layers.Concatenate()(ends) if ends[1:] else ends[0]
    for extra in rng.choice(len(MIDDLES), 2, replace=False):
        hidden = MIDDLES[extra](keras, rng, hidden)

    outputs, y, losses, metrics = {}, {}, {}, {}
    for place in range(1 + seed % 3):
        name = f"head{place}"
        head = HEADS[(seed + place) % len(HEADS)]
        width, activation, y[name], losses[name], metric = head(keras, rng)
        metrics[name] = [metric]
        outputs[name] = layers.Dense(width, activation, name=name, dtype="float32")(
            hidden
        )
    model = keras.Model(
        inputs, list(outputs.values()) if y.keys() - {"head0"} else outputs["head0"]
    )
    model.compile(
        keras.optimizers.SGD(rate),
        loss=losses,
        loss_weights={name: float(rng.choice([0.5, 1, 2])) for name in losses},
        metrics=metrics,
        jit_compile=False,
    )
    weights = (
        rng.choice([0, 0.5, 2], RECORDS).astype("f4") if rng.random() < 0.5 else None
    )
    return Drawn(model, x, y, weights, TOLERANCES[policy])


def _normal(rng, *shape):
    return rng.normal(0.5, 1.5, (RECORDS, *shape)).astype("f4")


def _vector(layers, rng):
    return _normal(rng, 5), [layers.BatchNormalization(momentum=0.7)]


def _series(layers, rng):
    kind = [layers.LSTM, layers.GRU, layers.SimpleRNN][rng.integers(3)]
    return _normal(rng, 4, 2), [layers.Bidirectional(kind(3))]


def _image(layers, rng):
    pixels = rng.integers(256, size=(RECORDS, 6, 6, 2), dtype="u1")
    return pixels, [
        layers.Rescaling(1 / 255),
        layers.Conv2D(4, 3),
        layers.BatchNormalization(momentum=0.5),
        layers.Activation("softplus"),
        layers.GlobalAveragePooling2D(),
    ]


def _padded_ids(layers, rng):
    lengths = rng.integers(2, 6, (RECORDS, 1))
    ids = (rng.integers(1, 9, (RECORDS, 5)) * (np.arange(5) < lengths)).astype("i4")
    return ids, [layers.Embedding(9, 3, mask_zero=True), layers.LSTM(3)]


def _attention(layers, rng):
    attend = layers.MultiHeadAttention(2, 2)
    return _normal(rng, 3, 4), [
        lambda x: layers.Add()([x, attend(x, x)]),
        layers.LayerNormalization(),
        layers.Flatten(),
    ]


def _shared(keras, rng, x):
    twice = keras.layers.Dense(x.shape[-1], "tanh")
    return twice(twice(x))


def _frozen(keras, rng, x):
    x = keras.layers.Dense(5, trainable=False)(x)
    return keras.layers.BatchNormalization(trainable=False)(x)


def _normalised(keras, rng, x):
    for width in rng.choice([2, 6, 8], 2, replace=False).tolist():
        x = keras.layers.BatchNormalization(momentum=0.8)(
            keras.layers.Dense(width, "tanh")(x)
        )
    return keras.layers.GroupNormalization(1)(keras.layers.Dense(6)(x))


def _regularised(keras, rng, x):
    limit = keras.constraints.MaxNorm(0.7)
    return keras.layers.Dense(
        4, "elu", kernel_regularizer="l2", kernel_constraint=limit
    )(x)


def _classes(keras, rng):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return 3, None, np.arange(RECORDS) % 3, loss, "sparse_categorical_accuracy"


def _yes_or_no(keras, rng):
    return (
        1,
        "sigmoid",
        rng.permutation(RECORDS) % 2,
        "binary_crossentropy",
        keras.metrics.AUC(name="roc"),
    )


def _amount(keras, rng):
    return (
        1,
        None,
        _normal(rng) + 3,
        keras.losses.Huber(0.5),
        keras.metrics.RootMeanSquaredError(),
    )


def _forecast(keras, rng):
    return 2, None, _normal(rng, 2), "mse", "mae"


TRUNKS = [_vector, _series, _image, _padded_ids, _attention, _vector, _image]
MIDDLES = [_shared, _frozen, _normalised, _regularised]
HEADS = [_classes, _yes_or_no, _amount, _forecast]
