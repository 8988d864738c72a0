"""Clips each record's gradient, and sums them.

The model is only ever called on one record, and TensorFlow vectorises that. So no
layer or loss can let one record change another's gradient.

A dense layer's gradient for one record is the outer product of two vectors. Its norm is
the product of theirs, so it is never formed, as in Goodfellow, "Efficient Per-Example
Gradient Computations" (2015). Which gradients are such is read from their ops.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun.modeling.networks import Network

_FEW_CHANNELS = 4


@dataclasses.dataclass(frozen=True)
class _Gradients:
    """Those of one weight, for each record: `rows`, or their outer product with `more`."""

    rows: tf.Tensor
    more: tf.Tensor | None = None

    @property
    def squares(self) -> tf.Tensor:
        squares = _squares(self.rows)
        return squares if self.more is None else squares * _squares(self.more)

    def sum(self, factors: tf.Tensor) -> tf.Tensor:
        """A record whose factor is 0 is left out, even if it has NaN."""
        factors = tf.cast(factors, self.rows.dtype)[:, None]
        rows = tf.where(factors > 0, self.rows, tf.zeros([], self.rows.dtype))
        if self.more is not None:
            factors = tf.math.multiply_no_nan(self.more, factors)
            return tf.matmul(rows, factors, transpose_a=True)
        return tf.matmul(factors, rows, transpose_a=True)


# Takes what a record's gradient is made of, for each record.
_Reader = Callable[..., _Gradients]


def clipped_sum(
    network: Network,
    loss_of: Callable[[Any], tf.Tensor],
    batch: Any,
    counts: tf.Tensor,
    clip: float,
) -> list[tf.Tensor]:
    """Returns the sum for each trainable weight. One that is not finite is left out.

    Args:
        loss_of: Takes a batch of one record.
        counts: For each row of `batch`, whether it is to be in the sum.
    """
    weights, seeds = network.trainable, network.seeds
    readers: list[_Reader] = []

    def of_one(given: Any) -> list[list[tf.Tensor]]:
        record, own_seeds = given
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights)
            with network.drawing_from(own_seeds):
                loss = loss_of(tf.nest.map_structure(lambda each: each[None], record))
        parts = list(map(_taken_apart, tape.gradient(loss, weights), weights))
        readers[:] = [reader for reader, _ in parts]
        return [tensors for _, tensors in parts]

    size = tf.shape(counts)[0]
    drawn = [tf.random.uniform([size, *s.shape], 0, 2**30, tf.int32) for s in seeds]
    found = tf.vectorized_map(of_one, (batch, drawn), warn=False)
    gradients = [read(*tensors) for read, tensors in zip(readers, found, strict=True)]

    norms = tf.sqrt(tf.add_n([tf.cast(each.squares, tf.float32) for each in gradients]))
    factors = tf.where(
        counts & tf.math.is_finite(norms), clip / tf.maximum(norms, clip), 0.0
    )
    return [
        tf.reshape(each.sum(factors), weight.shape)
        for each, weight in zip(gradients, weights, strict=True)
    ]


def _taken_apart(gradient: Any, weight: tf.Variable) -> tuple[_Reader, list[tf.Tensor]]:
    gradient = (
        tf.zeros_like(weight) if gradient is None else tf.convert_to_tensor(gradient)
    )
    op = gradient.op
    if (
        op.type == "MatMul"
        and op.get_attr("transpose_a")
        and not op.get_attr("transpose_b")
    ):
        if op.inputs[0].shape[0] == 1:
            return lambda a, b: _Gradients(_flat(a), _flat(b)), list(op.inputs)
    elif op.type == "Conv2DBackpropFilter" and _is_plain(op, weight.shape):
        return (
            lambda images, deltas: _of_a_filter(op, weight.shape, images, deltas),
            [op.inputs[0], op.inputs[2]],
        )
    return lambda whole: _Gradients(_flat(whole)), [gradient]


def _is_plain(op: tf.Operation, shape: Sequence[int]) -> bool:
    images = op.inputs[0].shape
    return bool(
        images.is_fully_defined()
        and (images[0], images[3]) == (1, shape[2])
        and op.get_attr("data_format") == b"NHWC"
        and op.get_attr("padding") != b"EXPLICIT"
    )


def _of_a_filter(
    op: tf.Operation, shape: Sequence[int], images: tf.Tensor, deltas: tf.Tensor
) -> _Gradients:
    """TensorFlow would loop over the records. This is one batched product."""
    height, width, channels, filters = shape
    images, size = images[:, 0], height * width * channels
    strides, dilations = op.get_attr("strides"), op.get_attr("dilations")
    picks = np.eye(size, dtype=images.dtype.as_numpy_dtype).reshape(*shape[:3], size)
    if channels <= _FEW_CHANNELS:
        padding = op.get_attr("padding").decode()
        patches = tf.nn.conv2d(images, picks, strides, padding, dilations=dilations)
    else:
        patches = _patches(
            images,
            shape[:2],
            deltas.shape[2:4],
            strides[1:3],
            dilations[1:3],
            op.get_attr("padding") == b"SAME",
        )
    places = math.prod(deltas.shape[1:-1])
    patches = tf.reshape(patches, [-1, places, size])
    deltas = tf.reshape(deltas, [-1, places, filters])
    return _Gradients(_flat(tf.matmul(patches, deltas, transpose_a=True)))


def _patches(
    images: tf.Tensor,
    window: Sequence[int],
    places: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    is_padded: bool,
) -> tf.Tensor:
    """As `tf.image.extract_patches`, in ops that the compiled engine has."""
    slices, margins = [], []
    for axis in range(2):
        span = (places[axis] - 1) * strides[axis] + 1
        starts = range(0, window[axis] * dilations[axis], dilations[axis])
        slices.append([slice(at, at + span, strides[axis]) for at in starts])
        lacking = max(starts[-1] + span - images.shape[axis + 1], 0)
        margins.append([lacking // 2, lacking - lacking // 2])
    if is_padded:
        images = tf.pad(images, [[0, 0], *margins, [0, 0]])
    return tf.concat([images[:, a, b] for a in slices[0] for b in slices[1]], -1)


def _flat(values: tf.Tensor) -> tf.Tensor:
    return tf.reshape(values, [-1, math.prod(values.shape[1:])])


def _squares(rows: tf.Tensor) -> tf.Tensor:
    """It errs upwards, as a square may underflow beside a huge other factor."""
    rows = tf.cast(rows, tf.float32)
    return tf.reduce_sum(tf.square(rows), 1) + rows.shape[1] * np.finfo(np.float32).tiny
