"""Turns datasets into what a graph takes: a live dataset, or its ready batches."""

import dataclasses
import functools
from collections.abc import Hashable

import numpy as np
import tensorflow as tf

from tffrun.execution import datasets, eager, recipes, stopwatch
from tffrun.execution.cache import Cache
from tffrun.execution.cancellation import Cancellation
from tffrun.execution.executable import Executable, Executables
from tffrun.execution.recipes import Unpacked
from tffrun.execution.residents import Residents
from tffrun.execution.rows import Elements, RowReader
from tffrun.graphs import effects
from tffrun.graphs.effects import Effect
from tffrun.graphs.pipeline import Form, Keying, Target
from tffrun.graphs.rewrites import control_flow
from tffrun.graphs.rewrites.batch_reader import BYTES_TO_HOLD_A_TENSOR, batch_reader
from tffrun.plan import keys
from tffrun.plan.values import Dataset, ResidentDataset

MAX_BATCH_BYTES = 256 * 2**20  # A larger dataset is read as the client goes.

_NOT_READY = "to be read as the client goes"


@dataclasses.dataclass(frozen=True)
class Batches:
    count: tf.Tensor
    lists: list[tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Use:
    """One use of a dataset by a graph.

    Attributes:
        position: Of the graph's argument.
        key: That of the graph's call, or None to leave unseeded draws alone.
        is_returned: Whether the dataset becomes part of a result.
    """

    position: int = 0
    key: bytes | None = None
    is_returned: bool = False


@dataclasses.dataclass(frozen=True)
class Feeder:
    """Any thread may use it. `cache` keeps the batches that are the same each time."""

    executables: Executables
    cache: Cache
    residents: Residents
    rewrites: bool

    @stopwatch.DATA
    def dataset(
        self, value: Dataset | ResidentDataset, use: Use, cancel: Cancellation
    ) -> tuple[tf.Tensor, Effect]:
        """Returns a fresh dataset, and the effects of making and reading it."""
        executable, arrays = self._maker(recipes.unpack(self._own(value, cancel)), use)
        inputs = list(map(eager.to_tensor, arrays))
        outputs = executable.load(Form.DATASETS)(inputs, cancel)
        return eager.keep_alive((inputs, executable), outputs)[
            0
        ], executable.draft.effects.all

    @stopwatch.DATA
    def elements(
        self,
        value: Dataset | ResidentDataset,
        use: Use,
        cancel: Cancellation,
        limit: int,
    ) -> tuple[Elements, Effect] | None:
        """Reads a row pipeline of up to `limit` bytes. Returns None for all else."""
        if not self.rewrites or use.key is None:
            return None
        recipe = recipes.unpack(self._own(value, cancel))
        executable, inputs = self._maker(recipe, use)
        if (pipeline := executable.row_pipeline) is None:
            return None
        name = recipe.name(pipeline.rows_depend_on)
        reader = RowReader(self.executables, self.cache, cancel)
        elements = reader.read(pipeline, inputs, name, limit)
        return (elements, executable.draft.effects.all) if elements else None

    @stopwatch.DATA
    def batches(
        self,
        value: Dataset | ResidentDataset,
        dtypes: tuple[int, ...],
        use: Use,
        cancel: Cancellation,
        reader_effects: Effect,
    ) -> Batches | None:
        """Returns the elements, unless they are too many or must not be read early."""
        entry = identity(value), dtypes
        if kept := self.cache.get(entry):
            return None if kept is _NOT_READY else kept
        limit = min(MAX_BATCH_BYTES, self.cache.budget // 8)
        if read := self.elements(value, use, cancel, limit):
            elements, found = read
            count = eager.to_tensor(np.array(elements.count, np.int32))
            lists = list(map(elements.as_list, range(len(dtypes))))
            nbytes = (
                elements.nbytes + elements.count * len(lists) * BYTES_TO_HOLD_A_TENSOR
            )
        else:
            variant, found = self.dataset(value, use, cancel)
            # Its files may be read twice or early, unless its reader could change them.
            harmless = Effect.NONE if reader_effects & effects.OUTSIDE else Effect.FILES
            if found & effects.OUTSIDE & ~harmless:
                return None
            inputs = [variant, eager.to_tensor(np.array(limit, np.int64))]
            size, count, *lists = _reader(dtypes)(inputs, cancel)
            nbytes = int(size)
        if nbytes >= limit:
            self.cache.put(entry, _NOT_READY, 0)
            return None
        batches = Batches(count, lists)
        if not found & effects.VARYING:
            self.cache.put(entry, batches, nbytes)
        return batches

    def _own(self, value: Dataset | ResidentDataset, cancel: Cancellation) -> Dataset:
        if isinstance(value, Dataset):
            return value
        if not value.name:
            return self._from_records(value)

        def make(key: bytes) -> Dataset:
            once = Use(key=key, is_returned=True)
            variant, _ = self.dataset(self._from_records(value), once, cancel)
            return datasets.capture(variant)[0]

        return self.residents.named(value, make)

    def _from_records(self, resident: ResidentDataset) -> Dataset:
        entry = ResidentDataset, resident.client_id, resident.selection
        if (dataset := self.cache.get(entry)) is None:
            columns = tf.nest.flatten(
                self.residents.records(resident.client_id, resident.selection)
            )
            dataset = recipes.of_columns(columns)  # In the order of their names.
            copied = [
                column
                for column in columns
                if column.dtype.hasobject or resident.selection
            ]
            self.cache.put(
                entry, dataset, len(dataset.recipe) + datasets.nbytes(copied)
            )
        for graph in resident.transforms:
            dataset = recipes.made_by(graph, [dataset])
        return dataset

    def _maker(self, recipe: Unpacked, use: Use) -> tuple[Executable, list[np.ndarray]]:
        """Returns the graph that makes a dataset, and its arguments."""
        keying = Keying.OWN if use.is_returned else Keying.ALL
        target = Target(
            rewrites=self.rewrites,
            keying=Keying.NONE if use.key is None else keying,
            blanks=recipe.blanks,
        )
        executable = self.executables.get(recipe.graph, target)
        if Effect.SEEDED in executable.draft.effects.when_read:
            # Two datasets in one pipeline would otherwise share their generators.
            executable = self.executables.get(recipe.graph, target, 1 + use.position)
        inputs = list(recipe.constants)
        if executable.draft.takes_key and use.key is not None:
            inputs.append(np.frombuffer(keys.derive(use.key, use.position), "<i8"))
        return executable, inputs


def to_key(key: bytes) -> tf.Tensor:
    return eager.to_tensor(np.frombuffer(key, "<i8"))


def identity(dataset: Dataset | ResidentDataset) -> Hashable:
    """Returns what two datasets with the same elements share, unless they vary."""
    if isinstance(dataset, Dataset):
        return dataset.recipe.digest
    transforms = (graph.digest for graph in dataset.transforms)
    return dataset.client_id, dataset.selection, dataset.name, *transforms


@functools.lru_cache(64)
@stopwatch.COMPILING
def _reader(dtypes: tuple[int, ...]) -> eager.Function:
    graph = control_flow.functional(batch_reader(dtypes))
    return eager.Function(graph, in_one_thread=True)
