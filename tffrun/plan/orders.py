"""Works out which rows a pipeline gives, in just the order that `tf.data` would.

A *move* is a stage that only picks and arranges elements. It has a kind, and the
numbers that the dataset's op takes.
"""

import enum
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tffrun.plan import philox


class Kind(enum.Enum):
    SHUFFLE = enum.auto()  # The buffer's size and two seeds. Each epoch is the same.
    RESHUFFLE = enum.auto()  # Likewise, but each epoch differs.
    REPEAT = enum.auto()  # The count, which is negative for ever.
    TAKE = enum.auto()  # The count, which is negative for all.
    BATCH = enum.auto()  # The size, and whether to drop a short batch.


SHUFFLES = frozenset({Kind.SHUFFLE, Kind.RESHUFFLE})
ARITY = {Kind.REPEAT: 1, Kind.TAKE: 1, Kind.BATCH: 2} | dict.fromkeys(SHUFFLES, 3)

Move = tuple[Kind, Sequence[int]]
_Epochs = Callable[[], Iterator[Any]]  # Each call starts one.


class Order(NamedTuple):
    """What a pipeline gives.

    Attributes:
        rows: The numbers of those in its elements.
        lengths: How many are in each batch, or None if it has no `batch`.
        reached: How many of the first rows it read, even if only into a buffer.
    """

    rows: list[int]
    lengths: list[int] | None
    reached: int


def can_follow(kinds: Sequence[Kind]) -> bool:
    """Whether the order is one that this module knows.

    A `repeat` opens its input once more than it reads it. So under a second one, which
    seeds a shuffle skips depends on how TensorFlow optimises the pipeline.
    """
    shuffled = list(itertools.dropwhile(lambda kind: kind not in SHUFFLES, kinds))
    return kinds.count(Kind.BATCH) <= 1 and shuffled.count(Kind.REPEAT) <= 1


def _is_settled(moves: Sequence[Move]) -> bool:
    """Whether the sizes are positive, and each shuffle has a seed."""
    return all(
        numbers[0] > 0 and (kind is Kind.BATCH or any(numbers[1:]))
        for kind, numbers in moves
        if kind is Kind.BATCH or kind in SHUFFLES
    )


def length(rows: int, moves: Sequence[Move]) -> int | None:
    """Returns the number of elements, or None if there is no end."""
    found: float = rows
    for kind, (count, *more) in moves:
        if kind is Kind.REPEAT:
            found = found and count and found * (count if count > 0 else math.inf)
        elif kind is Kind.TAKE and count >= 0:
            found = min(found, count)
        elif kind is Kind.BATCH and found < math.inf:
            found = (found + (0 if more[0] else count - 1)) // max(1, count)
    return None if found == math.inf else int(found)


def follow(rows: int, moves: Sequence[Move], most: int) -> Order | None:
    """Returns None if that would be more than `most` rows, or is not settled."""
    if not _is_settled(moves) or (count := length(rows, moves)) is None or count > most:
        return None
    epochs: list[Iterator[int]] = []

    def begin() -> Iterator[int]:
        epochs.append(iter(range(rows)))
        return epochs[-1]

    found, lengths = _elements(begin, moves), None
    if any(kind is Kind.BATCH for kind, _ in moves):
        order, lengths = [], []
        for batch in found:
            order += batch
            lengths.append(len(batch))
            if len(order) > most:
                return None
    else:
        order = list(found)
    unread = min(map(operator.length_hint, epochs), default=rows)
    return Order(order, lengths, rows - unread)


def _elements(epochs: _Epochs, moves: Sequence[Move]) -> Iterator[Any]:
    """Yields the number of each element's row, or after a batch, a list of them."""
    for kind, numbers in moves:
        if kind in SHUFFLES:
            size, seed, other = numbers
            seeds: Iterator[tuple[int, int]] = itertools.repeat((seed, other))
            if kind is Kind.RESHUFFLE:
                words = philox.words(seed, other, 2)
                seeds = zip(words, words, strict=False)
            epochs = functools.partial(_shuffle, epochs, size, seeds)
        else:
            epochs = functools.partial(_PLAIN_MOVES[kind], epochs, *numbers)
    return epochs()


def _shuffle(
    epochs: _Epochs, size: int, seeds: Iterator[tuple[int, int]]
) -> Iterator[Any]:
    source = epochs()
    buffer, first = list(itertools.islice(source, size)), 0
    for word in philox.words(*next(seeds), len(buffer)):
        if first == len(buffer):
            return
        at = first + word % (len(buffer) - first)
        yield buffer[at]
        buffer[at], first = buffer[first], first + 1
        if (following := next(source, None)) is not None:
            buffer.append(following)


def _repeat(epochs: _Epochs, count: int) -> Iterator[Any]:
    for _ in itertools.count() if count < 0 else range(count):
        epoch = epochs()
        if (first := next(epoch, None)) is None:
            return
        yield first
        yield from epoch


def _take(epochs: _Epochs, count: int) -> Iterator[Any]:
    return itertools.islice(epochs(), count if count >= 0 else None)


def _batch(epochs: _Epochs, size: int, drops_short: int) -> Iterator[Any]:
    source, least = epochs(), size if drops_short else 1
    while len(batch := list(itertools.islice(source, size))) >= least:
        yield batch


_PLAIN_MOVES: dict[Kind, Callable[..., Iterator[Any]]] = {
    Kind.REPEAT: _repeat,
    Kind.TAKE: _take,
    Kind.BATCH: _batch,
}
