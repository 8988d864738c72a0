"""What goes into a shard, and what comes out."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tffrun.plan.values import ResidentDataset, Value, bytes_to_send


@dataclasses.dataclass(frozen=True)
class Client:
    index: int  # In the cohort.
    values: Sequence[Value]
    key: bytes = b""  # The worker that runs it derives this.

    @property
    def nbytes(self) -> int:
        """Of the values that are sent, which is a guide to how much work it is."""
        return bytes_to_send(self.values)


@dataclasses.dataclass(frozen=True, eq=False)
class Shared:
    """The values that all clients get. A worker has one object for a whole round."""

    values: Sequence[Value]

    @functools.cached_property
    def nbytes(self) -> int:
        return sum(v.nbytes for v in self.values if isinstance(v, np.ndarray))

    @functools.cached_property
    def residents(self) -> list[ResidentDataset]:
        return [value for value in self.values if isinstance(value, ResidentDataset)]


class Spent(NamedTuple):
    """The seconds that a worker spent on a shard, summed over its slots."""

    data: float = 0.0
    compiling: float = 0.0
    computing: float = 0.0


@dataclasses.dataclass(frozen=True)
class ShardOutput:
    """A finished shard.

    Attributes:
        results: By client, if the pass returns any.
        totals: The accumulators.
        fallbacks: Why the shard did without one of the ways to speed it up.
        compiled: How many of its clients ran on the compiled engine.
        why: Why the others did not.
        offer: The link to a site that has kept sums back, and its `pb.Offer` of them.
        position: Among the pass's shards, in the order of their clients.
        count: Of the pass's shards.
    """

    results: Mapping[int, Sequence[Value]]
    totals: Sequence[Value]
    fallbacks: Sequence[str] = ()
    compiled: int = 0
    why: str = ""
    spent: Spent = dataclasses.field(default_factory=Spent)
    offer: tuple[Any, Any] | None = None
    position: int = 0
    count: int = 1
