"""A value with its TFF type, and the operations that any executor offers on it."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow_federated as tff

from tffrun.compiler import structs
from tffrun.compiler.planner import Application


class WrongArgument(TypeError):
    """A function was given as many values as it takes, but of other types."""


@dataclasses.dataclass(frozen=True)
class Typed:
    type_spec: tff.Type
    leaves: tuple[Any, ...]

    @classmethod
    def struct(cls, parts: Iterable[tuple[str | None, "Typed"]]) -> "Typed":
        parts = list(parts)
        type_spec = tff.StructType([(name, part.type_spec) for name, part in parts])
        return cls(type_spec, tuple(leaf for _, part in parts for leaf in part.leaves))

    def select(self, index: int) -> "Typed":
        if not isinstance(self.type_spec, tff.StructType):
            raise TypeError(f"Cannot select from a value of type {self.type_spec}.")
        if not 0 <= index < len(self.type_spec):
            raise IndexError(f"The type {self.type_spec} has no element {index}.")
        part = structs.pack(self.type_spec, self.leaves)[index]
        return Typed(self.type_spec[index], tuple(structs.flatten(part)))

    def applied_to(self, argument: "Typed | None") -> Application:
        signature = self.type_spec
        if not isinstance(signature, tff.FunctionType):
            raise TypeError(f"Cannot call a value of type {signature}.")
        given = None if argument is None else argument.type_spec
        expected, found = _outline(signature.parameter), _outline(given)
        if expected != found:
            problem = WrongArgument if len(expected) == len(found) else TypeError
            raise problem(f"Cannot call {signature} on a value of type {given}.")
        return Application(
            self.leaves[0], signature, argument.leaves if argument else ()
        )


def _outline(type_spec: tff.Type | None) -> list[np.dtype | type]:
    """What two types must share, when one was inferred from values without names."""
    if type_spec is None:
        return []
    return [
        leaf.dtype.type if isinstance(leaf, tff.TensorType) else type(leaf)
        for leaf, _ in structs.leaf_types(type_spec)
    ]
