"""What is left of a computation once it is planned."""

import dataclasses

from tffrun.compiler.flow import Symbol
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


@dataclasses.dataclass(frozen=True)
class Plan:
    parameters: tuple[Symbol, ...]
    phases: tuple[ServerWork | ClientWork, ...]
    results: tuple[Symbol, ...]
