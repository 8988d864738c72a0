"""The two things that are done to a value: it is scaled, or found in a list."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import keras


@dataclasses.dataclass(frozen=True)
class Scale:
    """A value is encoded as (value - mean) / deviation. Lists go by element."""

    mean: Any
    deviation: Any

    def apply(self, values: tf.Tensor) -> tf.Tensor:
        """In double precision, so that a large mean costs no digits."""
        scaled = (tf.cast(values, tf.float64) - self.mean) / self.deviation
        return tf.cast(scaled, tf.float32)

    def layer(self, dtype: str) -> keras.layers.Layer:
        factor = np.reciprocal(self.deviation)
        offset = -factor * self.mean
        return keras.layers.Rescaling(factor.tolist(), offset.tolist(), dtype=dtype)


def positions(values: tf.Tensor, vocabulary: list) -> tf.Tensor:
    """Each value's place in the vocabulary from 1, or 0. It needs no lookup table."""
    flat = tf.reshape(values, [-1])
    if flat.dtype != tf.string:
        flat = tf.cast(flat, tf.float64)
    size = len(vocabulary)
    known = tf.constant(vocabulary, flat.dtype)
    places = tf.unique(tf.concat([known, flat], 0)).idx[size:]
    return tf.reshape(tf.where(places < size, places + 1, 0), [-1, *values.shape[1:]])
