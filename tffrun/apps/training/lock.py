"""Gives a folder to one process at a time."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from tffrun import errors

FILE = ".lock"


@contextlib.contextmanager
def held(path: Path) -> Iterator[None]:
    """The system lets go of the lock when its holder dies, however it dies."""
    with (path / FILE).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise errors.Error(
                f"Another run is using {path}. Wait for it, or use another --out."
            ) from None
        yield
