"""What is left of a computation once it is planned."""

import dataclasses
import functools

from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun.compiler import flow, fusion
from tffrun.compiler.flow import Aggregate, Symbol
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
    def sums(self) -> tuple[int, ...]:
        """The places of the totals whose aggregate merges by adding numbers."""
        aggregates = {total.producer for total in self.totals}
        adding = {a for a in aggregates if isinstance(a, Aggregate) and _only_adds(a)}
        return tuple(at for at, t in enumerate(self.totals) if t.producer in adding)

    @property
    def is_in_any_order(self) -> bool:
        """Whether the order of the clients matters to nothing but rounding."""
        return len(self.sums) == len(self.totals)


@dataclasses.dataclass(frozen=True)
class Plan:
    """`has_secure_sums` says that no site's sum may reach the driver unmasked."""

    parameters: tuple[Symbol, ...]
    phases: tuple[RecipeWork | ServerWork | ClientWork, ...]
    results: tuple[Symbol, ...]
    has_secure_sums: bool = False


def _only_adds(aggregate: Aggregate) -> bool:
    merge = fusion.fuse(aggregate.merged, flow.is_local)
    if (pairs := sums.addends(merge.graph)) is None:
        return False
    return all(
        left.spec.dtype.is_numeric
        and {merge.inputs[a], merge.inputs[b]} == {left, right}
        for (a, b), left, right in zip(
            pairs, aggregate.left, aggregate.right, strict=True
        )
    )
