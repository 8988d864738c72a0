"""`tf.vectorized_map`, without the reshapes that slow a convolutional network down."""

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
    """Also returns a function that joins the first two axes of one of the results.

    It stands in for a private function of TensorFlow's, and gives the same values.
    """
    as_batch = _batcher()
    with _patching, mock.patch.object(pfor, "_flatten_first_two_dims", as_batch):
        return tf.vectorized_map(function, rows, warn=False), as_batch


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
