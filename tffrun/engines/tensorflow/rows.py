"""Reads a row pipeline, as `graphs/rows` describes it, with no `tf.data` iterator."""

import dataclasses
import itertools
from collections.abc import Hashable, Sequence

import numpy as np
import tensorflow as tf

from tffrun.engines.cache import Cache
from tffrun.engines.cancellation import Cancellation
from tffrun.engines.tensorflow import datasets, eager
from tffrun.engines.tensorflow.executable import Executables
from tffrun.graphs.pipeline import Form, Target
from tffrun.graphs.rows import maps
from tffrun.graphs.rows.maps import Maps
from tffrun.graphs.rows.recognition import RowPipeline
from tffrun.plan import orders
from tffrun.plan.blob import Blob

_MOST_ROWS = 2**20  # Python puts them in order, and cannot be cancelled meanwhile.
_TARGET = Target(rewrites=True)


@dataclasses.dataclass(frozen=True)
class Elements:
    """All that a dataset gives.

    Attributes:
        columns: For each component, the rows of all the elements.
        lengths: For each component, how many rows each element has. It is None if each
            element is one row, without that axis.
    """

    count: int
    columns: Sequence[np.ndarray]
    lengths: Sequence[Sequence[int]] | None

    @property
    def nbytes(self) -> int:
        return datasets.nbytes(self.columns)

    def shapes(self, position: int) -> list[tuple[int, ...]]:
        row = self.columns[position].shape[1:]
        if self.lengths is None:
            return [row] * self.count
        return [(rows, *row) for rows in self.lengths[position]]


@dataclasses.dataclass(frozen=True)
class RowReader:
    """Any thread may use it. `cache` keeps mapped rows that will be shuffled again."""

    executables: Executables
    cache: Cache
    cancel: Cancellation

    def read(
        self,
        pipeline: RowPipeline,
        inputs: Sequence[tf.Tensor],
        name: Hashable,
        limit: int,
    ) -> Elements | None:
        """Returns None if that is for `tf.data` to do, or to say what is wrong.

        Args:
            inputs: The arguments of the dataset's graph.
            name: Stands for those that the rows depend on, or is None to keep nothing.
            limit: The most bytes to make.
        """
        try:
            return self._read(pipeline, inputs, name, limit)
        except tf.errors.OpError:
            return None  # Perhaps for a row that `tf.data` would never have reached.

    def lists(self, elements: Elements) -> list[tf.Tensor]:
        """Returns a tensor list for each component."""
        columns = inputs = list(map(eager.to_tensor, elements.columns))
        if is_batched := elements.lengths is not None:
            lengths = (_tensor(each) for each in elements.lengths or ())
            inputs = list(itertools.chain(*zip(columns, lengths, strict=True)))
        dtypes = tuple(column.dtype.as_datatype_enum for column in columns)
        return self._call(maps.splitter(dtypes, is_batched=is_batched), inputs)

    def _read(
        self,
        pipeline: RowPipeline,
        inputs: Sequence[tf.Tensor],
        name: Hashable,
        limit: int,
    ) -> Elements | None:
        vector, *given = self._call(pipeline.head, inputs)
        numbers = iter(eager.to_array(vector).tolist())
        moves = [
            (k, [*itertools.islice(numbers, orders.ARITY[k])]) for k in pipeline.moves
        ]
        columns = list(map(eager.to_array, given[: pipeline.columns]))
        captured = given[pipeline.columns :]
        heights = {column.shape[:1] for column in columns}
        if len(heights) > 1 or () in heights:
            return None

        rows, early, late = len(columns[0]), pipeline.on_rows, pipeline.on_batches
        widths = [each.bytes_a_row for each in (early, late) if each]
        widest = max([1, datasets.nbytes(columns) // (rows or 1), *widths])
        order = orders.follow(rows, moves, most := min(_MOST_ROWS, limit // widest))
        if order is None or order.reached > most:
            return None
        if early:
            own, captured = captured[: early.captured], captured[early.captured :]
            columns = [column[: order.reached] for column in columns]
            is_shuffled = not orders.SHUFFLES.isdisjoint(pipeline.moves)
            entry = (RowReader, name, order.reached) if name and is_shuffled else None
            columns = self._rows(early, columns, own, entry)
        columns = _pick(columns, order.rows)
        if order.lengths is None:
            return Elements(len(order.rows), columns, None)
        if late:
            return self._looped(late, columns, order.lengths, captured)
        return Elements(len(order.lengths), columns, [order.lengths] * len(columns))

    def _rows(
        self,
        function: Maps,
        columns: Sequence[np.ndarray],
        captured: Sequence[tf.Tensor],
        entry: Hashable,
    ) -> list[np.ndarray]:
        if entry and (kept := self.cache.get(entry)) is not None:
            return kept
        shapes = [c.shape[1:] for c in columns] + [tuple(c.shape) for c in captured]
        if graph := function.vectorised(tuple(shapes)):
            inputs = [*map(eager.to_tensor, columns), *captured]
            found = list(map(eager.to_array, self._call(graph, inputs)))
        else:
            ones = [1] * len(columns[0])
            found = list(self._looped(function, columns, ones, captured).columns)
        if entry:
            self.cache.put(entry, found, datasets.nbytes(found))
        return found

    def _looped(
        self,
        function: Maps,
        columns: Sequence[np.ndarray],
        lengths: Sequence[int],
        captured: Sequence[tf.Tensor],
    ) -> Elements:
        ends = np.cumsum(lengths, dtype=np.int64)
        bounds = np.stack([ends - np.array(lengths, np.int64), ends], 1)[..., None]
        inputs = [*map(eager.to_tensor, [bounds, *columns]), *captured]
        found = list(map(eager.to_array, self._call(function.looped, inputs)))
        return Elements(len(lengths), found[::2], [x.tolist() for x in found[1::2]])

    def _call(self, graph: Blob, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        executable = self.executables.get(graph, _TARGET)
        return executable.load(Form.DATASETS)(inputs, self.cancel)


def _pick(columns: Sequence[np.ndarray], order: list[int]) -> list[np.ndarray]:
    if order == list(range(len(columns[0]))):
        return list(columns)
    indices = np.array(order, np.intp)
    return [column.take(indices, 0) for column in columns]


def _tensor(numbers: Sequence[int]) -> tf.Tensor:
    return eager.to_tensor(np.array(numbers, np.int64))
