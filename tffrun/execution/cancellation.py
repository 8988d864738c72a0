"""Lets one thread stop the work of others."""

import contextlib
from collections.abc import Callable, Iterator

from tffrun import errors


class Cancellation:
    """Any thread may use it."""

    def __init__(self) -> None:
        self.is_cancelled = False
        self._stoppers: set[Callable[[], None]] = set()

    def cancel(self) -> None:
        self.is_cancelled = True
        for stop in self._stoppers.copy():
            stop()

    def check(self) -> None:
        if self.is_cancelled:
            raise errors.Cancelled("The computation was cancelled.")

    @contextlib.contextmanager
    def calling(self, stop: Callable[[], None]) -> Iterator[None]:
        """Calls `stop` if it is cancelled during the block."""
        self._stoppers.add(stop)
        try:
            self.check()
            yield
        finally:
            self._stoppers.remove(stop)
