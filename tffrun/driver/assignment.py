"""What the interpreter asks of a backend."""

import dataclasses
from collections.abc import Sequence

from tffrun.execution.cancellation import Cancellation
from tffrun.plan.clients import Client
from tffrun.plan.passes import Pass
from tffrun.plan.values import Value


@dataclasses.dataclass(frozen=True)
class Assignment:
    """A pass, the whole cohort to run it on, and the key of its draws.

    Attributes:
        sums: The accumulators that are only added up, so that sites can mask them.
        is_secure: Whether they must.
    """

    pass_: Pass
    shared: Sequence[Value]
    clients: Sequence[Client]
    key: bytes
    cancel: Cancellation
    reads_datasets: bool
    is_in_any_order: bool = False
    sums: tuple[int, ...] = ()
    is_secure: bool = False
