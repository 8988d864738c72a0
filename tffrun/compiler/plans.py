"""What is left of a computation once it is planned."""

import dataclasses

from tffrun.compiler.flow import Slot
from tffrun.transport.stages import Routine, Stage


@dataclasses.dataclass(frozen=True)
class ServerStep:
    """Work on the driver. Its routine has `inputs` at hand."""

    routine: Routine
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]


@dataclasses.dataclass(frozen=True)
class ClientStep:
    """One pass over the clients, with every aggregate that is ready."""

    stage: Stage
    merge: Routine | None  # At hand: shared, then two shards' accumulators.
    shared: tuple[Slot, ...]
    own: tuple[Slot, ...]  # What each client gets.
    results: tuple[Slot, ...]  # What each client returns.
    totals: tuple[Slot, ...]


@dataclasses.dataclass(frozen=True)
class Plan:
    parameters: tuple[Slot, ...]
    steps: tuple[ServerStep | ClientStep, ...]
    results: tuple[Slot, ...]
