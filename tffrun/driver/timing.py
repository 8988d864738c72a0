"""Where a computation's time went."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator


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
    """

    planning: float = 0.0
    sending: float = 0.0
    computing: float = 0.0
    merging: float = 0.0
    bytes_sent: int = 0
    bytes_received: int = 0
    engine: str | None = None
    why: str | None = None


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
