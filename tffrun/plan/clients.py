"""What goes into a shard, and what comes out."""

import dataclasses
from collections.abc import Mapping, Sequence

from tffrun.plan.values import Value


@dataclasses.dataclass(frozen=True)
class Client:
    index: int  # In the cohort.
    values: Sequence[Value]


@dataclasses.dataclass(frozen=True)
class ShardOutput:
    results: Mapping[int, Sequence[Value]]  # By client, if the stage returns any.
    totals: Sequence[Value]
