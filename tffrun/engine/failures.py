"""Puts what a graph raised into words, with a gRPC status code."""

import grpc
import tensorflow as tf

from tffrun import errors

_CODES = {code.value[0]: code for code in grpc.StatusCode}


def describe(error: Exception) -> tuple[grpc.StatusCode, str]:
    if isinstance(error, tf.errors.NotFoundError) and "No such file" in error.message:
        return grpc.StatusCode.NOT_FOUND, (
            f"{error.message}\nA dataset opens its files where it runs. Put them at "
            "the same path on every worker, or read them on the driver and pass the "
            "records to Dataset.from_tensor_slices."
        )
    if isinstance(error, tf.errors.OpError):
        return code_of(error.error_code), error.message
    if isinstance(error, errors.Error):
        return grpc.StatusCode.INVALID_ARGUMENT, str(error)
    return grpc.StatusCode.INTERNAL, f"{type(error).__name__}: {error}"


def code_of(number: int) -> grpc.StatusCode:
    """TensorFlow and gRPC number their status codes alike."""
    return _CODES.get(int(number), grpc.StatusCode.UNKNOWN)
