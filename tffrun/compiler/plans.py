"""What is left of a computation once it is planned."""

import dataclasses
import functools

from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun.compiler.flow import Symbol
from tffrun.graphs import effects
from tffrun.plan.passes import Pass, Routine


@dataclasses.dataclass(frozen=True)
class ServerWork:
    """Work on the driver. Its routine has `inputs` at hand."""

    routine: Routine
    inputs: tuple[Symbol, ...]
    outputs: tuple[Symbol, ...]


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


@dataclasses.dataclass(frozen=True)
class Plan:
    parameters: tuple[Symbol, ...]
    phases: tuple[ServerWork | ClientWork, ...]
    results: tuple[Symbol, ...]
