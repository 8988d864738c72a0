"""Shows that long work goes on: as a bar on a terminal, and as plain lines in a log."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 5.0
_LINE = "{n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"
_LINE_WITHOUT_END = "{n_fmt}{unit} [{elapsed}, {rate_fmt}{postfix}]"


@contextlib.contextmanager
def bar(*, enabled: bool = True, **options: Any) -> Iterator[tqdm]:
    """Takes the options that `tqdm` takes."""
    if sys.stderr.isatty() or not enabled:
        with tqdm(disable=not enabled, **options) as shown:
            yield shown
        return
    line = _LINE if "total" in options else _LINE_WITHOUT_END
    with (
        open(os.devnull, "w") as nowhere,
        tqdm(file=nowhere, bar_format=line, **options) as hidden,
    ):
        with _printing(lambda: str(hidden)):
            yield hidden
        if hidden.n > hidden.initial:
            print(hidden, file=sys.stderr)


def reporting(
    activity: str, *, enabled: bool = True
) -> contextlib.AbstractContextManager[None]:
    """Prints a line every few seconds, for work whose length is not known."""
    if not enabled:
        return contextlib.nullcontext()
    start = time.monotonic()
    return _printing(lambda: f"{activity}: {time.monotonic() - start:.0f} s")


@contextlib.contextmanager
def _printing(line: Callable[[], str]) -> Iterator[None]:
    done = threading.Event()

    def report() -> None:
        while not done.wait(SECONDS_BETWEEN_LINES):
            print(line() + "\n", end="", file=sys.stderr, flush=True)

    thread = threading.Thread(target=report, name="tffrun-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
