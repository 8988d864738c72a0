"""Takes recorded rounds through the engine, with a launcher that counts."""

import dataclasses
import functools
import time
import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from benchmarks.gpu_compile import h100, launches
from benchmarks.replay import record
from benchmarks.replay.recording import Recording
from tffrun.engines.compiled import sizing
from tffrun.engines.compiled.compiler import Compiler, Job
from tffrun.engines.compiled.rehearsal import NotingLauncher
from tffrun.engines.compiled.store import Store
from tffrun.execution import cards
from tffrun_worker.hardware import SLOTS_PER_GPU

_JAX_SHARE = 0.75  # Of a card's memory, by JAX's default.
_CONVOLUTIONS = launches.FORWARD, launches.BACKWARD_INPUT, launches.BACKWARD_FILTER

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Round:
    """What a round would do on the GPU.

    Attributes:
        launches: Of kernels, and of copies within the device.
        host_syncs: The times that the host waits for the device, in a program or not.
        stalls: Those of the waits that leave the device with nothing enqueued.
        syncs_in_programs: Those of the waits that are inside a compiled call.
        peak_bytes: The most that the groups under way hold at once.
        budgeted_bytes: What the engine expected of that, when it sized the groups.
        convolutions: In one step, by the kind of cuDNN's kernel.
    """

    group_size: int
    launches: int
    launches_a_step: int
    host_syncs: int
    stalls: int
    syncs_in_programs: int
    peak_bytes: int
    budgeted_bytes: int
    convolutions: dict[str, int]
    compile_seconds: float


def report(
    names: Sequence[str], cohorts: Sequence[int], card_bytes: int
) -> dict[str, dict[int, dict[str, Any]]]:
    """Prints a table, and returns each `Round` by its workload and its clients."""
    recordings, found = record.recordings(names), {name: {} for name in names}
    print(
        f"Compiled by JAX {jax.__version__} for {card_bytes >> 30} GB, and not run.\n"
    )
    print("| Workload | Clients | Group | Launches | A step | Waits | MB | Budget |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name, recording in recordings.items():
        compiler = Compiler(recording.lower, Store())
        for clients in cohorts:
            one = count(recording, compiler, clients, card_bytes)
            cells = one.group_size, one.launches, one.launches_a_step, one.host_syncs
            cells += one.peak_bytes >> 20, one.budgeted_bytes >> 20
            print(f"| {name} | {clients} |", *(f"{n:,} |" for n in cells), flush=True)
            found[name][clients] = dataclasses.asdict(one)
    return found


def count(
    recording: Recording, compiler: Compiler, clients: int, card_bytes: int
) -> Round:
    gpus = sizing.Gpus(1, SLOTS_PER_GPU, int(_JAX_SHARE * card_bytes), cards.H100)
    device, start = h100.device(), time.monotonic()
    size = recording.group_size(compiler, device, gpus, clients)
    lanes = sizing.vectorised_lanes(size.clients, on_cpu=False)
    launcher = _CountingLauncher(compiler)
    recording.play(compiler, launcher, lanes, recording.cohort(clients), size.clients)

    # The groups went one by one here. On a worker some work, and as many more wait.
    under_way = min(-(-clients // size.clients), 2 * SLOTS_PER_GPU)
    working = min(under_way, SLOTS_PER_GPU)
    shared = sum(x.nbytes for x in recording.arguments if not isinstance(x, list))
    peak = shared + working * (launcher.peak_bytes - shared)
    peak += (under_way - working) * launcher.folded_bytes
    inside = launcher.counts.pop(launches.HOST_SYNC, 0)
    return Round(
        group_size=size.clients,
        launches=launcher.counts.total(),
        launches_a_step=launcher.step.total() - launcher.step[launches.HOST_SYNC],
        host_syncs=inside + launcher.waits + 1,  # The last is for the totals.
        stalls=inside + launcher.stalls + 1,
        syncs_in_programs=inside,
        peak_bytes=peak,
        budgeted_bytes=size.budgeted_bytes,
        convolutions={kind: launcher.step[kind] for kind in _CONVOLUTIONS},
        compile_seconds=round(time.monotonic() - start, 1),
    )


class _CountingLauncher(NotingLauncher):
    """Compiles each call for the H100, and follows which arrays would be on it.

    Attributes:
        step: The counts of the first step that it met.
        folded_bytes: Of the arguments of the last call, which is a fold.
    """

    def __init__(self, compiler: Compiler) -> None:
        super().__init__(compiler)
        self.counts, self.step = launches.Counts(), launches.Counts()
        self.waits = self.stalls = self.peak_bytes = self.folded_bytes = 0
        self._live: weakref.WeakValueDictionary[int, np.ndarray]
        self._live = weakref.WeakValueDictionary()
        self._pending: list[Any] = []  # An enqueued call keeps its arguments alive.

    def put(self, arrays: _T) -> _T:
        copies = jax.tree.map(np.ndarray.view, arrays)
        self._live.update((id(x), x) for x in jax.tree.leaves(copies))
        return copies

    def launch(self, job: Job, *arguments: Any) -> Sequence[Any]:
        compiled = self._compiler.function(job, arguments, h100.device())
        results, counts = super().launch(job, *arguments), _counts(compiled.call)
        self.counts += counts
        if self.launches[-1].is_step:
            self.step = self.step or counts

        given = {id(x): x for x in jax.tree.leaves(arguments)}
        self.folded_bytes = sum(x.nbytes for x in given.values())
        held = sum(x.nbytes for x in (given | dict(self._live)).values())
        needed = held + compiled.result_bytes + compiled.scratch_bytes
        self.peak_bytes = max(self.peak_bytes, needed)
        for donated in () if job.donated is None else arguments[job.donated]:
            del self._live[id(donated)]
        self._live.update((id(x), x) for x in results)
        self._pending.append(arguments)
        return results

    def wait(self, leave: int = 0) -> list[np.ndarray]:
        if len(self._pending) > leave:
            del self._pending[: len(self._pending) - leave]
            self.waits += 1
            self.stalls += not leave
        return []


@functools.lru_cache(16)
def _counts(call: jax.stages.Compiled) -> launches.Counts:
    return launches.count(call.as_text())
