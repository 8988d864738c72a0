"""What a worker keeps between rounds, under one budget."""

import copy
import threading
from collections.abc import Hashable
from typing import Any

import cachetools

_BYTES_TO_HOLD_AN_ENTRY = 1024


class Cache:
    """Drops what was used least recently. Any thread may use it."""

    def __init__(self, budget: int) -> None:
        self.budget, self.scope = budget, b""
        self._entries: cachetools.LRUCache[Hashable, tuple[Any, int]]
        self._entries = cachetools.LRUCache(budget, getsizeof=lambda entry: entry[1])
        self._lock = threading.RLock()

    @property
    def nbytes(self) -> int:
        return int(self._entries.currsize)

    def part(self, scope: bytes) -> "Cache":
        """Returns a cache under the same budget, with keys of its own."""
        part = copy.copy(self)
        part.scope = scope
        return part

    def key(self, key: Hashable) -> Hashable:
        """Returns what the whole cache calls a key of this part."""
        return (Cache, self.scope, key) if self.scope else key

    def get(self, key: Hashable) -> Any:
        """Returns what is kept under `key`, or None."""
        with self._lock:
            return self._entries.get(self.key(key), (None,))[0]

    def put(self, key: Hashable, value: Any, nbytes: int) -> None:
        """Keeps `value`, unless it alone is over the budget."""
        nbytes += _BYTES_TO_HOLD_AN_ENTRY
        if nbytes <= self.budget:
            with self._lock:
                self._entries[self.key(key)] = value, nbytes

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self._entries.pop(self.key(key), None)

    def setdefault(self, key: Hashable, value: Any, nbytes: int) -> Any:
        """Like `put`, but returns what is kept already, or else `value`."""
        with self._lock:
            if (kept := self.get(key)) is not None:
                return kept
            self.put(key, value, nbytes)
            return value
