"""`tf.vectorized_map`, with fewer reshapes and the same ops each time it is traced.

Both need a part of TensorFlow to be replaced while it traces. The values are the same.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any
from unittest import mock

import tensorflow as tf
from tensorflow.python.ops.parallel_for import pfor

_patching = threading.Lock()


def map_rows(
    function: Callable, rows: Any
) -> tuple[Any, Callable[[tf.Tensor], tf.Tensor]]:
    """Also returns a function that joins the first two axes of one of the results."""
    as_batch = _batcher()
    with (
        _patching,
        mock.patch.object(pfor, "_flatten_first_two_dims", as_batch),
        _waits_in_order(),
    ):
        return tf.vectorized_map(function, rows, warn=False), as_batch


def _waits_in_order() -> contextlib.AbstractContextManager:
    """In the block, an op of an inner function lists its control inputs by age.

    They come from a set, and TensorFlow vectorises them in that set's order. So the
    step of a model with a loop would get another digest each time that it is traced.
    """
    outer, as_listed = tf.compat.v1.get_default_graph(), tf.Operation.control_inputs

    def in_order(op: tf.Operation) -> list[tf.Operation]:
        waits = as_listed.fget(op)
        return waits if op.graph is outer else sorted(waits, key=lambda each: each._id)

    return mock.patch.object(tf.Operation, "control_inputs", property(in_order))


def _batcher() -> Callable[[tf.Tensor], tf.Tensor]:
    """Returns a function from the shape [records, n, ...] to [records * n, ...].

    TensorFlow's own reshapes around each convolution and each pooling, which keeps
    their fast kernels from being joined. This one goes back to what was reshaped.
    """
    known: dict[Any, tf.Tensor] = {}

    def as_batch(x: tf.Tensor) -> tf.Tensor:
        if x.ref() not in known:
            known[x.ref()] = merged(x, x.op.type, list(x.op.inputs))
        return known[x.ref()]

    def merged(x: tf.Tensor, kind: str, inputs: list[tf.Tensor]) -> tf.Tensor:
        if x.shape.rank is None or not x.shape[1:].is_fully_defined():
            return tf.reshape(x, tf.concat([[-1], tf.shape(x)[2:]], 0))
        if kind == "Reshape" and inputs[0].shape[1:] == x.shape[2:]:
            return inputs[0]
        if kind == "BiasAdd" and x.op.get_attr("data_format") == b"NHWC":
            return tf.nn.bias_add(as_batch(inputs[0]), inputs[1])
        if kind == "Relu":
            return tf.nn.relu(as_batch(inputs[0]))
        if kind == "ReluGrad":
            gradients, features = map(as_batch, inputs)
            return tf.raw_ops.ReluGrad(gradients=gradients, features=features)
        return tf.reshape(x, [-1, *x.shape[2:]])

    return as_batch
