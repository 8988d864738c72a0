"""What is done to a value in a graph: it is scaled, or found in a list."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun.modeling import ops
from tffrun.records.agreement import Spread

Batch = Mapping[str, tf.Tensor]

GIVEN = "tffrun_input"


def given(value: Any, dtype: Any) -> Any:
    """A constant that follows from the data or the round, and not from the program.

    Its name tells a guarded worker to leave its value out of the graph's digest.
    """
    if tf.executing_eagerly():  # Also for Keras's symbolic tensors.
        return value
    return tf.constant(value, dtype, name=GIVEN)


@dataclasses.dataclass(frozen=True)
class Scale:
    """A value is encoded as (value - mean) / deviation. Lists are broadcast."""

    mean: Any
    deviation: Any

    @property
    def spreads(self) -> list[Spread]:
        """One for each mean. A constant was given a deviation of 1, and gets 0 back."""
        means, deviations = (np.ravel(x).tolist() for x in (self.mean, self.deviation))
        pairs = zip(means, deviations, strict=True)
        return [Spread(mean, 0.0 if each == 1 else each) for mean, each in pairs]

    def apply(self, values: tf.Tensor) -> tf.Tensor:
        """Works in double precision, so that a large mean costs no digits.

        It also takes Keras's symbolic tensors, whose `Rescaling` would lose them.
        """
        values = ops.cast(values, "float64")
        mean, deviation = (
            ops.exact(given(x, tf.float64), values) for x in (self.mean, self.deviation)
        )
        return ops.cast((values - mean) / deviation, "float32")

    def in_single_precision(self, values: Any) -> Any:
        factor, offset = 1 / self.deviation, -self.mean / self.deviation
        scaled = ops.cast(values, "float32") * given(factor, tf.float32)
        return scaled + given(offset, tf.float32)


def positions(values: tf.Tensor, vocabulary: list) -> tf.Tensor:
    """Each value's place in the vocabulary from 1, or 0. It needs no lookup table."""
    flat = tf.reshape(values, [-1])
    if flat.dtype != tf.string:
        flat = tf.cast(flat, tf.float64)
    known = tf.convert_to_tensor(given(vocabulary, flat.dtype), flat.dtype)
    # Whatever vocabulary a site is given, no value's place may depend on another value.
    known = tf.unique(known).y
    size = tf.size(known)
    places = tf.unique(tf.concat([known, flat], 0)).idx[size:]
    return tf.reshape(tf.where(places < size, places + 1, 0), [-1, *values.shape[1:]])


def is_present(values: tf.Tensor) -> tf.Tensor:
    if values.dtype == tf.string:
        return tf.not_equal(values, "")
    return ~tf.math.is_nan(tf.cast(values, tf.float64))


def is_filled(sequences: tf.Tensor) -> tf.Tensor:
    """For each record and step, whether the step has anything but zeros."""
    within = list(range(2, sequences.shape.rank))
    return tf.reduce_any(tf.not_equal(sequences, 0), within)
