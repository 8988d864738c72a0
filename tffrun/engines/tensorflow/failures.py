"""Puts what a graph raised into words."""

import re

import tensorflow as tf

from tffrun import errors

_INTERNAL_NAMES = re.compile(r"\{\{function_node \w+\}\} ?| \[Op:\w+\]( name: )?")
_MISSING_FILE = (
    "\nA dataset opens its files where it runs. Put them at the same path on every "
    "worker, or read them on the driver and pass the records to "
    "Dataset.from_tensor_slices."
)


def describe(error: Exception) -> str:
    if isinstance(error, tf.errors.OpError):
        message = _INTERNAL_NAMES.sub("", error.message).strip()
        if isinstance(error, tf.errors.NotFoundError) and "No such file" in message:
            message += _MISSING_FILE
        return message
    if isinstance(error, errors.Error):
        return str(error)
    return f"{type(error).__name__}: {error}"
