"""Writes a file so that, whatever happens, it is the old one or the new one."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

DRAFT_PREFIX = ".draft-"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write, which then takes the place of `path`."""
    draft = path.with_name(DRAFT_PREFIX + path.name)
    try:
        yield draft
        _sync(draft)
        draft.replace(path)
        _sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
