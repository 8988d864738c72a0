"""Hands a large tensor over to one call, which may then compute in its memory."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun.engines.tensorflow import eager
from tffrun.graphs.ir import nodes

MIN_BYTES = 2**21  # A smaller tensor is not worth the two more ops.

_DTYPES = (np.float16, np.float32, np.float64, np.int32, np.int64)


@dataclasses.dataclass(frozen=True)
class Donation:
    """An operand for one argument of one call on the host."""

    variable: tf.Tensor


def offer(operand: Any) -> Any:
    """Returns a `Donation` in place of a large tensor, and anything else as it is.

    That saves memory once the caller drops `operand`. Whatever else holds the same
    memory is safe, as TensorFlow reuses only a buffer that nothing refers to.
    """
    if not _is_large(operand):
        return operand
    if isinstance(operand, np.ndarray):
        operand = _copy(operand)  # TensorFlow computes only in memory of its own.
    with tf.device(nodes.HOST):
        variable = eager.new_variable(operand.dtype)
        tf.raw_ops.AssignVariableOp(resource=variable, value=operand)
    return Donation(variable)


def copy(array: np.ndarray) -> np.ndarray:
    """A large copy takes the memory of freed tensors, which TensorFlow may hoard."""
    return eager.to_array(_copy(array)) if _is_large(array) else array.copy()


def _copy(array: np.ndarray) -> tf.Tensor:
    with tf.device(nodes.HOST):
        return tf.raw_ops.DeepCopy(x=eager.to_tensor(array))


def _is_large(operand: Any) -> bool:
    if isinstance(operand, tf.Tensor) and operand.dtype in _DTYPES:
        operand = eager.to_array(operand)
    return (
        isinstance(operand, np.ndarray)
        and operand.nbytes >= MIN_BYTES
        and operand.dtype in _DTYPES
    )
