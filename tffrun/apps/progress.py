"""Shows that long work goes on: as a bar on a terminal, and as plain lines in a log."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 5.0


def bar(items: Iterable[Any] | None = None, title: str = "", **options: Any) -> tqdm:
    """Takes the options that `tqdm` takes."""
    if sys.stderr.isatty():
        return tqdm(items, title, **options)
    form = "{n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"
    options |= {"mininterval": SECONDS_BETWEEN_LINES, "miniters": 1}
    return _Lines(items, bar_format=f"{title}: {form}" if title else form, **options)


class _Lines(tqdm):
    """Prints each state once, on a line of its own."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None and self.n != getattr(self, "_shown", self.initial):
            self._shown = self.n
            print(self, file=self.fp, flush=True)
        return False

    def close(self) -> None:
        if not self.disable and self.last_print_t >= self.start_t + self.delay:
            self.display()
        self.leave = False
        super().close()


@contextlib.contextmanager
def reporting(activity: str, *, enabled: bool = True) -> Iterator[None]:
    """Prints a line every few seconds, for work whose length is not known."""
    start, done = time.monotonic(), threading.Event()

    def report() -> None:
        while enabled and not done.wait(SECONDS_BETWEEN_LINES):
            tqdm.write(f"{activity}: {time.monotonic() - start:.0f} s", sys.stderr)

    threading.Thread(target=report, name="tffrun-progress", daemon=True).start()
    try:
        yield
    finally:
        done.set()
