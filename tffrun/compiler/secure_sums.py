"""Writes TFF's secure sums as plain ones, which sites then mask.

A value that is out of range is an error, as in TFF. A guarded site would keep its own
error to itself, so the clients count such values, and the server raises it.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

_MOST_BITS = 62


def as_plain_sums(block: Any) -> tuple[Any, bool]:
    """Also returns whether there were any."""
    return tff.framework.transform_postorder(block, _replace)


def _replace(block: Any) -> tuple[Any, bool]:
    if not isinstance(block, tff.framework.Intrinsic) or block.uri not in _BODIES:
        return block, False
    value, limit = block.type_signature.parameter
    body = _BODIES[block.uri](value.member, limit)
    return tff.federated_computation(body, value, limit).to_building_block(), True


def _bounded(member: tff.Type, limit: tff.Type, largest: Callable) -> Callable:
    maxima_of = tff.tensorflow.computation(
        lambda limits: _like(limits, list(map(largest, _leaves(limits)))), limit
    )

    @tff.tensorflow.computation(member, maxima_of.type_signature.result)
    def count_excess(value: Any, limits: Any) -> tf.Tensor:
        counts = [
            tf.reduce_sum(tf.cast(tf.cast(leaf, tf.int64) > each, tf.int64))
            for leaf, each in _with_limits(value, limits)
        ]
        return tf.minimum(sum(counts, tf.zeros([], tf.int64)), 1)

    @tff.tensorflow.computation(member, tff.TensorType(tf.int64.as_numpy_dtype))
    def checked(total: Any, excess: tf.Tensor) -> Any:
        message = "client value larger than maximum specified for secure sum"
        with tf.control_dependencies([tf.Assert(tf.equal(excess, 0), [message])]):
            return _like(total, [tf.identity(leaf) for leaf in _leaves(total)])

    def body(value: Any, limits: Any) -> Any:
        everywhere = tff.federated_value(maxima_of(limits), tff.CLIENTS)
        excess = tff.federated_map(count_excess, (value, everywhere))
        sums = tff.federated_sum(value), tff.federated_sum(excess)
        return tff.federated_map(checked, sums)

    return body


def _up_to_a_maximum(member: tff.Type, limit: tff.Type) -> Callable:
    return _bounded(member, limit, lambda most: tf.cast(most, tf.int64))


def _up_to_a_bitwidth(member: tff.Type, limit: tff.Type) -> Callable:
    def largest(bits: tf.Tensor) -> tf.Tensor:
        message = [bits, f"is greater than maximum bitwidth {_MOST_BITS}"]
        with tf.control_dependencies([tf.Assert(bits <= _MOST_BITS, message)]):
            return tf.constant(2, tf.int64) ** tf.cast(bits, tf.int64) - 1

    return _bounded(member, limit, largest)


def _modular(member: tff.Type, limit: tff.Type) -> Callable:
    """It adds in 64 bits, as the sum may not fit the dtype before it is reduced."""
    dtypes = [tf.as_dtype(leaf.dtype) for leaf in tff.structure.flatten(member)]

    def reduced(value: Any, moduli: Any) -> list[tf.Tensor]:
        return [
            tf.cast(leaf, tf.int64) % tf.cast(modulus, tf.int64)
            for leaf, modulus in _with_limits(value, moduli)
        ]

    widened = tff.tensorflow.computation(
        lambda value, moduli: _like(value, reduced(value, moduli)), member, limit
    )
    narrowed = tff.tensorflow.computation(
        lambda total, moduli: _like(
            total, list(map(tf.cast, reduced(total, moduli), dtypes))
        ),
        widened.type_signature.result,
        limit,
    )

    def body(value: Any, moduli: Any) -> Any:
        at_clients, at_server = (
            tff.federated_value(moduli, place) for place in (tff.CLIENTS, tff.SERVER)
        )
        total = tff.federated_sum(tff.federated_map(widened, (value, at_clients)))
        return tff.federated_map(narrowed, (total, at_server))

    return body


def _leaves(value: Any) -> list[tf.Tensor]:
    return tff.structure.flatten(_as_struct(value))


def _like(value: Any, leaves: list[tf.Tensor]) -> Any:
    return tff.structure.pack_sequence_as(_as_struct(value), leaves)


def _as_struct(value: Any) -> Any:
    if tf.is_tensor(value):
        return value
    return tff.structure.from_container(value, recursive=True)


def _with_limits(value: Any, limits: Any) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """One limit stands for all the leaves."""
    leaves = _leaves(value)
    each = [limits] * len(leaves) if tf.is_tensor(limits) else _leaves(limits)
    return list(zip(leaves, each, strict=True))


_BODIES = {
    "federated_secure_sum": _up_to_a_maximum,
    "federated_secure_sum_bitwidth": _up_to_a_bitwidth,
    "federated_secure_modular_sum": _modular,
}
