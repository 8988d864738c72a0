"""Joins the shards' accumulators as they arrive, in a tree that ignores timing."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun.graphs import sums
from tffrun.plan.passes import Routine

_DTYPES = (np.float32, np.float64, np.int32, np.int64)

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


def add_up(merge: Routine, at_hand: Sequence[Any]) -> list[np.ndarray] | None:
    """Returns what `merge` gives if it only adds pairs, which NumPy does sooner."""
    if (positions := _addends(merge)) is None:
        return None
    pairs = [(at_hand[left], at_hand[right]) for left, right in positions]
    for a, b in pairs:
        if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
            return None
        if a.shape != b.shape or a.dtype != b.dtype or a.dtype not in _DTYPES:
            return None
    with np.errstate(all="ignore"):
        return [np.asarray(np.add(a, b)) for a, b in pairs]


@functools.lru_cache(64)
def _addends(merge: Routine) -> list[tuple[int, int]] | None:
    pairs = sums.addends(GraphDef.FromString(bytes(merge.graph.data)))
    return pairs and [(merge.inputs[a], merge.inputs[b]) for a, b in pairs]
