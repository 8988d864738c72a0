"""Finds out what a group would launch and hold on a GPU, without running it there.

A few clients go through the engine's own code, with a launcher that only takes notes.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from tffrun.engines.compiled import batches, costs, folding, mapping
from tffrun.engines.compiled.batches import Run
from tffrun.engines.compiled.compiler import Compiler, Job
from tffrun.engines.compiled.group import Group, Held, Host
from tffrun.engines.compiled.hlo import Unsupported
from tffrun.engines.compiled.mapping import Lanes
from tffrun.plan.stages import Call, Loop, Script

_ANY_WIDTH = 8  # Kernels are counted for one client, whatever the width.
_RUNS_TO_READ = 2  # Of each dataset: its full batches, and a last one of a single row.

_T = TypeVar("_T")


class Launch(NamedTuple):
    job: Job
    arguments: Sequence[Any]

    @property
    def is_step(self) -> bool:
        return self.job.function.func is mapping.step_at_once


class Work(NamedTuple):
    """One client's kernels: for each of its steps, and for all else."""

    step: costs.Kernels
    rest: costs.Kernels


class Memory(NamedTuple):
    """The most bytes that a group holds on its device."""

    working: int
    waiting: int  # To be folded in.


class NotingLauncher:
    """Runs nothing. Its results are blanks, which take no memory.

    A job gives ones the first time and zeros afterwards. So a loop over epochs, which
    asks a job whether to go on, takes a turn and then ends.
    """

    def __init__(self, compiler: Compiler) -> None:
        self.launches: list[Launch] = []
        self._compiler, self._seen = compiler, set[Hashable]()

    def put(self, arrays: _T) -> _T:
        return arrays

    def launch(self, job: Job, *arguments: Any) -> Sequence[Any]:
        kinds = self._compiler.once((job.key, "results"), lambda: job.module().results)
        value = job.key not in self._seen
        self._seen.add(job.key)
        self.launches.append(Launch(job, jax.tree.map(_spec, arguments)))
        is_shared = job.function.func in (mapping.shared, folding.fold)
        lanes = () if is_shared else (job.lanes.width,)
        return [
            np.broadcast_to(np.array(value, kind.dtype), (*lanes, *kind.dims))
            for kind in kinds
        ]

    def wait(self, leave: int = 0) -> list[np.ndarray]:
        return []


@dataclasses.dataclass(frozen=True)
class Rehearsal:
    """For a script on a device. What it finds is kept for later rounds.

    Attributes:
        arguments: Returns the script's, for up to so many clients, and their number.
        batch_sizes: Those that `host` pads to.
        must_pad: As for `Group`.
    """

    compiler: Compiler
    host: Host
    device: jax.Device
    script: Script
    arguments: Callable[[int], tuple[Sequence[Held], int]]
    batch_sizes: frozenset[int]
    must_pad: bool

    def work(self) -> Work:
        return self._measured(self._work, _ANY_WIDTH)

    def memory(self, width: int) -> Memory:
        """Compiles a group's jobs, and adds up what XLA says that they need."""
        return self._measured(self._memory, width)

    def _measured(self, measure: Callable[[list[Launch], int], _T], width: int) -> _T:
        key = measure.__name__, width, self.batch_sizes, self.must_pad
        if (known := self.compiler.kept(key)) is not None:
            return known
        launches = self._launches(width)
        found = measure(launches, width)
        if self.script.loops() and not any(each.is_step for each in launches):
            return found  # These clients may be empty, and others would tell more.
        return self.compiler.once(key, lambda: found)

    def _launches(self, width: int) -> list[Launch]:
        """Returns each distinct one of a group, as far as the group gets."""
        lanes = Lanes(width, is_vectorised=True, on_cpu=self.device.platform == "cpu")
        launcher, host = NotingLauncher(self.compiler), _BriefHost(self.host)
        arguments, count = self.arguments(width)
        group = Group(self.compiler, host, launcher, lanes, count, self.must_pad)
        # TensorFlow may raise on a blank. A true fault will show in the real run.
        with contextlib.suppress(Exception):
            group.run(self.script, arguments)
        self.host.check()
        return list({each.job.key: each for each in launcher.launches}.values())

    def _work(self, launches: list[Launch], _: int) -> Work:
        steps, rest = [costs.Kernels()], costs.Kernels()
        for launch in launches:
            if launch.is_step:
                steps.append(costs.kernels_of(launch.job.module()))
            elif launch.job.function.func is not mapping.shared:
                rest += costs.kernels_of(launch.job.module())
        return Work(max(steps, key=costs.nbytes), rest)

    def _memory(self, launches: list[Launch], width: int) -> Memory:
        results, scratch, chunk = 0, 0, 0
        for launch in launches:
            with contextlib.suppress(Unsupported):  # It will run on the host.
                compiled = self.compiler.function(*launch, self.device)
                results += compiled.result_bytes
                scratch = max(scratch, compiled.scratch_bytes)
                chunk = max(chunk, _chunk_bytes(launch) if launch.is_step else 0)
        given = sum(_own_bytes(x, width) for x in self.arguments(width)[0])
        # A script keeps its stages' results to its end, and two chunks are under way.
        return Memory(working=given + results + scratch + 2 * chunk, waiting=results)


@dataclasses.dataclass(frozen=True)
class _BriefHost:
    """Reads only the start of each dataset."""

    host: Host

    def call(self, lane: int, stage: Call, operands: Sequence[Any]) -> Sequence[Any]:
        return self.host.call(lane, stage, operands)

    def read(self, lane: int, loop: Loop, dataset: Any) -> Iterator[Run]:
        return itertools.islice(self.host.read(lane, loop, dataset), _RUNS_TO_READ)

    def check(self) -> None:
        self.host.check()


def _chunk_bytes(step: Launch) -> int:
    *_, batch, _ = step.arguments
    nbytes = sum(x.size * x.dtype.itemsize for x in batch)
    return nbytes * batches.steps_in_a_chunk(nbytes // step.job.lanes.width)


def _own_bytes(value: Held, width: int) -> int:
    is_arrays = isinstance(value, list) and isinstance(value[0], np.ndarray)
    return width * value[0].nbytes if is_arrays else 0


def _spec(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)
