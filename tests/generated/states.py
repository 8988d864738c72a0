"""The values that a program works on.

Every value ends up in an integer hash, so that any wrong one shows. A float that went
through arithmetic never does, because it may differ by rounding.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

PRIME = 1_000_003

Element = tuple[tf.Tensor, ...]
"""An int64 key, then other columns of the same shape."""


class State(NamedTuple):
    hash: tf.Tensor
    count: tf.Tensor
    single: tf.Tensor
    double: tf.Tensor
    flag: tf.Tensor
    text: tf.Tensor


DTYPES = State(np.int64, np.int32, np.float32, np.float64, np.bool_, np.str_)


def start(number: tf.Tensor | int) -> State:
    rest = (tf.zeros([], tf.as_dtype(dtype)) for dtype in DTYPES[1:])
    return State(tf.cast(number, tf.int64), *rest)


def absorb(state: State, *tensors: tf.Tensor) -> State:
    """Hashes exact values into `state`, in a way that depends on their order."""
    hashed = state.hash
    for tensor in tensors:
        flat = tf.reshape(_as_integers(tensor), [-1]) % PRIME
        weights = tf.range(tf.size(flat, tf.int64)) + 1
        hashed = (31 * hashed + tf.reduce_sum(flat * weights) + 1) % PRIME
    return state._replace(hash=hashed)


def element(key: tf.Tensor, variant: int) -> Element:
    """Returns `key` with one of six mixes of dtypes beside it."""
    columns = [
        (),
        (tf.int32,),
        (tf.float32, tf.int32),
        (tf.string,),
        (tf.bool, tf.float64),
        (tf.float32,),
    ][variant % 6]
    return key, *(
        tf.as_string(key) if dtype == tf.string else tf.cast(key % 7, dtype)
        for dtype in columns
    )


def _as_integers(tensor: tf.Tensor) -> tf.Tensor:
    if tensor.dtype == tf.string:
        return tf.strings.to_hash_bucket_fast(tensor, PRIME)
    return tf.cast(tensor * 64 if tensor.dtype.is_floating else tensor, tf.int64)
