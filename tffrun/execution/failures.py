"""Puts what a graph raised into words."""

import functools
import re
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import tensorflow as tf

from tffrun import errors

_P = ParamSpec("_P")
_T = TypeVar("_T")

_INTERNAL_NAMES = re.compile(r"\{\{function_node \w+\}\} ?| \[Op:\w+\]( name: )?")
# A copy to a full device is an internal error, not one of exhausted resources.
_NO_ROOM_FOR_A_COPY = "Dst tensor is not initialized"
_MISSING_FILE = (
    "\nA dataset opens its files where it runs. Put them at the same path on every "
    "worker, or read them on the driver and pass the records to "
    "Dataset.from_tensor_slices."
)


def in_plain_words(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Has `function` raise tffrun's errors in place of TensorFlow's."""

    @functools.wraps(function)
    def wrapper(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        try:
            return function(*arguments, **keywords)
        except tf.errors.OpError as error:
            exhausted = isinstance(error, tf.errors.ResourceExhaustedError)
            exhausted |= _NO_ROOM_FOR_A_COPY in error.message
            kind = errors.OutOfMemory if exhausted else errors.Error
            failure = kind(describe(error))
        raise failure  # Out here, it keeps none of the call's tensors alive.

    return wrapper


def describe(error: Exception) -> str:
    if not isinstance(error, tf.errors.OpError):
        return errors.describe(error)
    message = _INTERNAL_NAMES.sub("", error.message).strip()
    if isinstance(error, tf.errors.NotFoundError) and "No such file" in message:
        message += _MISSING_FILE
    return message
