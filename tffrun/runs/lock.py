"""Gives a folder to one process at a time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from tffrun import errors

FILE = ".lock"


@contextlib.contextmanager
def held(path: Path) -> Iterator[None]:
    """The system lets go of the lock when its holder dies, however it dies."""
    # Only `flock` on a file that stays in place also keeps earlier releases out.
    lock = filelock.FileLock(
        path / FILE, fallback_to_soft=False, preserve_lock_file=True
    )
    try:
        holding = lock.acquire(blocking=False)
    except filelock.Timeout:
        raise errors.Error(
            f"Another run is using {path}. Wait for it, or use another --out."
        ) from None
    with holding:
        yield
