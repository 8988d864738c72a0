"""Puts what a graph raised into words, with a gRPC status code."""

import re

import grpc
import tensorflow as tf

from tffrun import errors

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_INTERNAL_NAMES = re.compile(r"\{\{function_node \w+\}\} ?| \[Op:\w+\]( name: )?")
_MISSING_FILE = (
    "\nA dataset opens its files where it runs. Put them at the same path on every "
    "worker, or read them on the driver and pass the records to "
    "Dataset.from_tensor_slices."
)


def describe(error: Exception) -> tuple[grpc.StatusCode, str]:
    if isinstance(error, tf.errors.OpError):
        message = _INTERNAL_NAMES.sub("", error.message).strip()
        if isinstance(error, tf.errors.NotFoundError) and "No such file" in message:
            message += _MISSING_FILE
        return code_of(error.error_code), message
    if isinstance(error, errors.Error):
        return grpc.StatusCode.INVALID_ARGUMENT, str(error)
    return grpc.StatusCode.INTERNAL, f"{type(error).__name__}: {error}"


def code_of(number: int) -> grpc.StatusCode:
    """TensorFlow and gRPC number their status codes alike."""
    return _CODES.get(int(number), grpc.StatusCode.UNKNOWN)
