"""Gives each call of a computation the key of its clients' draws."""

import contextlib
import contextvars
import itertools
import numbers
from collections.abc import Iterator

from tffrun import errors
from tffrun.plan import keys


class KeySource:
    """Numbers the calls under one seed. Any thread may use it."""

    def __init__(self, seed: int | None) -> None:
        check(seed)
        self._root = keys.random() if seed is None else keys.derive(b"", int(seed))
        self._calls = itertools.count()

    def next_key(self) -> bytes:
        """Within `seeded`, that block's source stands in for this one."""
        source = _override.get(self)
        return keys.derive(source._root, next(source._calls))


_override: contextvars.ContextVar[KeySource] = contextvars.ContextVar("seeded")


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Has the calls in the block draw as the first calls of a cluster with `seed` do.

    A program that resumes from a checkpoint repeats its draws if it runs each round in
    such a block, with a seed of that round's own. It applies to this thread or task.
    """
    token = _override.set(KeySource(seed))
    try:
        yield
    finally:
        _override.reset(token)


def check(seed: object) -> None:
    if seed is not None and not isinstance(seed, numbers.Integral):
        raise errors.Error(f"seed must be an integer or None, not {seed!r}.")
