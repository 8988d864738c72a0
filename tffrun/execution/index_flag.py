"""Calls a graph that checks its indices on a device, and reads what it found."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tffrun import errors
from tffrun.execution import eager
from tffrun.execution.cancellation import Cancellation
from tffrun.graphs.rewrites.index_checks import FLAG_DTYPE


class IndexOutOfRange(errors.Error):
    """A device passed over an index that is out of range. A CPU can say which."""


def call_with_flag(
    function: Callable[[Sequence[tf.Tensor], Cancellation], list[tf.Tensor]],
    device: str,
    inputs: Sequence[tf.Tensor],
    cancel: Cancellation,
) -> list[tf.Tensor]:
    """Calls `function` on `inputs` and a new flag on `device`.

    Raises:
        IndexOutOfRange: Also in place of a later error, which it may have caused.
    """
    with tf.device(device):
        flag = eager.new_variable(FLAG_DTYPE)
        tf.raw_ops.AssignVariableOp(
            resource=flag,
            value=eager.to_tensor(np.zeros([], FLAG_DTYPE.as_numpy_dtype)),
        )
    try:
        outputs = function([*inputs, flag], cancel)
    except tf.errors.OpError:
        _raise_if_set(flag, device)
        raise
    _raise_if_set(flag, device)
    return outputs


def _raise_if_set(flag: tf.Tensor, device: str) -> None:
    with tf.device(device):
        value = tf.raw_ops.ReadVariableOp(resource=flag, dtype=FLAG_DTYPE)
    if eager.to_array(value):
        raise IndexOutOfRange(f"An index is out of range on {device}.")
