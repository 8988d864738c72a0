"""Turns datasets into what a graph takes: a live dataset, or its ready batches."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence

import numpy as np
import tensorflow as tf

from tffrun.engines import stopwatch
from tffrun.engines.cache import Cache
from tffrun.engines.cancellation import Cancellation
from tffrun.engines.residents import Residents
from tffrun.engines.tensorflow import datasets, eager
from tffrun.engines.tensorflow.executable import Executables
from tffrun.graphs import effects
from tffrun.graphs.effects import Effect
from tffrun.graphs.ir import nodes
from tffrun.graphs.pipeline import Form, Keying, Target
from tffrun.graphs.rewrites import control_flow
from tffrun.graphs.rewrites.batch_reader import batch_reader
from tffrun.plan import keys
from tffrun.plan.blob import Blob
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
        if isinstance(value, Dataset):
            graph, constants = datasets.unpack(value)
            inputs = list(map(eager.to_tensor, constants))
            return self._make(graph, inputs, use, cancel, datasets.blanks(constants))
        if not value.name:
            return self._from_records(value, use, cancel)

        def make(key: bytes) -> Dataset:
            once = Use(key=key, is_returned=True)
            return datasets.capture(self._from_records(value, once, cancel)[0])[0]

        return self.dataset(self.residents.named(value, make), use, cancel)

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
        variant, found = self.dataset(value, use, cancel)
        # Its files may be read twice, or early, unless its reader could change them.
        harmless = Effect.NONE if reader_effects & effects.OUTSIDE else Effect.FILES
        if found & effects.OUTSIDE & ~harmless:
            return None

        limit = min(MAX_BATCH_BYTES, self.cache.budget // 8)
        inputs = [variant, eager.to_tensor(np.array(limit, np.int64))]
        size, count, *lists = _reader(dtypes)(inputs, cancel)
        if (nbytes := int(size)) >= limit:
            self.cache.put(entry, _NOT_READY, 0)
            return None
        batches = Batches(count, lists)
        if not found & effects.VARYING:
            self.cache.put(entry, batches, nbytes)
        return batches

    def _from_records(
        self, resident: ResidentDataset, use: Use, cancel: Cancellation
    ) -> tuple[tf.Tensor, Effect]:
        columns = tf.nest.flatten(
            self.residents.records(resident.client_id)
        )  # By name.
        with tf.device(nodes.HOST):
            variant = tf.raw_ops.TensorSliceDataset(
                components=[eager.to_tensor(column) for column in columns],
                output_shapes=[column.shape[1:] for column in columns],
            )
        all_found = Effect.NONE
        for number, graph in enumerate(resident.transforms):
            variant, found = self._make(graph, [variant], use, cancel, (), number)
            all_found |= found
        return variant, all_found

    def _make(
        self,
        graph: Blob,
        inputs: Sequence[tf.Tensor],
        use: Use,
        cancel: Cancellation,
        blanks: tuple[int, ...],
        number: int = 0,
    ) -> tuple[tf.Tensor, Effect]:
        keying = Keying.OWN if use.is_returned else Keying.ALL
        target = Target(
            rewrites=self.rewrites,
            keying=Keying.NONE if use.key is None else keying,
            blanks=blanks,
        )
        executable = self.executables.get(graph, target)
        draft = executable.draft
        if Effect.SEEDED in draft.effects.when_read:
            # Two datasets in one pipeline would otherwise share their generators.
            copy = hash((use.position, number))
            executable = self.executables.get(graph, target, copy)
        if draft.takes_key and use.key is not None:
            inputs = [*inputs, to_key(keys.derive(use.key, use.position, number))]
        outputs = executable.load(Form.DATASETS)(inputs, cancel)
        return eager.keep_alive(inputs, outputs)[0], draft.effects.all


def to_key(key: bytes) -> tf.Tensor:
    return eager.to_tensor(np.frombuffer(key, "<i8"))


def identity(dataset: Dataset | ResidentDataset) -> Hashable:
    """Returns what two datasets with the same elements share, unless they vary."""
    if isinstance(dataset, Dataset):
        return dataset.recipe.digest
    transforms = (graph.digest for graph in dataset.transforms)
    return dataset.client_id, dataset.name, *transforms


@functools.lru_cache(64)
@stopwatch.COMPILING
def _reader(dtypes: tuple[int, ...]) -> eager.Function:
    graph = control_flow.functional(batch_reader(dtypes))
    return eager.Function(graph, in_one_thread=True)
