"""Where a computation's time went."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator

from tffrun.plan.clients import Spent


@dataclasses.dataclass
class Timing:
    """The seconds and bytes of one call of a computation, as the driver saw them.

    Attributes:
        planning: Turning the computation into graphs. Near zero after the first call.
        sending: Serialising the arguments, and waiting while no worker could start.
        computing: Waiting for workers. Sending that overlaps with it counts here.
        merging: Joining the shards, and the server's own work.
        bytes_sent: To all workers.
        bytes_received: From all workers.
        engine: `compiled` or `tensorflow`, whichever ran most clients. It is None if
            there were none.
        why: What kept clients off the compiled engine, or None if nothing did.
        between: Since the cluster's previous call ended. It is 0 for the first call,
            and for one that overlaps another.
        worker_data: Making datasets, and reading them into batches. This and the next
            two are summed over all slots of all workers.
        worker_compiling: Rewriting, loading and compiling graphs, or waiting for that.
        worker_computing: The rest of the clients' work, and folding it in.
    """

    planning: float = 0.0
    sending: float = 0.0
    computing: float = 0.0
    merging: float = 0.0
    bytes_sent: int = 0
    bytes_received: int = 0
    engine: str | None = None
    why: str | None = None
    between: float = 0.0
    worker_data: float = 0.0
    worker_compiling: float = 0.0
    worker_computing: float = 0.0


class Gaps:
    """Measures the time between a cluster's calls. Any thread may use it."""

    def __init__(self) -> None:
        self._running = 0
        self._ended: float | None = None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def call(self, timing: Timing, began: float) -> Iterator[None]:
        """The block is a call, whose arguments were first looked at when it `began`."""
        with self._lock:
            if self._ended is not None and not self._running:
                timing.between = max(0.0, began - self._ended)
            self._running += 1
        try:
            yield
        finally:
            with self._lock:
                self._running -= 1
                self._ended = time.perf_counter()


def note_spent(timing: Timing, spent: Spent) -> None:
    timing.worker_data += spent.data
    timing.worker_compiling += spent.compiling
    timing.worker_computing += spent.computing


def note_engine(timing: Timing, engine: str, why: str, reads_datasets: bool) -> None:
    """Of a call's passes, the last over datasets counts, or else the first."""
    if reads_datasets or timing.engine is None:
        timing.engine, timing.why = engine, why or None


@contextlib.contextmanager
def measure(timing: Timing, part: str) -> Iterator[None]:
    """Adds the seconds that the block takes to one part of `timing`."""
    start = time.perf_counter()
    try:
        yield
    finally:
        setattr(timing, part, getattr(timing, part) + time.perf_counter() - start)
