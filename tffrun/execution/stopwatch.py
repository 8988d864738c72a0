"""Splits the time that slots spend on a shard into data, compiling and computing.

Parts nest, and each moment counts for the innermost. Outside `Stopwatch.running`, as on
the driver, they measure nothing.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import TypeVar

from tffrun.plan.clients import Spent

_T = TypeVar("_T")


class _Laps:
    """One thread's seconds so far, and the parts that it is in."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(Spent._fields, 0.0)
        self.parts = ["computing"]
        self._since = time.perf_counter()

    def lap(self) -> None:
        now = time.perf_counter()
        self.seconds[self.parts[-1]] += now - self._since
        self._since = now


class _Thread(threading.local):
    laps: _Laps | None = None


_thread = _Thread()


class Part(contextlib.ContextDecorator):
    """Counts a block, or each call of a function that it decorates."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        if laps := _thread.laps:
            laps.lap()
            laps.parts.append(self._name)

    def __exit__(self, *_: object) -> None:
        if laps := _thread.laps:
            laps.lap()
            laps.parts.pop()

    def each(self, items: Iterator[_T]) -> Iterator[_T]:
        """Counts the making of each item, and not what the caller does with it."""
        while True:
            with self:
                try:
                    item = next(items)
                except StopIteration:
                    return
            yield item


DATA, COMPILING = Part("data"), Part("compiling")


class Stopwatch:
    """One shard's. Any number of threads may run it at once, and their times add up."""

    def __init__(self) -> None:
        self.spent = Spent()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Counts the block as computing, but for the parts within it."""
        laps = _thread.laps = _Laps()
        try:
            yield
        finally:
            laps.lap()
            _thread.laps = None
            with self._lock:
                self.spent = Spent(
                    *map(sum, zip(self.spent, laps.seconds.values(), strict=True))
                )
