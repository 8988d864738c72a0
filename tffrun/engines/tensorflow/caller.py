"""Runs a graph on values."""

import dataclasses
import functools
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

import cachetools
import numpy as np
import tensorflow as tf

from tffrun import errors
from tffrun.engines.cache import Cache
from tffrun.engines.devices import HOST, Device
from tffrun.engines.tensorflow import datasets, eager, xla
from tffrun.engines.tensorflow.executable import Executable, Form
from tffrun.graphs.ir import nodes
from tffrun.graphs.rewrites import control_flow
from tffrun.graphs.rewrites.batch_reader import batch_reader
from tffrun.graphs.rewrites.repeats import Carried
from tffrun.plan.blob import Blob
from tffrun.plan.passes import Options
from tffrun.plan.values import Dataset, ResidentDataset, Value

MAX_EXECUTABLES = 64
MAX_BATCH_BYTES = 256 * 2**20  # A larger dataset is read as the client goes.

_PLAIN = Options(rewrites=False)
_TOO_LARGE = "too large"
_DATASETS = (Dataset, ResidentDataset)

Operand: TypeAlias = Value | tf.Tensor


@dataclasses.dataclass(frozen=True)
class _Batches:
    count: tf.Tensor
    lists: list[tf.Tensor]
    dtypes: tuple[int, ...]

    @functools.cached_property
    def shapes(self) -> xla.Shapes:
        return xla.shapes_in(int(self.count), self.lists, self.dtypes)


class Caller:
    """Keeps executables loaded and datasets ready. Any thread may use it.

    Args:
        cache: Where the batches of repeatable datasets are kept.
        residents: The columns of each client that is bound to this process.
        in_one_thread: Whether each call on the host keeps to one thread, which is
            quicker where many run at once.
    """

    def __init__(
        self,
        cache: Cache,
        residents: Mapping[str, Mapping[str, np.ndarray]] | None = None,
        *,
        in_one_thread: bool = False,
    ) -> None:
        self._cache = cache
        self._residents = residents or {}
        self._in_one_thread = in_one_thread
        self._executables: cachetools.LRUCache[Hashable, Executable]
        self._executables = cachetools.LRUCache(MAX_EXECUTABLES)
        self._lock = threading.Lock()

    def run(
        self,
        graph: Blob,
        operands: Sequence[Operand],
        cancel: eager.Cancellation,
        device: Device = HOST,
        options: Options = _PLAIN,
    ) -> list[tf.Tensor]:
        """Returns the graph's results, where they were made."""
        executable = self.executable(graph, device, options)
        ready = self._ready(executable, operands, cancel, options)
        inputs = self._inputs(operands, ready, cancel, options)
        shapes = (batches.shapes for batches in ready.values())
        if ready and options.xla and all(map(executable.compilation.admits, shapes)):
            outputs = _run_compiled(executable, inputs, cancel)
        else:
            form = Form.BATCHES if ready else Form.DATASETS
            outputs = executable.load(form)(inputs, cancel)
        return (
            eager.keep_alive(inputs, outputs) if executable.gives_datasets else outputs
        )

    def run_together(
        self,
        graph: Blob,
        rows: Sequence[Sequence[Operand]],
        carried: Carried,
        cancel: eager.Cancellation,
        device: Device,
        options: Options,
    ) -> list[list[tf.Tensor]] | None:
        """Runs the graph on each row in one call, or returns None if it cannot."""
        executable = self.executable(graph, device, options)
        if options.xla or not (call := executable.load_repeated(len(rows), carried)):
            return None
        inputs = []
        for operands in rows:
            ready = self._ready(executable, operands, cancel, options)
            if len(ready) < len(executable.batchable):
                return None
            inputs += self._inputs(operands, ready, cancel, options)
        outputs = call(inputs, cancel)
        count = len(outputs) // len(rows)
        return [outputs[row * count : (row + 1) * count] for row in range(len(rows))]

    def executable(self, graph: Blob, device: Device, options: Options) -> Executable:
        key = graph.digest, device.name, options.rewrites
        with self._lock:
            if (executable := self._executables.get(key)) is None:
                executable = self._executables[key] = Executable(
                    graph,
                    device,
                    rewrites=options.rewrites,
                    in_one_thread=self._in_one_thread,
                )
            return executable

    def tensor(
        self, operand: Operand, cancel: eager.Cancellation, options: Options = _PLAIN
    ) -> tf.Tensor:
        if isinstance(operand, np.ndarray):
            return eager.to_tensor(operand)
        if isinstance(operand, _DATASETS):
            return self._instantiate(operand, cancel, options)[0]
        return operand

    def _ready(
        self,
        executable: Executable,
        operands: Sequence[Operand],
        cancel: eager.Cancellation,
        options: Options,
    ) -> dict[int, _Batches]:
        """Returns the batches of every batchable operand, by position, or of none."""
        ready = {}
        for position, dtypes in executable.batchable.items():
            batches = self._batches(operands[position], dtypes, cancel, options)
            if batches is None:
                return {}
            ready[position] = batches
        return ready

    def _inputs(
        self,
        operands: Sequence[Operand],
        ready: Mapping[int, _Batches],
        cancel: eager.Cancellation,
        options: Options,
    ) -> list[tf.Tensor]:
        inputs = [
            ready[at].count if at in ready else self.tensor(value, cancel, options)
            for at, value in enumerate(operands)
        ]
        return inputs + [items for batches in ready.values() for items in batches.lists]

    def _instantiate(
        self,
        dataset: Dataset | ResidentDataset,
        cancel: eager.Cancellation,
        options: Options,
    ) -> tuple[tf.Tensor, bool]:
        """Returns a fresh dataset, and whether it always gives the same elements."""
        if isinstance(dataset, Dataset):
            graph, constants = datasets.unpack(dataset)
            (variant,) = self.run(graph, constants, cancel, HOST, options)
            randomness = self.executable(graph, HOST, options).randomness
            return variant, randomness.is_absent(constants)

        if dataset.client_id not in self._residents:
            raise errors.Error(f"This worker holds no client {dataset.client_id!r}.")
        columns = tf.nest.flatten(self._residents[dataset.client_id])  # By name.
        with tf.device(nodes.HOST):
            variant = tf.raw_ops.TensorSliceDataset(
                components=[eager.to_tensor(column) for column in columns],
                output_shapes=[column.shape[1:] for column in columns],
            )
        repeatable = True
        for graph in dataset.transforms:
            (variant,) = self.run(graph, [variant], cancel, HOST, options)
            repeatable &= self.executable(graph, HOST, options).randomness.is_absent([])
        return variant, repeatable

    def _batches(
        self,
        operand: Operand,
        dtypes: tuple[int, ...],
        cancel: eager.Cancellation,
        options: Options,
    ) -> _Batches | None:
        """Returns a dataset's elements, unless they are too large to hold."""
        key: Hashable = None
        variant, repeatable = operand, False
        if isinstance(operand, _DATASETS):
            key = _identity(operand), dtypes
            if kept := self._cache.get(key):
                return None if kept is _TOO_LARGE else kept
            variant, repeatable = self._instantiate(operand, cancel, options)

        limit = min(MAX_BATCH_BYTES, self._cache.budget // 8)
        inputs = [variant, eager.to_tensor(np.array(limit, np.int64))]
        size, count, *lists = _reader(dtypes, self._in_one_thread)(inputs, cancel)
        if (nbytes := int(size)) >= limit:
            if key:
                self._cache.put(key, _TOO_LARGE, 0)
            return None
        batches = _Batches(count, lists, dtypes)
        if repeatable:
            self._cache.put(key, batches, nbytes)
        return batches


def _run_compiled(
    executable: Executable, inputs: Sequence[tf.Tensor], cancel: eager.Cancellation
) -> list[tf.Tensor]:
    try:
        return executable.load(Form.COMPILED)(inputs, cancel)
    except (tf.errors.CancelledError, tf.errors.ResourceExhaustedError):
        raise
    except tf.errors.OpError as error:
        # If the plain step fails too, then XLA was not at fault.
        outputs = executable.load(Form.BATCHES)(inputs, cancel)
        executable.compilation.give_up(error.message.partition("\n")[0])
        return outputs


def _identity(dataset: Dataset | ResidentDataset) -> Hashable:
    if isinstance(dataset, Dataset):
        return dataset.recipe.digest
    return dataset.client_id, *(graph.digest for graph in dataset.transforms)


@functools.lru_cache(MAX_EXECUTABLES)
def _reader(dtypes: tuple[int, ...], in_one_thread: bool) -> eager.Function:
    graph = control_flow.functional(batch_reader(dtypes))
    return eager.Function(graph, in_one_thread=in_one_thread)


def to_value(tensor: tf.Tensor) -> Value:
    """Returns a graph's result as a value that can be sent or used again."""
    if tensor.dtype == tf.variant:
        return datasets.capture(tensor)[0]
    return eager.to_array(tensor)
