"""Hands a large tensor over to one call, which may then compute in its memory."""

import dataclasses
import functools
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun.execution import eager
from tffrun.execution.cancellation import Cancellation
from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder
from tffrun.graphs.rewrites import donations

MIN_BYTES = 2**21  # A smaller tensor is not worth the two more ops.

_DTYPES = (np.float16, np.float32, np.float64, np.int32, np.int64)


@dataclasses.dataclass(frozen=True)
class Donation:
    """An operand for one argument of one call on the host."""

    variable: tf.Tensor


class _Memory:
    """The base of arrays in a tensor's memory, by which they find that tensor."""

    def __init__(self, tensor: tf.Tensor) -> None:
        self.tensor, self._array = tensor, eager.to_array(tensor)
        self.__array_interface__ = self._array.__array_interface__


def as_array(operand: Any) -> Any:
    """Turns a large tensor into an array that `offer` and `copy` need not copy."""
    is_large = isinstance(operand, tf.Tensor) and _is_large(operand)
    return np.asarray(_Memory(operand)) if is_large else operand


def allocate(nbytes: int) -> memoryview | None:
    """Returns such memory for a large array of 32-bit numbers to be read into."""
    words, rest = divmod(nbytes, 4)
    if rest or nbytes < MIN_BYTES or words > tf.int32.max:
        return None
    with tf.device(nodes.HOST):
        tensor = tf.raw_ops.Empty(shape=[words], dtype=tf.float32)
    return as_array(tensor).view(np.uint8).data


def offer(operand: Any) -> Any:
    """Returns a `Donation` in place of a large tensor, and anything else as it is.

    That saves memory once the caller drops `operand`. Whatever else holds the same
    memory is safe, as TensorFlow reuses only a buffer that nothing refers to.
    """
    if not _is_large(operand):
        return operand
    if isinstance(operand, np.ndarray):
        operand = _to_tensor(operand)
    with tf.device(nodes.HOST):
        variable = eager.new_variable(operand.dtype)
        tf.raw_ops.AssignVariableOp(resource=variable, value=operand)
    return Donation(variable)


def copy(array: np.ndarray) -> np.ndarray:
    """Returns an array that shares no memory with anything that is still in use.

    A large one keeps its memory if the caller has dropped it, and nothing else holds
    that. Otherwise it takes that of freed tensors, which TensorFlow may hoard.
    """
    if not _is_large(array):
        return array.copy()
    snapshot, offered = _snapshot(array.dtype), offer(array)
    del array
    return eager.to_array(snapshot([offered.variable], Cancellation())[0])


@functools.cache
def _snapshot(dtype: np.dtype) -> eager.Function:
    builder, kind = Builder(), tf.as_dtype(dtype)
    graph = builder.finish([builder.op("Snapshot", [builder.argument(kind)], T=kind)])
    return eager.Function(donations.take_from_variables(graph, [0]), in_one_thread=True)


def _to_tensor(array: np.ndarray) -> tf.Tensor:
    """Returns it in TensorFlow's own memory, as TensorFlow computes in no other."""
    base: Any = array
    while isinstance(base, np.ndarray | memoryview):
        base = base.obj if isinstance(base, memoryview) else base.base
    with tf.device(nodes.HOST):
        if isinstance(base, _Memory) and array.flags.c_contiguous:
            whole = np.asarray(base)
            if (whole.size, whole.itemsize) == (array.size, array.itemsize):
                return tf.reshape(tf.bitcast(base.tensor, array.dtype), array.shape)
        return tf.raw_ops.DeepCopy(x=eager.to_tensor(array))


def _is_large(operand: Any) -> bool:
    if isinstance(operand, tf.Tensor) and operand.dtype in _DTYPES:
        operand = eager.to_array(operand)
    return (
        isinstance(operand, np.ndarray)
        and operand.nbytes >= MIN_BYTES
        and operand.dtype in _DTYPES
    )
