"""Clips each record's gradient, and sums them.

The model is only ever called on one record, and TensorFlow vectorises that. So no
layer or loss can let one record change another's gradient.

A dense layer's gradient for one record is the outer product of two vectors. Its norm is
the product of theirs, so it is never formed, as in Goodfellow, "Efficient Per-Example
Gradient Computations" (2015). Which gradients are such is read from their ops.
"""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun.modeling import vectorising
from tffrun.modeling.networks import Network

_FEW_CHANNELS = 4

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Gradients:
    """One weight's, for each record: `rows`, or their outer product with `more`."""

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


# Takes a row of a batch and its seeds, and returns that record's gradients.
_OfRecord = Callable[[Any, list[tf.Tensor]], list[tf.Tensor]]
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
    weights = network.trainable

    def gradients_of(record: Any, seeds: list[tf.Tensor]) -> list[tf.Tensor]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights)
            with network.drawing_from(seeds):
                loss = loss_of(tf.nest.map_structure(lambda each: each[None], record))
        found = tape.gradient(loss, weights, unconnected_gradients="zero")
        found = list(map(tf.convert_to_tensor, found))
        for gradient, weight in zip(found, weights, strict=True):
            gradient.set_shape(weight.shape)
        return found

    size = tf.shape(counts)[0]
    seeds = [
        tf.random.uniform([size, *each.shape], 0, 2**30, tf.int32)
        for each in network.seeds
    ]
    rows, at_once = (batch, seeds), functools.partial(_at_once, gradients_of, clip)
    # A failed try leaves ops behind, so it is first made in a graph of its own.
    try:
        tf.function(at_once, autograph=False).get_concrete_function(rows, counts)
    except (TypeError, ValueError, NotImplementedError, AssertionError):
        _log.info(
            "The model cannot be vectorised, so DP-SGD takes one record at a time."
        )
        return _in_turn(gradients_of, clip, rows, counts, weights)
    return at_once(rows, counts)


def _at_once(
    gradients_of: _OfRecord, clip: float, rows: Any, counts: tf.Tensor
) -> list[tf.Tensor]:
    readers: list[_Reader | None] = []
    shapes: list[tf.TensorShape] = []

    def of_one(row: Any) -> list[list[tf.Tensor]]:
        own = gradients_of(*row)
        parts = list(map(_taken_apart, own))
        readers[:], shapes[:] = [read for read, _ in parts], [g.shape for g in own]
        return [tensors for _, tensors in parts]

    found, as_batch = vectorising.map_rows(of_one, rows)
    gradients = [
        read(*map(as_batch, tensors)) if read else _whole(*tensors)
        for read, tensors in zip(readers, found, strict=True)
    ]
    sums = _clipped(gradients, counts, clip)
    return list(map(tf.reshape, sums, shapes))


def _in_turn(
    gradients_of: _OfRecord,
    clip: float,
    rows: Any,
    counts: tf.Tensor,
    weights: Sequence[tf.Variable],
) -> list[tf.Tensor]:
    """Takes one record at a time, for a model that cannot be vectorised."""

    def add(
        at: tf.Tensor, totals: list[tf.Tensor]
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        own = gradients_of(*tf.nest.map_structure(lambda x: tf.gather(x, at), rows))
        sums = _clipped([_whole(g[None]) for g in own], tf.gather(counts, [at]), clip)
        pairs = zip(totals, sums, strict=True)
        return at + 1, [total + tf.reshape(each, total.shape) for total, each in pairs]

    first = 0, [tf.zeros(weight.shape, weight.dtype) for weight in weights]
    size = tf.size(counts)
    return list(
        tf.while_loop(lambda at, _: at < size, add, first, maximum_iterations=size)[1]
    )


def _clipped(
    gradients: Sequence[_Gradients], counts: tf.Tensor, clip: float
) -> list[tf.Tensor]:
    norms = tf.sqrt(tf.add_n([each.squares for each in gradients]))
    is_in = counts & tf.math.is_finite(norms)
    factors = tf.where(is_in, clip / tf.maximum(norms, clip), 0.0)
    return [each.sum(factors) for each in gradients]


def _taken_apart(gradient: tf.Tensor) -> tuple[_Reader | None, list[tf.Tensor]]:
    """Returns tensors of one row that the gradient is made of, or else just that."""
    op, inputs = gradient.op, list(gradient.op.inputs)
    if op.type == "Conv2DBackpropFilter":
        del inputs[1]  # The filter's shape.
    if not all(x.shape.is_fully_defined() and x.shape[:1] == [1] for x in inputs):
        return None, [gradient]
    if (
        op.type == "MatMul"
        and op.get_attr("transpose_a")
        and not op.get_attr("transpose_b")
    ):
        return _Gradients, inputs
    if op.type == "BiasAddGrad" and op.get_attr("data_format") == b"NHWC":
        return _of_a_bias, inputs
    if op.type == "Conv2DBackpropFilter" and _is_plain(op):
        return functools.partial(_of_a_filter, op), inputs
    return None, [gradient]


def _whole(gradients: tf.Tensor) -> _Gradients:
    return _Gradients(_flat(gradients))


def _of_a_bias(deltas: tf.Tensor) -> _Gradients:
    return _Gradients(tf.reduce_sum(deltas, list(range(1, deltas.shape.rank - 1))))


def _is_plain(op: tf.Operation) -> bool:
    return bool(
        op.inputs[0].shape[3] == op.outputs[0].shape[2]
        and op.get_attr("data_format") == b"NHWC"
        and op.get_attr("padding") != b"EXPLICIT"
    )


def _of_a_filter(op: tf.Operation, images: tf.Tensor, deltas: tf.Tensor) -> _Gradients:
    """TensorFlow would loop over the records. This is one batched product."""
    height, width, channels, filters = op.outputs[0].shape
    size = height * width * channels
    if channels <= _FEW_CHANNELS:
        identity = np.eye(size, dtype=images.dtype.as_numpy_dtype)
        picks = identity.reshape(height, width, channels, size)
        strides, dilations = op.get_attr("strides"), op.get_attr("dilations")
        padding = op.get_attr("padding").decode()
        patches = tf.nn.conv2d(images, picks, strides, padding, dilations=dilations)
    else:
        patches = _patches(op, images, deltas.shape[1:3])
    places = math.prod(deltas.shape[1:-1])
    patches = tf.reshape(patches, [-1, places, size])
    deltas = tf.reshape(deltas, [-1, places, filters])
    return _Gradients(_flat(tf.matmul(patches, deltas, transpose_a=True)))


def _patches(op: tf.Operation, images: tf.Tensor, places: Sequence[int]) -> tf.Tensor:
    """As `tf.image.extract_patches`, in ops that the compiled engine has."""
    window = op.outputs[0].shape[:2]
    strides, dilations = op.get_attr("strides")[1:3], op.get_attr("dilations")[1:3]
    slices, margins = [], []
    for axis in range(2):
        span = (places[axis] - 1) * strides[axis] + 1
        starts = range(0, window[axis] * dilations[axis], dilations[axis])
        slices.append([slice(at, at + span, strides[axis]) for at in starts])
        lacking = max(starts[-1] + span - images.shape[axis + 1], 0)
        margins.append([lacking // 2, lacking - lacking // 2])
    if op.get_attr("padding") == b"SAME":
        images = tf.pad(images, [[0, 0], *margins, [0, 0]])
    return tf.concat([images[:, a, b] for a in slices[0] for b in slices[1]], -1)


def _flat(values: tf.Tensor) -> tf.Tensor:
    return tf.reshape(values, [-1, math.prod(values.shape[1:])])


def _squares(rows: tf.Tensor) -> tf.Tensor:
    """It errs upwards, as a square may underflow beside a huge other factor."""
    rows = tf.cast(rows, tf.float32)
    return tf.reduce_sum(tf.square(rows), 1) + rows.shape[1] * np.finfo(np.float32).tiny
