"""Each workload's model in Keras. All give ten logits."""

import numpy as np
import tensorflow as tf

from benchmarks.speed.workloads import WORKLOADS

layers = tf.keras.layers


def _resnet20(x: tf.Tensor) -> tf.Tensor:
    """He et al. (2016), section 4.2, with a projection where the shape changes."""

    def convolved(x: tf.Tensor, filters: int, size: int, stride: int = 1) -> tf.Tensor:
        x = layers.Conv2D(filters, size, stride, "same", use_bias=False)(x)
        return layers.BatchNormalization()(x)

    x = layers.ReLU()(convolved(x, 16, 3))
    for filters in [16] * 3 + [32] * 3 + [64] * 3:
        stride = filters // x.shape[-1]
        inner = convolved(layers.ReLU()(convolved(x, filters, 3, stride)), filters, 3)
        skip = x if stride == 1 else convolved(x, filters, 1, stride)
        x = layers.ReLU()(layers.Add()([skip, inner]))
    return layers.GlobalAveragePooling2D()(x)


def _transformer(x: tf.Tensor) -> tf.Tensor:
    """Two encoder blocks, 64 wide and with four heads, over the image's rows."""
    x = layers.Dense(64)(x)
    for _ in range(2):
        attended = layers.MultiHeadAttention(4, 16)(x, x)
        x = layers.LayerNormalization()(layers.Add()([x, attended]))
        fed = layers.Dense(64)(layers.Dense(128, activation="relu")(x))
        x = layers.LayerNormalization()(layers.Add()([x, fed]))
    return layers.GlobalAveragePooling1D()(x)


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
    "resnet20": lambda: [_resnet20],
    "transformer": lambda: [_transformer],
    "tabular": lambda: [layers.Dense(n, activation="tanh") for n in (64, 32, 32, 16)],
    "gru": lambda: [layers.GRU(24)],
}


def build(name: str) -> tf.keras.Model:
    first = x = tf.keras.Input(WORKLOADS[name].image_shape)
    for layer in _HIDDEN_LAYERS[name]():
        x = layer(x)
    return tf.keras.Model(first, layers.Dense(10)(x))


def initial_weights(name: str) -> list[np.ndarray]:
    """Returns the same trainable ones on every call. It seeds the process's draws."""
    tf.keras.utils.set_random_seed(0)
    return [weight.numpy() for weight in build(name).trainable_weights]
