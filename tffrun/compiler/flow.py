"""A computation with its lambdas, structs and placements evaluated away."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun.graphs import effects
from tffrun.graphs.ir.builder import Shape

_order = itertools.count()


@dataclasses.dataclass(frozen=True, eq=False)
class Scope:
    """Where a call runs: at the server, at each client, or inside some function."""

    name: str


SERVER = Scope("server")
CLIENTS = Scope("clients")


@dataclasses.dataclass(frozen=True)
class Spec:
    """The type of a tensor. A dataset is a scalar variant."""

    dtype: tf.DType
    shape: Shape

    @property
    def is_dataset(self) -> bool:
        return self.dtype == tf.variant


@dataclasses.dataclass(frozen=True, eq=False)
class Symbol:
    """A tensor or dataset, one for each client if its scope is `CLIENTS`.

    A broadcast value is just a symbol of the server. A parameter has no producer.
    """

    spec: Spec
    scope: Scope
    producer: "Operation | None" = dataclasses.field(default=None, repr=False)


class Operation:
    """Gives symbols their values. `order` is greater than that of all it depends on."""

    def __init__(
        self, inputs: Iterable[Symbol], specs: Iterable[Spec], scope: Scope
    ) -> None:
        self.inputs = tuple(inputs)
        self.outputs = tuple(Symbol(spec, scope, self) for spec in specs)
        self.scope = scope
        self.order = next(_order)


class Call(Operation):
    """Runs a closed graph."""

    def __init__(
        self,
        graph: GraphDef,
        inputs: Iterable[Symbol],
        specs: Iterable[Spec],
        scope: Scope,
    ) -> None:
        super().__init__(inputs, specs, scope)
        self.graph = graph

    @functools.cached_property
    def effects(self) -> effects.Effects:
        return effects.of(self.graph)


class Aggregate(Operation):
    """Folds the clients into accumulators, which end at the server.

    `accumulated` is computed from `left` and the clients' values, and `merged` from
    `left` and `right`, by calls that are `local`.
    """

    def __init__(
        self,
        zero: Sequence[Symbol],
        left: Sequence[Symbol],
        right: Sequence[Symbol],
        accumulated: Sequence[Symbol],
        merged: Sequence[Symbol],
    ) -> None:
        _, used = upstream([*accumulated, *merged], is_local)
        outside = [symbol for symbol in used if not is_local(symbol)]
        super().__init__([*zero, *outside], [symbol.spec for symbol in left], SERVER)
        self.zero, self.left, self.right = zero, left, right
        self.accumulated, self.merged = accumulated, merged


def is_local(symbol: Symbol) -> bool:
    return symbol.scope not in (SERVER, CLIENTS)


def upstream(
    symbols: Iterable[Symbol], inside: Callable[[Symbol], bool]
) -> tuple[list[Operation], list[Symbol]]:
    """Walks back from `symbols`, through the producers of those that are `inside`.

    Returns:
        The operations passed, in running order, and the symbols where the walk ended.
    """
    operations: set[Operation] = set()
    frontier: dict[Symbol, None] = {}
    pending = list(symbols)
    while pending:
        symbol = pending.pop()
        if symbol.producer is None or not inside(symbol):
            frontier[symbol] = None
        elif symbol.producer not in operations:
            operations.add(symbol.producer)
            pending += symbol.producer.inputs
    return sorted(operations, key=lambda operation: operation.order), list(frontier)
