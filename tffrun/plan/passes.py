"""What clients are asked to do, free of TFF's language."""

import dataclasses
import enum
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


class Choice(enum.IntEnum):
    """Which engine runs clients. The protocol has the same numbers."""

    TENSORFLOW = 0
    AUTO = 1  # The compiled one, where it can and that pays.
    IF_POSSIBLE = 2  # The compiled one, where it can. Otherwise there is a warning.
    COMPILED = 3  # The compiled one. Otherwise a pass over datasets is refused.


@dataclasses.dataclass(frozen=True)
class Outlook:
    """What each worker can expect of a pass, if all get an equal share.

    Attributes:
        steps: How many elements its clients read in all, or a guess. It is 0 only if
            the pass reads no dataset.
        batch_sizes: Those that the pipelines of all clients name.
    """

    clients: int = 0
    steps: int = 0
    batch_sizes: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class Options:
    """How a pass may be sped up."""

    rewrites: bool = True
    engine: Choice = Choice.TENSORFLOW
    outlook: Outlook = Outlook()

    def verdict(self, compiled: int, clients: int, why: str) -> tuple[str, str]:
        """Returns the engine that ran most clients, and why any were not compiled."""
        if self.engine is Choice.TENSORFLOW:
            why = "The driver did not ask for the compiled engine."
        elif 0 < compiled < clients:
            why = f"{clients - compiled} of {clients} clients ran on TensorFlow. {why}"
        return "compiled" if 2 * compiled > clients else "tensorflow", why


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
