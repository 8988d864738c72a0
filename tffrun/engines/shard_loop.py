"""Runs a shard's clients side by side, and folds them in, in order."""

import collections
import threading
import time
from collections.abc import Iterable, Sequence

import psutil

from tffrun.engines.slots import Slots
from tffrun.engines.tensorflow.broadcast import Broadcast
from tffrun.engines.tensorflow.caller import Caller
from tffrun.engines.tensorflow.prepared import ClientFailed, Outputs, Steps
from tffrun.plan.clients import Client
from tffrun.plan.passes import Options, Pass
from tffrun.plan.values import Value

GROUP = 8  # Clients that share a call, while they take under QUICK_SECONDS each.
QUICK_SECONDS = 0.002
_COPIES = 3  # Of a model, that a client holds: weights, gradients and update.

_Turn = tuple[Sequence[Client], Sequence[Outputs]]


def _window(slots: int, model_bytes: int) -> int:
    """Returns how many clients may be under way: running, or waiting to be folded in.

    That is fewer for a very large model, as a host that runs out of memory kills.
    """
    affordable = psutil.virtual_memory().available // (_COPIES * model_bytes + 1)
    return max(1, min(2 * slots, affordable - 1))  # The accumulators take one share.


class ShardLoop:
    """One shard in progress.

    One thread adds clients and waits. Slot threads run the clients, and whichever
    finishes the next in order folds it in, so only a few outputs are held at once.
    """

    def __init__(
        self,
        caller: Caller,
        slots: Slots,
        pass_: Pass,
        options: Options,
        shared: Broadcast,
    ) -> None:
        self._slots = slots
        self._steps = Steps(caller, slots, pass_, options, shared)
        self._window = _window(slots.count, shared.nbytes)

        self._changed = threading.Condition()  # Guards all below.
        self._waiting: collections.deque[Client] = collections.deque()
        self._turns: dict[int, _Turn] = {}
        self._results: dict[int, list[Value]] = {}
        self._failure: ClientFailed | None = None
        self._started = self._awaited = 0
        self._folding = self._quick = False
        self._can_group = True
        self.finished = 0

    def add(self, clients: Iterable[Client]) -> None:
        with self._changed:
            self._waiting.extend(clients)
            self._start_more()

    def wait(self, count: int, timeout: float) -> dict[int, list[Value]]:
        """Waits for `count` clients, and returns the new results, by client.

        Raises:
            ClientFailed: As soon as one has.
        """
        with self._changed:
            self._awaited = count
            self._changed.wait_for(
                lambda: self._failure or self.finished >= count, timeout
            )
            if self._failure:
                raise self._failure
            results, self._results = self._results, {}
            return results

    def totals(self) -> list[Value]:
        """Returns the accumulators, once every client has finished."""
        return self._steps.totals()

    def close(self) -> None:
        """Stops whatever still runs."""
        self._steps.close()
        with self._changed:
            self._waiting.clear()
            self._turns.clear()
            self._failure = None

    def _start_more(self) -> None:
        while self._waiting:
            grouped = self._quick and self._can_group and len(self._waiting) >= GROUP
            size = GROUP if grouped else 1
            if self._started - self.finished >= self._window * size:
                return
            group = [self._waiting.popleft() for _ in range(size)]
            self._slots.submit(self._run, self._started, group)
            self._started += size

    def _run(self, position: int, group: Sequence[Client]) -> None:
        try:
            if self._steps.cancel.is_cancelled:
                return
            if len(group) > 1 and self._work(position, group):
                self._fold_in_turn()
                return
            for offset, client in enumerate(group):
                self._work(position + offset, [client])
                self._fold_in_turn()
        except ClientFailed as failure:
            with self._changed:
                if not self._steps.cancel.is_cancelled:
                    self._failure = self._failure or failure
                self._changed.notify()

    def _work(self, position: int, group: Sequence[Client]) -> bool:
        """Leaves the outputs to be folded in, unless the group cannot share a call."""
        start, steps = time.perf_counter(), self._steps
        outputs = steps.work_together(group) if group[1:] else [steps.work(group[0])]
        with self._changed:
            if outputs is None:
                self._can_group = False
                return False
            self._quick = time.perf_counter() - start < QUICK_SECONDS * len(group)
            self._turns[position] = group, outputs
            return True

    def _fold_in_turn(self) -> None:
        with self._changed:
            if self._folding:
                return
            self._folding = True
        while turn := self._take_turn():
            self._fold(*turn)

    def _take_turn(self) -> _Turn | None:
        with self._changed:
            turn = self._turns.pop(self.finished, None)
            self._folding = turn is not None
            return turn

    def _fold(self, group: Sequence[Client], outputs: Sequence[Outputs]) -> None:
        self._steps.fold(group, outputs)
        results = {
            client.index: found
            for client, each in zip(group, outputs, strict=True)
            if (found := self._steps.results(client, each))
        }
        with self._changed:
            self._results.update(results)
            self.finished += len(group)
            self._start_more()
            if self.finished >= self._awaited:
                self._changed.notify()
