"""Values as plain nested tuples, which follow the structs of their TFF types.

A placement adds no level: a federated struct and a struct of federated values have
the same form, which is why zipping costs nothing.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tffrun import errors
from tffrun.compiler.flow import Spec


def flatten(value: Any) -> list[Any]:
    if isinstance(value, tuple):
        return [leaf for part in value for leaf in flatten(part)]
    return [] if value is None else [value]


def components(value: Any, type_spec: tff.Type) -> list[Any]:
    """Flattens a dataset's element as `tf.data` does: named parts in sorted order."""
    if not isinstance(type_spec, tff.StructType):
        return [value]
    parts = list(zip(tff.structure.iter_elements(type_spec), value, strict=True))
    if all(name for (name, _), _ in parts):
        parts.sort(key=lambda part: part[0][0])
    return [leaf for (_, kind), part in parts for leaf in components(part, kind)]


def pack(type_spec: tff.Type, leaves: Iterable[Any]) -> Any:
    """The inverse of `flatten`."""
    leaves = iter(leaves)
    if isinstance(type_spec, tff.FederatedType):
        return pack(type_spec.member, leaves)
    if isinstance(type_spec, tff.StructType):
        return tuple(pack(part, leaves) for part in type_spec)
    return next(leaves)


def leaf_types(
    type_spec: tff.Type, per_client: bool = False
) -> Iterator[tuple[tff.Type, bool]]:
    """Yields the type of each leaf, and whether each client has a value of its own."""
    if isinstance(type_spec, tff.FederatedType):
        yield from leaf_types(type_spec.member, is_per_client(type_spec))
    elif isinstance(type_spec, tff.StructType):
        for part in type_spec:
            yield from leaf_types(part, per_client)
    else:
        yield type_spec, per_client


def is_per_client(type_spec: tff.FederatedType) -> bool:
    return type_spec.placement is tff.CLIENTS and not type_spec.all_equal


def spec(leaf: tff.Type) -> Spec:
    if isinstance(leaf, tff.SequenceType):
        return Spec(tf.variant, ())
    if isinstance(leaf, tff.TensorType):
        return Spec(tf.as_dtype(leaf.dtype.type), leaf.shape)
    raise errors.Error(f"A value of type {leaf} cannot be computed.")


def specs(type_spec: tff.Type) -> list[Spec]:
    return [spec(leaf) for leaf, _ in leaf_types(type_spec)]
