"""Ops for tensors of TensorFlow, and for the symbolic tensors of either Keras.

The encoding is written once with these. It then runs in a graph, and also becomes
layers of the saved model that plain Keras loads. Keras 2 takes TensorFlow's ops as
layers, and Keras 3 takes only its own.
"""

import types
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun.modeling import networks

_TENSORFLOW = types.SimpleNamespace(
    cast=tf.cast,
    concatenate=tf.concat,
    cos=tf.cos,
    floor=tf.floor,
    isnan=tf.math.is_nan,
    mod=tf.math.floormod,
    one_hot=tf.one_hot,
    reshape=tf.reshape,
    sin=tf.sin,
    sum=tf.reduce_sum,
    take=tf.gather,
    where=tf.where,
    zeros_like=tf.zeros_like,
)


def of(x: Any) -> Any:
    """Returns the ops that take `x`, by their names in `keras.ops`."""
    return keras_of(x).ops if is_of_keras_3(x) else _TENSORFLOW


def keras_of(x: Any) -> Any:
    """Returns the Keras whose layers take `x`."""
    return networks.keras_api(3 if is_of_keras_3(x) else 2)


def is_of_keras_3(x: Any) -> bool:
    return networks.version_of(x) == 3


def dtype_of(x: Any) -> str:
    return tf.as_dtype(x.dtype).name


def cast(x: Any, dtype: str) -> Any:
    return x if dtype_of(x) == dtype else of(x).cast(x, dtype)


def joined(parts: list[Any]) -> Any:
    """Puts them side by side. Keras cannot load a concatenation of one."""
    return of(parts[0]).concatenate(parts, axis=-1) if parts[1:] else parts[0]


def exact(value: Any, x: Any) -> Any:
    """Returns a constant for `x`. Keras 3 would round a list to single precision."""
    return np.asarray(value, dtype_of(x)) if is_of_keras_3(x) else value
