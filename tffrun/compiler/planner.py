"""Plans each call once, and remembers the plan."""

import dataclasses
import functools
import hashlib
import threading
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import cachetools
import tensorflow_federated as tff

from tffrun.compiler import layering, means, structs, tff_private, tracing
from tffrun.compiler.flow import CLIENTS, SERVER, Symbol
from tffrun.compiler.plans import Plan


@dataclasses.dataclass(frozen=True)
class Computation:
    """A function, as TFF's `Computation` message."""

    proto: Any

    @staticmethod
    def of(computation: tff.framework.ConcreteComputation) -> "Computation":
        """Returns the same for as long as `computation` lives, so it is hashed once."""
        if (known := _known.get(id(computation))) is None:
            proto = tff.framework.ConcreteComputation.get_proto(computation)
            known = _known[id(computation)] = Computation(proto)
            weakref.finalize(computation, _known.pop, id(computation), None)
        return known

    @functools.cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.proto.SerializeToString()).digest()


# By `id`, since TFF serialises a computation to hash it.
_known: dict[int, Computation] = {}


@dataclasses.dataclass(frozen=True)
class Returned:
    """The function at one leaf of a call's result. It is planned where it is used."""

    call: "Application"
    leaf: int


Function = Computation | Returned


@dataclasses.dataclass(frozen=True)
class Application:
    """A function, and the leaves of its argument: data, or other functions."""

    function: Function
    signature: tff.FunctionType
    leaves: tuple[Any, ...]

    def walk(self) -> Iterator[Any]:
        """Yields the functions and the data, of this call and of those within."""
        for part in (self.function, *self.leaves):
            yield part
            if isinstance(part, Returned):
                yield from part.call.walk()

    def data(self) -> list[Any]:
        """Returns the values for the plan's parameters."""
        return [part for part in self.walk() if not isinstance(part, Function)]


class Planner:
    """Keeps the plans used most recently. Any thread may use it."""

    def __init__(self, *, simulate_secure_sums: bool = False) -> None:
        self._simulate_secure_sums = simulate_secure_sums
        self._plans: cachetools.LRUCache[Hashable, Plan] = cachetools.LRUCache(64)
        self._lock = threading.Lock()

    def plan(
        self, call: Application, *, datasets_stay: bool = False, steady: bool = False
    ) -> Plan:
        """Returns the plan for the leaves of the result that are no functions."""
        key = datasets_stay, steady, *map(_identity, call.walk())
        with self._lock:
            if key not in self._plans:
                parameters: list[Symbol] = []
                leaves = structs.flatten(self._trace_call(call, parameters))
                results = [leaf for leaf in leaves if isinstance(leaf, Symbol)]
                self._plans[key] = layering.layer(
                    parameters, results, datasets_stay=datasets_stay, steady=steady
                )
            return self._plans[key]

    def _trace_call(
        self, call: Application, parameters: list[Symbol]
    ) -> tracing.Traced:
        function = self._trace_function(call.function, parameters)
        if (parameter := call.signature.parameter) is None:
            return function(None, SERVER)
        traced = []
        leaf_types = structs.leaf_types(parameter)
        for leaf, (leaf_type, per_client) in zip(call.leaves, leaf_types, strict=True):
            if isinstance(leaf, Function):
                traced.append(self._trace_function(leaf, parameters))
            else:
                scope = CLIENTS if per_client else SERVER
                parameters.append(Symbol(structs.spec(leaf_type), scope))
                traced.append(parameters[-1])
        return function(structs.pack(parameter, traced), SERVER)

    def _trace_function(
        self, function: Function, parameters: list[Symbol]
    ) -> tracing.Traced:
        if isinstance(function, Returned):
            result = self._trace_call(function.call, parameters)
            return structs.flatten(result)[function.leaf]
        block = tff.framework.ComputationBuildingBlock.from_proto(function.proto)
        if self._simulate_secure_sums:
            block, _ = tff_private.replace_secure_intrinsics(block)
        block, _ = tff_private.replace_intrinsics(means.count_with_a_scalar(block))
        return tracing.trace(block, {})


def _identity(part: Any) -> Hashable:
    if isinstance(part, Computation):
        return part.digest
    return part.leaf if isinstance(part, Returned) else None
