"""Small models and clients, for tests that train."""

import functools

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

layers = tf.keras.layers
Loop = tff.learning.LoopImplementation

BATCH = tf.TensorSpec([None, 6, 6]), tf.TensorSpec([None], tf.int64)
HIDDEN = {
    "dense": lambda: [layers.Flatten(), layers.Dense(8, "relu")],
    "convolutional": lambda: [
        layers.Reshape((6, 6, 1)),
        layers.Conv2D(4, 3, activation="relu"),
        layers.MaxPool2D(),
        layers.Flatten(),
    ],
    "recurrent": lambda: [layers.LSTM(4)],
    "embedding": lambda: [
        layers.Flatten(),
        layers.Lambda(lambda x: tf.cast(x > 0, tf.int32)),
        layers.Embedding(2, 3),
        layers.Flatten(),
    ],
    "int64_embedding": lambda: [
        layers.Flatten(),
        layers.Lambda(lambda x: tf.cast(x, tf.int64) + 8),
        layers.Embedding(16, 3),
        layers.Flatten(),
    ],
    "dropout": lambda: [layers.Flatten(), layers.Dropout(0.5)],
}


def keras_model(kind):
    return tf.keras.Sequential(
        [layers.InputLayer((6, 6)), *HIDDEN[kind](), layers.Dense(3)]
    )


def loss():
    return tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def model_fn(kind):
    return lambda: tff.learning.models.from_keras_model(
        keras_model(kind),
        loss(),
        BATCH,
        metrics=[tf.keras.metrics.SparseCategoricalAccuracy()],
    )


@functools.cache
def fed_avg(kind="dense", loop=Loop.DATASET_REDUCE, momentum=None, functional=False):
    model = model_fn(kind)
    if functional:
        model = tff.learning.models.functional_model_from_keras(
            keras_model(kind), loss(), BATCH
        )
    optimizer = tff.learning.optimizers.build_sgdm(0.1, momentum)
    return tff.learning.algorithms.build_weighted_fed_avg(
        model, optimizer, loop_implementation=loop
    )


def clients(sizes=(12, 4, 22, 0, 8), batch_size=4):
    random = np.random.default_rng(0)
    return [
        tf.data.Dataset.from_tensor_slices(
            (random.normal(size=(n, 6, 6)).astype("f4"), random.integers(0, 3, n))
        ).batch(batch_size)
        for n in sizes
    ]


def train(process, state, datasets, rounds=3):
    """Returns the final weights, and each round's metrics."""
    history = []
    for _ in range(rounds):
        state, metrics = process.next(state, datasets)
        history.append(metrics)
    return list(process.get_model_weights(state).trainable), history


def assert_close(actual, expected, tolerance=1e-5):
    tf.nest.assert_same_structure(actual, expected)
    for got, wanted in zip(*map(tf.nest.flatten, (actual, expected)), strict=True):
        assert type(got) is type(wanted)
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)
