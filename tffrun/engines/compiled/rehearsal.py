"""Finds out what a group would launch and hold on a GPU, without running it there.

A few clients go through the engine's own code, with a launcher that only takes notes.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from tffrun.engines.compiled import batches, folding, mapping, roofline
from tffrun.engines.compiled.batches import Run
from tffrun.engines.compiled.compiler import Compiler, Job
from tffrun.engines.compiled.group import Group, Held, Host
from tffrun.engines.compiled.hlo import Unsupported
from tffrun.engines.compiled.mapping import Lanes
from tffrun.plan.stages import Call, Loop, Repeat, Script

_ANY_WIDTH = 8  # Kernels are counted for one client, whatever the width.
_RUNS_TO_READ = 2  # Of each dataset: its full batches, and a last one of a single row.

_T = TypeVar("_T")


class Launch(NamedTuple):
    job: Job
    arguments: Sequence[Any]

    @property
    def is_step(self) -> bool:
        return self.job.function.func is mapping.step_at_once


class ClientKernels(NamedTuple):
    """Those of each of a client's steps, and those of all else that it runs."""

    step: roofline.Kernels
    rest: roofline.Kernels


class Memory(NamedTuple):
    """The most bytes that a group holds on its device."""

    working: int
    waiting: int  # To be folded in.


class NotingLauncher:
    """Runs nothing. Its results are blanks, all ones, which take no memory."""

    def __init__(self, compiler: Compiler) -> None:
        self.launches: list[Launch] = []
        self._compiler = compiler

    def put(self, arrays: _T) -> _T:
        return arrays

    def launch(self, job: Job, *arguments: Any) -> Sequence[Any]:
        kinds = self._compiler.once((job.key, "results"), lambda: job.module().results)
        self.launches.append(Launch(job, jax.tree.map(_spec, arguments)))
        is_shared = job.function.func in (mapping.shared, folding.fold)
        lanes = () if is_shared else (job.lanes.width,)
        return [
            np.broadcast_to(np.ones((), kind.dtype), (*lanes, *kind.dims))
            for kind in kinds
        ]

    def wait(self, leave: int = 0) -> list[np.ndarray]:
        return []


@dataclasses.dataclass
class Rehearsal:
    """For a script on a device, with a shard's first clients.

    Attributes:
        arguments: Returns the script's, for up to so many clients, and their number.
        must_pad: As for `Group`.
    """

    compiler: Compiler
    host: Host
    device: jax.Device
    script: Script
    arguments: Callable[[int], tuple[Sequence[Held], int]]
    must_pad: bool

    def __post_init__(self) -> None:
        self._launches = self._launches_at(_ANY_WIDTH)
        # What it finds follows from these alone, and so is kept for later rounds.
        self._jobs = frozenset(each.job.key for each in self._launches)

    def kernels(self) -> ClientKernels | None:
        """Returns None if the clients took no step, though the script has a loop."""
        if self.script.loops() and not any(each.is_step for each in self._launches):
            return None
        return self.compiler.once((ClientKernels, self._jobs), self._kernels)

    def memory(self, width: int) -> Memory:
        """Compiles a group's jobs, and adds up what XLA says that they need."""
        key = Memory, self._jobs, width
        return self.compiler.once(key, lambda: self._memory(width))

    def _launches_at(self, width: int) -> list[Launch]:
        """Returns those of a group, as far as the group gets."""
        lanes = Lanes(width, is_vectorised=True, on_cpu=self.device.platform == "cpu")
        launcher, host = NotingLauncher(self.compiler), _BriefHost(self.host)
        arguments, count = self.arguments(width)
        group = _BriefGroup(self.compiler, host, launcher, lanes, count, self.must_pad)
        # TensorFlow may raise on a blank. A true fault will show in the real run.
        with contextlib.suppress(Exception):
            group.run(self.script, arguments)
        self.host.check()
        return launcher.launches

    def _kernels(self) -> ClientKernels:
        steps, rest = [roofline.Kernels()], roofline.Kernels()
        for launch in {each.job.key: each for each in self._launches}.values():
            if launch.is_step:
                steps.append(roofline.kernels_of(launch.job.module()))
            elif launch.job.function.func is not mapping.shared:
                rest += roofline.kernels_of(launch.job.module())
        return ClientKernels(max(steps, key=roofline.nbytes), rest)

    def _memory(self, width: int) -> Memory:
        results, scratch, chunk = 0, 0, 0
        for launch in self._launches_at(width):
            with contextlib.suppress(Unsupported):  # It will run on the host.
                compiled = self.compiler.function(*launch, self.device)
                scratch = max(scratch, compiled.scratch_bytes)
                if launch.is_step:  # Its results take the place of its state.
                    chunk = max(chunk, _chunk_bytes(launch))
                else:
                    results += compiled.result_bytes
        given = sum(_own_bytes(x, width) for x in self.arguments(width)[0])
        # A script keeps its stages' results to its end, and two chunks are under way.
        return Memory(working=given + results + scratch + 2 * chunk, waiting=results)


class _BriefGroup(Group):
    def repeat(
        self, stage: Repeat, state: Sequence[Held], fixed: Sequence[Held]
    ) -> Sequence[Held]:
        """Takes two epochs, since each holds the last one's state beside its own."""
        for _ in range(2):
            state = self.run(stage.body, [*state, *fixed])
        return state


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
