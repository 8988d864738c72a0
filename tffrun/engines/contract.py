"""What the shard loop asks of an engine.

An engine only computes. Order, concurrency, memory, blame and falling back to another
engine are the loop's. So a method may raise anything, changes nothing that it was
given, and gives the same when it is called again.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

from tffrun import errors
from tffrun.execution.cancellation import Cancellation
from tffrun.execution.devices import Device
from tffrun.plan.clients import Client, Shared
from tffrun.plan.passes import Pass
from tffrun.plan.values import Value

COMPILED = "the compiled engine"

Work = Any
"""What a group of clients has computed, in a form that only its engine reads."""
Totals = Any
"""The accumulators, likewise. An engine also takes them as another's `export`."""


class Passed(errors.Error):
    """These clients of a group are for the next engine, by no fault of this one.

    Attributes:
        needs_host: Whether they may be at fault, in a way that only TensorFlow's CPU
            kernels put into words, such as an id that is out of range.
    """

    def __init__(
        self, reason: str, clients: Sequence[int], *, needs_host: bool = False
    ) -> None:
        super().__init__(reason)
        self.clients, self.needs_host = clients, needs_host


class Refused(errors.Error):
    """The compiled engine was insisted on, and cannot run the pass."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f'A pass over datasets cannot be compiled. {reason} With engine="auto", or '
            "--engine=auto, it runs on TensorFlow."
        )


@dataclasses.dataclass(frozen=True)
class Declined:
    """Why an engine does not run a pass, and whether the user would expect it to."""

    reason: str
    warn: bool = False


class PreparedPass(Protocol):
    """One shard's pass. Many threads may call `work`, and one at a time the rest.

    It is in two halves so that groups can work at once, and still be folded in order.
    """

    def group_size(self) -> int:
        """Returns the most clients to give it at once.

        On a CPU a group gives the same, to the bit, as its clients one by one.
        """

    def zero(self) -> Totals:
        """Returns the totals before any client."""

    def work(self, group: Sequence[Client], device: Device) -> Work: ...

    def fold(
        self, totals: Totals, group: Sequence[Client], work: Work
    ) -> tuple[Totals, list[list[Value]]]:
        """Returns the totals with the group in them, and each client's results.

        It may use up `work`, which is done again if this fails.
        """

    def export(self, totals: Totals) -> list[Value]: ...


class Engine(Protocol):
    @property
    def name(self) -> str:
        """For warnings, as in "runs without the rewrites"."""

    def prepare(
        self,
        pass_: Pass,
        shared: Shared,
        home: Device,
        cancel: Cancellation,
        first: Sequence[Client],
    ) -> PreparedPass | Declined:
        """`home` is where the totals live. `cancel` stops all that the pass does.

        `first` are the shard's first few clients, to size the work by.
        """
