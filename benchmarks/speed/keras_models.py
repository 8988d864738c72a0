"""Each workload's model in Keras. All give ten logits."""

import numpy as np
import tensorflow as tf

from benchmarks.speed.workloads import WORKLOADS

layers = tf.keras.layers

_HIDDEN_LAYERS = {
    "logreg": lambda: [layers.Flatten()],
    "2nn": lambda: [
        layers.Flatten(),
        layers.Dense(200, activation="relu"),
        layers.Dense(200, activation="relu"),
    ],
    "cnn": lambda: [
        layers.Reshape((28, 28, 1)),
        layers.Conv2D(32, 3, activation="relu"),
        layers.MaxPool2D(),
        layers.Flatten(),
        layers.Dense(64, activation="relu"),
    ],
    "lstm": lambda: [layers.LSTM(64)],
    "cifar": lambda: [
        layers.Conv2D(32, 3, activation="relu"),
        layers.Conv2D(64, 3, activation="relu"),
        layers.MaxPool2D(),
        layers.Dropout(0.25),
        layers.Flatten(),
        layers.Dense(128, activation="relu"),
        layers.Dropout(0.5),
    ],
}


def build(name: str) -> tf.keras.Model:
    first = layers.InputLayer(WORKLOADS[name].image_shape)
    return tf.keras.Sequential([first, *_HIDDEN_LAYERS[name](), layers.Dense(10)])


def initial_weights(name: str) -> list[np.ndarray]:
    """Returns the same weights on every call. It seeds the process's generators."""
    tf.keras.utils.set_random_seed(0)
    return build(name).get_weights()
