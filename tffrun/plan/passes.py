"""What clients are asked to do, free of TFF's language."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

from tffrun.errors import Malformed
from tffrun.plan.blob import Blob

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Routine:
    """A closed graph, and for each argument its position among the values at hand."""

    graph: Blob
    inputs: tuple[int, ...]

    def select(self, at_hand: Sequence[_T]) -> list[_T]:
        try:
            return [at_hand[position] for position in self.inputs]
        except IndexError:
            raise Malformed("A graph asks for a value that is not there.") from None


@dataclasses.dataclass(frozen=True)
class Options:
    """How graphs may be sped up."""

    rewrites: bool = True
    xla: bool = False


PLAIN = Options(rewrites=False)


@dataclasses.dataclass(frozen=True)
class Pass:
    """One pass over the clients.

    Attributes:
        work: Has the shared values at hand, then one client's.
        num_results: How many of its first outputs return to the driver.
        zero: Has the shared values at hand. None if nothing is aggregated.
        fold: Has those at hand, then the accumulators, then the outputs of `work`.
        kept: The results that a worker may keep for a later pass, and only name.
    """

    work: Routine
    num_results: int
    zero: Routine | None = None
    fold: Routine | None = None
    kept: tuple[int, ...] = ()

    @property
    def identity(self) -> tuple[bytes, ...]:
        """What is the same for each round of one computation."""
        routines = filter(None, (self.work, self.zero, self.fold))
        return tuple(routine.graph.digest for routine in routines)
