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


@dataclasses.dataclass(frozen=True)
class Pass:
    """One pass over the clients. `pb.Shard` says what each routine has at hand."""

    work: Routine
    num_results: int
    zero: Routine | None = None
    fold: Routine | None = None
