"""Drops the broadcasts that no round will use again.

A *series* is what one driver broadcasts to one pass, round after round. A tensor stays
while it is in the latest broadcast of any series. So a frozen layer stays, and so does
a model that is evaluated and then trained. A series that comes back to earlier
broadcasts keeps as many as it has lately gone back by.
"""

import collections
import threading
from collections.abc import Hashable, Iterable

from tffrun.execution.cache import Cache

_SERIES_KEPT = 256
_BROADCASTS_REMEMBERED = 16


class _Series:
    """`held` has the digests of the tensors to keep."""

    def __init__(self) -> None:
        self.held: frozenset[Hashable] = frozenset()
        # The latest first, each with how many broadcasts it took to serve it.
        self._past: collections.deque[tuple[frozenset[Hashable], int]]
        self._past = collections.deque(maxlen=_BROADCASTS_REMEMBERED)

    def add(self, digests: frozenset[Hashable]) -> None:
        if self._past and self._past[0][0] == digests:
            return
        unseen, reach = digests, 1
        for age, (earlier, _) in enumerate(self._past, 1):
            if not unseen.isdisjoint(earlier):
                unseen, reach = unseen - earlier, age
        self._past.appendleft((digests, reach))
        broadcasts, reaches = zip(*self._past, strict=True)
        self.held = frozenset().union(*broadcasts[: max(reaches)])


class Broadcasts:
    """Any thread may use it. The cache's budget still applies to what it leaves."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._series: dict[Hashable, _Series] = {}  # The least recently used first.
        self._lock = threading.Lock()

    def note(self, name: Hashable, digests: Iterable[Hashable]) -> None:
        """Takes these tensors as the latest broadcast of the series `name`."""
        with self._lock:
            series = self._series[name] = self._series.pop(name, _Series())
            stale = series.held
            series.add(frozenset(digests))
            if len(self._series) > _SERIES_KEPT:
                stale |= self._series.pop(next(iter(self._series))).held
            for each in reversed(self._series.values()):
                if not (stale := stale - each.held):
                    return
            for digest in stale:
                self._cache.discard(digest)
