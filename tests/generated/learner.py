"""The resources of a client's computation: variables, a table and a Keras model."""

import numpy as np
import tensorflow as tf

from tests.generated.programs import Part

_OPTIMIZERS = [
    lambda: tf.keras.optimizers.SGD(0.1, momentum=0.5, jit_compile=False),
    lambda: tf.keras.optimizers.legacy.SGD(0.1),
    lambda: tf.keras.optimizers.Adam(0.05, epsilon=0.1, jit_compile=False),
    lambda: tf.keras.optimizers.legacy.Adagrad(0.1),
]
_LAYERS = [
    lambda: tf.keras.layers.Dense(3, "tanh"),
    tf.keras.layers.BatchNormalization,
    lambda: tf.keras.layers.SimpleRNN(3, return_sequences=True),
    tf.keras.layers.LayerNormalization,
    lambda: tf.keras.layers.Conv1D(3, 2),
]


class Learner:
    """Made outside any `tf.function`. It has a model only if `work` trains one."""

    def __init__(self, work: Part) -> None:
        self.variables = tf.Variable(np.int64(5)), tf.Variable(np.float32(2))
        kinds = {part.kind: part.n for part in work.walk()}
        if "look_up" in kinds:
            pairs = tf.lookup.KeyValueTensorInitializer(np.arange(3), ["a", "b", "c"])
            self.table = tf.lookup.StaticHashTable(pairs, "other")
        if (n := kinds.get("train")) is not None:
            layers = [
                tf.keras.layers.Embedding(7, 3, input_length=3),
                _LAYERS[n % len(_LAYERS)](),
                tf.keras.layers.Flatten(),
                tf.keras.layers.Dense(2),
            ]
            self._model = tf.keras.Sequential(layers)
            self._optimizer = _OPTIMIZERS[n % len(_OPTIMIZERS)]()

    def load_weights(self) -> None:
        """Overwrites the random weights, as a client does with the server's."""
        for weight in self._model.trainable_weights if hasattr(self, "_model") else ():
            values = np.sin(np.arange(weight.shape.num_elements(), dtype=np.float32))
            weight.assign(values.reshape(weight.shape))

    def train(self, number: tf.Tensor) -> tf.Tensor:
        """Takes a step on a batch made from `number`, and returns its loss."""
        words = (number + np.arange(6).reshape(2, 3) ** 2) % 7
        labels = tf.cast(words[:, 0] % 2, tf.int32)
        with tf.GradientTape() as tape:
            logits = self._model(words, training=True)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
            loss = tf.reduce_mean(losses)
        weights = self._model.trainable_weights
        slopes = tape.gradient(loss, weights)
        self._optimizer.apply_gradients(zip(slopes, weights, strict=True))
        return loss
