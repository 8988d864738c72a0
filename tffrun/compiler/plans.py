"""What is left of a computation once it is planned."""

import dataclasses
import functools

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun.compiler.flow import Symbol
from tffrun.graphs import effects, sums
from tffrun.plan.blob import Blob
from tffrun.plan.passes import Pass, Routine


@dataclasses.dataclass(frozen=True)
class ServerWork:
    """Work on the driver. Its routine has `inputs` at hand."""

    routine: Routine
    inputs: tuple[Symbol, ...]
    outputs: tuple[Symbol, ...]


@dataclasses.dataclass(frozen=True)
class RecipeWork:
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
        graph = GraphDef.FromString(bytes(self.merge.graph.data))
        if (pairs := sums.addends(graph)) is None:
            return False
        at_hand, count = self.merge.inputs, len(self.totals)
        return all(each.spec.dtype != tf.string for each in self.totals) and all(
            {at_hand[a], at_hand[b]} == {at, at + count}
            for at, (a, b) in enumerate(pairs, len(self.shared))
        )


@dataclasses.dataclass(frozen=True)
class Plan:
    parameters: tuple[Symbol, ...]
    phases: tuple[RecipeWork | ServerWork | ClientWork, ...]
    results: tuple[Symbol, ...]
