"""What is left of a computation once it is planned."""

import dataclasses
import functools

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun.compiler.flow import Symbol
from tffrun.graphs import effects
from tffrun.graphs.ir import nodes
from tffrun.graphs.rewrites import inlining
from tffrun.plan.blob import Blob
from tffrun.plan.passes import Pass, Routine

_COMMUTATIVE = {"Add", "AddV2", "Maximum", "Minimum"}


@dataclasses.dataclass(frozen=True)
class ServerWork:
    """Work on the driver. Its routine has `inputs` at hand."""

    routine: Routine
    inputs: tuple[Symbol, ...]
    outputs: tuple[Symbol, ...]


@dataclasses.dataclass(frozen=True)
class Description:
    """Notes that each client's `output` is the dataset that `graph` makes of `inputs`.

    Nothing runs. A worker then reads that dataset as it does one that it was given.
    """

    graph: Blob
    inputs: tuple[Symbol, ...]
    output: Symbol


@dataclasses.dataclass(frozen=True)
class ClientWork:
    """One pass over the clients, with every aggregate that is ready."""

    pass_: Pass
    merge: Routine | None  # At hand: shared, then two shards' accumulators.
    shared: tuple[Symbol, ...]
    own: tuple[Symbol, ...]  # What each client gets.
    results: tuple[Symbol, ...]  # What each client returns.
    totals: tuple[Symbol, ...]

    @functools.cached_property
    def reads_datasets(self) -> bool:
        graph = GraphDef.FromString(bytes(self.pass_.work.graph.data))
        return effects.Effect.READS in effects.of(graph).when_called

    @functools.cached_property
    def is_in_any_order(self) -> bool:
        """Whether the order of the clients matters to nothing but rounding."""
        if self.merge is None:
            return True
        graph = inlining.inline_calls(GraphDef.FromString(bytes(self.merge.graph.data)))
        by_name = {node.name: node for node in graph.node}
        names = (argument.name for argument in nodes.arguments(graph))
        at_hand = dict(zip(names, self.merge.inputs, strict=True))
        for at, result in enumerate(nodes.results(graph), len(self.shared)):
            node = by_name[nodes.origin(result.input[0], by_name)[0]]
            operands = (nodes.origin(x, by_name)[0] for x in nodes.data_inputs(node))
            if (
                node.op not in _COMMUTATIVE
                or result.attr["T"].type == tf.string
                or set(map(at_hand.get, operands)) != {at, at + len(self.totals)}
            ):
                return False
        return True


@dataclasses.dataclass(frozen=True)
class Plan:
    parameters: tuple[Symbol, ...]
    phases: tuple[Description | ServerWork | ClientWork, ...]
    results: tuple[Symbol, ...]
