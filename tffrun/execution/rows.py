"""Reads a row pipeline, as `graphs/rows` describes it, with no `tf.data` iterator."""

import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tffrun.execution import datasets, eager
from tffrun.execution.cache import Cache
from tffrun.execution.cancellation import Cancellation
from tffrun.execution.executable import Executables
from tffrun.graphs.ir import nodes
from tffrun.graphs.pipeline import Form, Target
from tffrun.graphs.rows.maps import Maps
from tffrun.graphs.rows.recognition import RowPipeline
from tffrun.plan import orders
from tffrun.plan.blob import Blob

_MOST_ROWS = 2**20  # Python puts them in order, and cannot be cancelled meanwhile.
_TARGET = Target(rewrites=True)

_Operand: TypeAlias = np.ndarray | tf.Tensor  # A table is no array.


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

    def as_list(self, position: int) -> tf.Tensor:
        """Returns a tensor list of one component."""
        column = eager.to_tensor(self.columns[position])
        with tf.device(nodes.HOST):
            if self.lengths is None:
                return tf.raw_ops.TensorListFromTensor(tensor=column, element_shape=-1)
            lengths = np.array(self.lengths[position], np.int64)
            return tf.raw_ops.TensorListSplit(
                tensor=column, element_shape=-1, lengths=lengths
            )


@dataclasses.dataclass(frozen=True)
class RowReader:
    """Any thread may use it. `cache` keeps mapped rows that will be shuffled again."""

    executables: Executables
    cache: Cache
    cancel: Cancellation

    def read(
        self,
        pipeline: RowPipeline,
        inputs: Sequence[np.ndarray],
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
        except (tf.errors.OpError, ValueError, FloatingPointError):
            return None  # Perhaps for a row that `tf.data` would never have reached.

    def _read(
        self,
        pipeline: RowPipeline,
        inputs: Sequence[np.ndarray],
        name: Hashable,
        limit: int,
    ) -> Elements | None:
        head = pipeline.quick_head
        given = head(inputs) if head else self._call(pipeline.head, inputs)
        cut = len(given) - sum(orders.ARITY[kind] for kind in pipeline.moves)
        numbers = map(int, given[cut:])
        moves = [
            (k, [*itertools.islice(numbers, orders.ARITY[k])]) for k in pipeline.moves
        ]
        columns, captured = given[: pipeline.columns], given[pipeline.columns : cut]
        heights = {column.shape[:1] for column in columns}
        if len(heights) > 1 or () in heights:
            return None

        rows, early, late = len(columns[0]), pipeline.on_rows, pipeline.on_batches
        widths = [each.bytes_a_row for each in (early, late) if each]
        widest = max([1, datasets.nbytes(columns) // (rows or 1), *widths])
        order = orders.follow(rows, moves, most := min(_MOST_ROWS, limit // widest))
        if order is None or order.reached > most:
            return None
        own = captured[: early.captured if early else 0]
        columns = [column[: order.reached] for column in columns]
        if not early:
            columns = _pick(columns, order.rows)
        elif not early.on_columns:
            entry = None
            if name and not orders.SHUFFLES.isdisjoint(pipeline.moves):
                entry = RowReader, name, order.reached
            columns = _pick(self._kept_rows(early, columns, own, entry), order.rows)
        # NumPy maps rows about as fast as it could fetch them from a cache.
        elif len(order.rows) > order.reached:
            columns = _pick(early.on_columns([*columns, *own]), order.rows)
        else:
            columns = early.on_columns([*_pick(columns, order.rows), *own])
        if order.lengths is None:
            return Elements(len(order.rows), columns, None)
        if late:
            return self._looped(late, columns, order.lengths, captured[len(own) :])
        return Elements(len(order.lengths), columns, [order.lengths] * len(columns))

    def _kept_rows(
        self,
        function: Maps,
        columns: Sequence[np.ndarray],
        captured: Sequence[_Operand],
        entry: Hashable,
    ) -> list[np.ndarray]:
        if entry and (kept := self.cache.get(entry)) is not None:
            return kept
        found = list(
            self._looped(function, columns, [1] * len(columns[0]), captured).columns
        )
        if entry:
            self.cache.put(entry, found, datasets.nbytes(found))
        return found

    def _looped(
        self,
        function: Maps,
        columns: Sequence[np.ndarray],
        lengths: Sequence[int],
        captured: Sequence[_Operand],
    ) -> Elements:
        ends = np.cumsum(lengths, dtype=np.int64)
        bounds = np.stack([ends - np.array(lengths, np.int64), ends], 1)[..., None]
        found = self._call(function.looped, [bounds, *columns, *captured])
        return Elements(len(lengths), found[::2], [x.tolist() for x in found[1::2]])

    def _call(self, graph: Blob, operands: Sequence[_Operand]) -> list[Any]:
        function = self.executables.get(graph, _TARGET).load(Form.DATASETS)
        inputs = [
            eager.to_tensor(x) if isinstance(x, np.ndarray) else x for x in operands
        ]
        outputs = eager.keep_alive(function, function(inputs, self.cancel))
        opaque = tf.variant, tf.resource
        return [x if x.dtype in opaque else eager.to_array(x) for x in outputs]


def _pick(columns: Sequence[np.ndarray], order: list[int]) -> list[np.ndarray]:
    if order == list(range(len(columns[0]))):
        return list(columns)
    indices = np.array(order, np.intp)
    return [column.take(indices, 0) for column in columns]
