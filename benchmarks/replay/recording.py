"""A pass of FedAvg as plain data, and the compiled engine's own code to run it."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from tffrun.engines.compiled import sizing
from tffrun.engines.compiled.batches import Run
from tffrun.engines.compiled.compiler import Compiler, wide_types
from tffrun.engines.compiled.group import Group, Held
from tffrun.engines.compiled.hlo import Array, Computation
from tffrun.engines.compiled.launcher import Launcher
from tffrun.engines.compiled.mapping import Lanes
from tffrun.engines.compiled.rehearsal import Rehearsal
from tffrun.plan.blob import Blob
from tffrun.plan.stages import Call, Loop, Script


@dataclasses.dataclass(frozen=True)
class Recording:
    """One workload's.

    Attributes:
        arguments: Of the script: an array that clients share, or a list of each
            recorded client's array or batches. The first `clients` have only their
            last batches, and the others are the same clients whole.
        sources: For each argument of the fold, a position among the totals and then
            the script's results.
        answer: The totals of the first `clients`, from TensorFlow on the CPU.
        weights: The model's trainable ones, in Keras's order, for its PyTorch twin.
        modules: What TensorFlow lowered, by the graph's digest and argument types.
    """

    script: Script
    arguments: Sequence[Any]
    clients: int
    fold: Blob
    sources: Sequence[int]
    zero: Sequence[np.ndarray]
    answer: Sequence[np.ndarray]
    weights: Sequence[np.ndarray]
    modules: dict[tuple[bytes, tuple[Array, ...]], Computation]

    def lower(self, graph: Blob, types: Sequence[Array]) -> Computation:
        return self.modules[graph.digest, tuple(types)]

    def cohort(self, size: int) -> list[int]:
        """Returns whole clients, which take turns to make up this many."""
        return [self.clients + number % self.clients for number in range(size)]

    def group_size(
        self, compiler: Compiler, device: jax.Device, gpus: sizing.Gpus, clients: int
    ) -> sizing.GroupSize:
        """Returns what a worker with these GPUs would choose for a cohort."""

        def first(width: int) -> tuple[list[Held], int]:
            chosen = self.cohort(min(width, self.clients))
            return _for_clients(self.arguments, chosen), len(chosen)

        nbytes = sum(x.nbytes for x in self.arguments if not isinstance(x, list))
        with wide_types():
            rehearsal = Rehearsal(
                compiler, _Host(), device, self.script, first, must_pad=False
            )
            return sizing.on_gpus(rehearsal, gpus, clients, nbytes)

    def play(
        self,
        compiler: Compiler,
        launcher: Launcher,
        lanes: Lanes,
        clients: Sequence[int],
        size: int | None = None,
    ) -> Sequence[Any]:
        """Returns the totals of these recorded clients, in groups of `size`."""
        totals = self.zero
        turns = iter(clients)
        with wide_types():
            arguments = [
                x if isinstance(x, list) else launcher.put(x) for x in self.arguments
            ]
            while chosen := list(itertools.islice(turns, size or lanes.width)):
                group = Group(compiler, _Host(), launcher, lanes, len(chosen))
                totals = self._folded(group, totals, _for_clients(arguments, chosen))
        return totals

    def _folded(
        self, group: Group, totals: Sequence[Any], arguments: Sequence[Held]
    ) -> Sequence[Any]:
        at_hand = [*range(len(totals)), *group.run(self.script, arguments)]
        return group.fold(self.fold, totals, [at_hand[n] for n in self.sources])


def _for_clients(arguments: Sequence[Any], chosen: Sequence[int]) -> list[Held]:
    return [[x[at] for at in chosen] if isinstance(x, list) else x for x in arguments]


class _Host:
    def call(self, lane: int, stage: Call, operands: Sequence[Any]) -> Sequence[Any]:
        raise RuntimeError("A stage is not compiled, and would need TensorFlow.")

    def read(self, lane: int, loop: Loop, dataset: Sequence[Run]) -> Iterator[Run]:
        return iter(dataset)

    def check(self) -> None:
        pass
