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

from tffrun.compiler import layering, means, secure_sums, structs, tff_private, tracing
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
                tracer = _Tracer(self._simulate_secure_sums, is_at_sites=datasets_stay)
                leaves = structs.flatten(tracer.call(call))
                results = [leaf for leaf in leaves if isinstance(leaf, Symbol)]
                plan = layering.layer(
                    tracer.parameters,
                    results,
                    datasets_stay=datasets_stay,
                    steady=steady,
                )
                self._plans[key] = dataclasses.replace(
                    plan, has_secure_sums=tracer.has_secure_sums
                )
            return self._plans[key]


class _Tracer:
    """Traces one call, and notes its parameters."""

    def __init__(self, simulates: bool, *, is_at_sites: bool) -> None:
        self.parameters: list[Symbol] = []
        self.has_secure_sums = False
        self._simulates, self._is_at_sites = simulates, is_at_sites

    def call(self, call: Application) -> tracing.Traced:
        function = self._function(call.function)
        if (parameter := call.signature.parameter) is None:
            return function(None, SERVER)
        traced = []
        leaf_types = structs.leaf_types(parameter)
        for leaf, (leaf_type, per_client) in zip(call.leaves, leaf_types, strict=True):
            if isinstance(leaf, Function):
                traced.append(self._function(leaf))
            else:
                scope = CLIENTS if per_client else SERVER
                self.parameters.append(Symbol(structs.spec(leaf_type), scope))
                traced.append(self.parameters[-1])
        return function(structs.pack(parameter, traced), SERVER)

    def _function(self, function: Function) -> tracing.Traced:
        if isinstance(function, Returned):
            return structs.flatten(self.call(function.call))[function.leaf]
        block = tff.framework.ComputationBuildingBlock.from_proto(function.proto)
        if self._is_at_sites:
            block, has_any = secure_sums.as_plain_sums(block)
            self.has_secure_sums |= has_any and not self._simulates
        if self._simulates:
            block, _ = tff_private.replace_secure_intrinsics(block)
        block, _ = tff_private.replace_intrinsics(means.count_with_a_scalar(block))
        return tracing.trace(block, {})


def _identity(part: Any) -> Hashable:
    if isinstance(part, Computation):
        return part.digest
    return part.leaf if isinstance(part, Returned) else None
