"""The two things that are done to a value: it is scaled, or found in a list."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import keras


def given(value: Any, dtype: Any) -> Any:
    """A constant that follows from the data or the round, and not from the program.

    Its name tells a guarded worker to leave its value out of the graph's digest.
    """
    if tf.executing_eagerly():  # Also for Keras's symbolic tensors.
        return value
    return tf.constant(value, dtype, name="tffrun_input")


@dataclasses.dataclass(frozen=True)
class Scale:
    """A value is encoded as (value - mean) / deviation. Lists go by element."""

    mean: Any
    deviation: Any

    def apply(self, values: tf.Tensor) -> tf.Tensor:
        """In double precision, so that a large mean costs no digits."""
        mean, deviation = (given(x, tf.float64) for x in (self.mean, self.deviation))
        return tf.cast((tf.cast(values, tf.float64) - mean) / deviation, tf.float32)

    def as_layer_does(self, values: Any) -> Any:
        """In single precision."""
        layer = self.layer("float32")
        if tf.executing_eagerly():
            return layer(values)
        factor, offset = (given(x, tf.float32) for x in (layer.scale, layer.offset))
        return tf.cast(values, tf.float32) * factor + offset

    def layer(self, dtype: str) -> keras.layers.Layer:
        factor = np.reciprocal(self.deviation)
        offset = -factor * self.mean
        return keras.layers.Rescaling(factor.tolist(), offset.tolist(), dtype=dtype)


def positions(values: tf.Tensor, vocabulary: list) -> tf.Tensor:
    """Each value's place in the vocabulary from 1, or 0. It needs no lookup table."""
    flat = tf.reshape(values, [-1])
    if flat.dtype != tf.string:
        flat = tf.cast(flat, tf.float64)
    size = given(len(vocabulary), tf.int32)
    known = tf.convert_to_tensor(given(vocabulary, flat.dtype), flat.dtype)
    places = tf.unique(tf.concat([known, flat], 0)).idx[size:]
    return tf.reshape(tf.where(places < size, places + 1, 0), [-1, *values.shape[1:]])
