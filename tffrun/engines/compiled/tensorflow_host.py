"""Does on TensorFlow, for one client, what the compiled engine leaves to the host."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun.engines.compiled import batches
from tffrun.engines.compiled.batches import Run
from tffrun.engines.compiled.group import Unsound
from tffrun.execution import eager, feeding, stopwatch
from tffrun.execution.cache import Cache
from tffrun.execution.caller import Caller
from tffrun.execution.cancellation import Cancellation
from tffrun.execution.devices import HOST
from tffrun.execution.feeding import Use
from tffrun.graphs import effects
from tffrun.graphs.effects import Effect
from tffrun.graphs.rewrites import control_flow
from tffrun.graphs.staging import reader
from tffrun.plan.stages import Call, Loop, Reading
from tffrun.plan.values import Dataset, ResidentDataset

_BYTES_TO_HOLD_A_RUN = 1024


@dataclasses.dataclass
class Given:
    """A client's dataset argument. It is made when first needed, and only once."""

    value: Dataset | ResidentDataset
    use: Use
    made: tuple[tf.Tensor, Effect] | None = None


@dataclasses.dataclass(frozen=True)
class TensorFlowHost:
    """The `Host` of a group. Any thread may use it.

    Attributes:
        batch_sizes: Those that batches may be padded to.
        read_bytes: How much of a dataset to read at once.
    """

    caller: Caller
    cache: Cache
    cancel: Cancellation
    batch_sizes: frozenset[int]
    read_bytes: int

    def check(self) -> None:
        self.cancel.check()

    def call(self, lane: int, stage: Call, operands: Sequence[Any]) -> Sequence[Any]:
        executable = self.caller.executable(stage.graph, HOST, keyed=False)
        outputs = self.caller.call(executable, [self._made(lane, x) for x in operands])
        opaque = tf.variant, tf.resource
        return [x if x.dtype in opaque else eager.to_array(x) for x in outputs]

    def read(self, lane: int, loop: Loop, dataset: Any) -> Iterator[Run]:
        return stopwatch.DATA.each(self._read(lane, loop, dataset))

    def _read(self, lane: int, loop: Loop, dataset: Any) -> Iterator[Run]:
        positions = tuple(each.position for each in loop.components)
        is_static = all(
            c.shape is not None and None not in c.shape for c in loop.components
        )
        sizes = None if is_static else self.batch_sizes
        entry = None
        if loop.reading is Reading.ONLY:
            entry = (
                Run,
                feeding.identity(dataset.value),
                positions,
                sizes,
                self.read_bytes,
            )
            if (kept := self.cache.get(entry)) is not None:
                yield from kept
                return
            feeder, limit = self.caller.feeder, self.read_bytes
            if read := feeder.elements(dataset.value, dataset.use, self.cancel, limit):
                elements, found = read
                flat = [elements.columns[at].reshape(-1) for at in positions]
                runs = _runs(
                    flat, map(elements.shapes, positions), elements.count, sizes
                )
                self._keep(entry, runs, found)
                yield from runs
                return

        variant = self._made(lane, dataset)
        start, fetch = _functions(loop.dtypes, positions, loop.reading)
        (iterator,) = start([variant], self.cancel)
        most = eager.to_tensor(np.array(self.read_bytes, np.int64))
        for number in itertools.count():
            size, count, *arrays = map(
                eager.to_array, fetch([iterator, most], self.cancel)
            )
            shapes = map(_shapes, arrays[1::3], arrays[2::3])
            runs = _runs(arrays[::3], shapes, int(count), sizes)
            if entry and number == 0 and size < self.read_bytes:
                self._keep(entry, runs, dataset.made[1])
            yield from runs
            if size < self.read_bytes:
                return

    def _keep(self, entry: Hashable, runs: list[Run], found: Effect) -> None:
        if not found & effects.VARYING:
            nbytes = sum(x.nbytes for run in runs for x in run.data)
            self.cache.put(entry, runs, nbytes + _BYTES_TO_HOLD_A_RUN * len(runs))

    def _made(self, lane: int, operand: Any) -> Any:
        if not isinstance(operand, Given):
            return operand
        if operand.made is None:
            operand.made = self.caller.feeder.dataset(
                operand.value, operand.use, self.cancel
            )
        variant, found = operand.made
        # Reading it early, or a second time on TensorFlow, must go unseen.
        if found & effects.OUTSIDE & ~Effect.FILES:
            raise Unsound([lane], "Its dataset prints, or reads the clock.")
        return variant


def _runs(
    flat: Sequence[np.ndarray],
    shapes: Iterable[Sequence[tuple[int, ...]]],
    count: int,
    sizes: frozenset[int] | None,
) -> list[Run]:
    """`shapes` are each component's, for `count` elements."""
    return batches.runs_of(flat, list(zip(*shapes, strict=True)) or [()] * count, sizes)


def _shapes(joined: np.ndarray, ranks: np.ndarray) -> list[tuple[int, ...]]:
    dims = iter(joined.tolist())
    return [tuple(itertools.islice(dims, rank)) for rank in ranks.tolist()]


@functools.lru_cache(64)
@stopwatch.COMPILING
def _functions(
    dtypes: tuple[int, ...], positions: tuple[int, ...], reading: Reading
) -> list[eager.Function]:
    graphs = reader.opener(dtypes, reading), reader.reader(dtypes, positions)
    return [
        eager.Function(control_flow.functional(g), in_one_thread=True) for g in graphs
    ]
