"""A client's batches as arrays, and how a group's are packed into calls."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from tffrun.engines.compiled.hlo import Array

_SMALLEST_BUCKET = 16
_ALWAYS_WORTH_PADDING = 64  # Rows.
_ALIGNMENT = 64  # Bytes, at which XLA reads the host's memory with no copy.
# The most in a chunk, for each lane. What is enqueued cannot be cancelled.
_STEPS_AT_ONCE, _STEPS_IN_TURN = 16, 64
_LANE_BYTES_AT_ONCE = 2**18
_BYTES_IN_TURN = 2**22  # For all lanes.


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """Batches in a row that one compiled step can take.

    Attributes:
        types: Of a batch's components, once it is padded.
        size: The rows of the client's full batches, or 0 if none can be padded.
        is_padded: If not, each batch has just these types, and counts as one row.
        data: For each component, the rows of all the batches.
        rows: How many each batch has.
    """

    types: tuple[Array, ...]
    size: int
    is_padded: bool
    data: Sequence[np.ndarray]
    rows: np.ndarray

    @property
    def kind(self) -> tuple[tuple[Array, ...], bool]:
        return self.types, self.is_padded

    @property
    def stride(self) -> int:
        """How many rows of `data` a step takes."""
        return self.size if self.is_padded else 1

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        return np.cumsum([0, *self.rows.tolist()])

    @functools.cached_property
    def distinct_rows(self) -> frozenset[int]:
        return frozenset(self.rows.tolist())

    def between(self, first: int, last: int) -> Sequence[np.ndarray]:
        """Returns the `data` of the batches from `first` to before `last`."""
        if last - first == len(self.rows):
            return self.data
        return [x[self.offsets[first] : self.offsets[last]] for x in self.data]

    def with_rows(self, rows: int) -> list[Array]:
        return [Array(kind.dtype, (rows, *kind.dims[1:])) for kind in self.types]

    def exactly(self) -> list["Run"]:
        """Returns the same batches as runs that need no padding."""
        shapes = [[kind.dims for kind in self.with_rows(n)] for n in self.rows.tolist()]
        return runs_of([x.reshape(-1) for x in self.data], shapes, None)


def runs_of(
    flat: Sequence[np.ndarray],
    shapes: Sequence[Sequence[tuple[int, ...]]],
    declared: Collection[int] | None,
) -> list[Run]:
    """Sorts a client's batches into runs.

    Args:
        flat: For each component, the numbers of all the batches.
        shapes: For each batch, those of its components.
        declared: The batch sizes that the cohort's pipelines name, or None if batches
            are not to be padded. A client's own batches could all be short.
    """
    rows = [_rows(each) if declared is not None else 0 for each in shapes]
    size = _full_size(max(rows, default=0), declared or ())

    def kind(number: int) -> tuple[int, bool, tuple[tuple[int, ...], ...]]:
        full = size if rows[number] and size > 2 else 0
        # TensorFlow lowers a batch of one to other ops, since such an axis broadcasts.
        if not full or rows[number] == 1:
            return full, False, tuple(shapes[number])
        return full, True, tuple((size, *dims[1:]) for dims in shapes[number])

    runs, starts = [], [0] * len(flat)
    for (full, is_padded, dims), numbers in itertools.groupby(range(len(shapes)), kind):
        counts = [rows[number] if is_padded else 1 for number in numbers]
        data = []
        for at, each in enumerate(dims):
            shape = (sum(counts), *(each[1:] if is_padded else each))
            data.append(flat[at][starts[at] :][: math.prod(shape)].reshape(shape))
            starts[at] += data[-1].size
        types = tuple(Array(x.dtype.name, d) for x, d in zip(flat, dims, strict=True))
        runs.append(Run(types, full, is_padded, data, np.array(counts, np.uint32)))
    return runs


def _rows(shapes: Sequence[tuple[int, ...]]) -> int:
    """Returns the length of the first axis, if the components agree on one."""
    lengths = {dims[0] if dims else 0 for dims in shapes}
    return lengths.pop() if len(lengths) == 1 else 0


def _full_size(most: int, declared: Collection[int]) -> int:
    fitting = [n for n in declared if most <= n <= max(_ALWAYS_WORTH_PADDING, 4 * most)]
    return min(fitting, default=max(_SMALLEST_BUCKET, 1 << (most - 1).bit_length()))


def chunks_at_once(
    runs: Sequence[Run | None], width: int
) -> Iterator[list[tuple[list[np.ndarray], np.ndarray]]]:
    """Packs a run of each lane into the batches and rows of `mapping.step_at_once`.

    A chunk has several steps. How many does not depend on the width, so a wide group
    waits for its device no more often than a narrow one.
    """
    some = next(filter(None, runs))
    size, longest = some.stride, max(len(run.rows) for run in runs if run)
    most = steps_in_a_chunk(sum(kind.nbytes for kind in some.types))
    for first in range(0, longest, most):
        count = min(most, longest - first)
        rows, parts = np.zeros((width, count), np.uint32), []
        for lane, run in enumerate(runs):
            if run and first < len(run.rows):
                last = min(first + count, len(run.rows))
                rows[lane, : last - first] = run.rows[first:last]
                parts.append(run.between(first, last))
        is_real = np.arange(size) < rows[..., None]
        data = [
            _aligned((count, width, size, *x.shape[1:]), x.dtype) for x in some.data
        ]
        for whole, pieces in zip(data, zip(*parts, strict=True), strict=True):
            whole.swapaxes(0, 1)[is_real] = np.concatenate(pieces)
        yield [([x[n] for x in data], rows[:, n].copy()) for n in range(count)]


def steps_in_a_chunk(batch_bytes: int) -> int:
    """Returns the most that `chunks_at_once` packs together."""
    return max(1, min(_STEPS_AT_ONCE, _LANE_BYTES_AT_ONCE // (batch_bytes + 1)))


def chunks_in_turn(
    runs: Sequence[Run | None], width: int
) -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
    """Packs a run of each lane into the data and schedules of `mapping.steps_in_turn`.

    Each has the same shapes, with room for a number of steps that the lanes share.
    """
    some = next(filter(None, runs))
    nbytes = width * (1 + sum(kind.nbytes for kind in some.types))
    capacity = width * max(1, min(_STEPS_IN_TURN, _BYTES_IN_TURN // nbytes))
    pieces: list[tuple[int, Run, int, int]] = []
    room = capacity
    for lane, run in enumerate(runs):
        first = 0
        while run and first < len(run.rows):
            last = min(len(run.rows), first + room)
            pieces.append((lane, run, first, last))
            first, room = last, room - (last - first)
            if not room:
                yield _chunk(pieces, width, capacity)
                pieces, room = [], capacity
    if pieces:
        yield _chunk(pieces, width, capacity)


def _chunk(
    pieces: Sequence[tuple[int, Run, int, int]], width: int, capacity: int
) -> tuple[list[np.ndarray], np.ndarray]:
    """A piece is a lane, its run, its first batch, and the batch after its last."""
    rows = np.concatenate([run.rows[first:last] for _, run, first, last in pieces])
    ends = rows.cumsum()
    schedule = np.zeros((4, max(capacity, width + 2)), np.uint32)
    schedule[0, : len(pieces)], schedule[0, -1] = [p[0] for p in pieces], len(pieces)
    counts = (last - first for _, _, first, last in pieces)
    schedule[1, 1 : len(pieces) + 1] = list(itertools.accumulate(counts))
    schedule[2:, : len(rows)] = ends - rows, rows

    some = pieces[0][1]
    data = [
        _aligned((capacity * some.stride, *x.shape[1:]), x.dtype) for x in some.data
    ]
    parts = (run.between(first, last) for _, run, first, last in pieces)
    for whole, each in zip(data, zip(*parts, strict=True), strict=True):
        np.concatenate(each, out=whole[: ends[-1]])
    return data, schedule


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    nbytes = math.prod(shape) * dtype.itemsize
    raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + nbytes].view(dtype).reshape(shape)
