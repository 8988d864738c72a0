"""Joins the shards' accumulators as they arrive, in a tree that ignores timing."""

from collections.abc import Callable
from typing import Generic, TypeVar

_T = TypeVar("_T")


class MergeTree(Generic[_T]):
    """Joins shards 0 and 1, then 2 and 3, then those two pairs, and so on.

    So a late shard holds up only the merges above it. One thread uses it.

    Attributes:
        root: All the shards joined, once they have all been added.
    """

    def __init__(self, merge: Callable[[_T, _T], _T]) -> None:
        self.root: _T | None = None
        self._merge = merge
        self._waiting: dict[tuple[int, int], _T] = {}  # By level and position in it.

    def add(self, position: int, count: int, totals: _T) -> None:
        """Takes the shard at `position` of `count`."""
        level = 0
        while count > 1:
            if (sibling := position ^ 1) < count:
                if (level, sibling) not in self._waiting:
                    self._waiting[level, position] = totals
                    return
                if sibling < position:
                    totals = self._merge(self._waiting.pop((level, sibling)), totals)
                else:
                    totals = self._merge(totals, self._waiting.pop((level, sibling)))
            level, position, count = level + 1, position // 2, (count + 1) // 2
        self.root = totals
