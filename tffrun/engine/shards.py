"""Runs a shard's clients side by side, and folds them in, in order."""

import collections
import dataclasses
import threading
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import psutil
import tensorflow as tf

from tffrun import errors
from tffrun.engine import eager
from tffrun.engine.devices import Device
from tffrun.engine.runner import Operand, Runner, to_value
from tffrun.engine.slots import Slots
from tffrun.wire.stages import Options, Routine, Stage
from tffrun.wire.values import HeldDataset, Value

_COPIES = 3  # Of a model, that a client holds: weights, gradients and update.


@dataclasses.dataclass(frozen=True)
class Client:
    index: int  # In the cohort.
    values: Sequence[Value]


@dataclasses.dataclass(frozen=True)
class Job:
    """A stage, and the whole cohort to run it on."""

    stage: Stage
    shared: Sequence[Value]
    clients: Sequence[Client]
    cancel: eager.Cancellation


@dataclasses.dataclass(frozen=True)
class ShardOutput:
    results: Mapping[int, Sequence[Value]]  # By client, if the stage returns any.
    totals: Sequence[Value]


class ClientFailed(Exception):
    """A client's computation raised `cause`."""

    def __init__(self, index: int, cause: Exception) -> None:
        super().__init__(index, cause)
        self.index, self.cause = index, cause


class Broadcast:
    """The values that all clients share, copied once to each device that asks."""

    def __init__(self, values: Sequence[Value]) -> None:
        self.nbytes = sum(v.nbytes for v in values if isinstance(v, np.ndarray))
        self._values = values
        self._copies: dict[Device, list[Operand]] = {}
        self._lock = threading.Lock()

    def on(self, device: Device) -> list[Operand]:
        with self._lock:
            if device not in self._copies:
                self._copies[device] = [_copy(value, device) for value in self._values]
            return self._copies[device]


def _copy(value: Value, device: Device) -> Operand:
    if not isinstance(value, np.ndarray):
        return value
    tensor = eager.to_tensor(value)
    if device.is_host or not tensor.dtype.is_floating:
        return tensor
    with tf.device(device.name):
        return tf.identity(tensor)


def _window(slots: int, model_bytes: int) -> int:
    """Returns how many clients may be under way: running, or waiting to be folded in.

    That is fewer for a very large model, as a host that runs out of memory kills.
    """
    affordable = psutil.virtual_memory().available // (_COPIES * model_bytes + 1)
    return max(1, min(2 * slots, affordable - 1))  # The accumulators take one share.


class ShardRun:
    """One shard in progress.

    One thread adds clients and waits. Slot threads run the clients, and whichever
    finishes the next in order folds it in, so only a few outputs are held at once.
    """

    def __init__(
        self,
        runner: Runner,
        slots: Slots,
        stage: Stage,
        options: Options,
        shared: Broadcast,
    ) -> None:
        self._runner, self._slots = runner, slots
        self._stage, self._options, self._shared = stage, options, shared
        self._cancel = eager.Cancellation()
        self._accumulators: list[tf.Tensor] | None = None  # Only the folder's.
        self._has_bound_client = False
        self._window = _window(slots.count, shared.nbytes)

        self._changed = threading.Condition()  # Guards all below.
        self._waiting: collections.deque[Client] = collections.deque()
        self._outputs: dict[int, tuple[Client, list[tf.Tensor]]] = {}
        self._results: dict[int, list[Value]] = {}
        self._failure: ClientFailed | None = None
        self._started = self._awaited = 0
        self._folding = False
        self.finished = 0

    def add(self, clients: Iterable[Client]) -> None:
        with self._changed:
            for client in clients:
                self._waiting.append(client)
                self._has_bound_client |= HeldDataset in map(type, client.values)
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
        return self._export(self._accumulators or [])

    def close(self) -> None:
        """Stops whatever still runs."""
        self._cancel.cancel()
        with self._changed:
            self._waiting.clear()
            self._outputs.clear()
            self._failure = self._accumulators = None

    def _start_more(self) -> None:
        while self._waiting and self._started - self.finished < self._window:
            self._slots.submit(self._work, self._started, self._waiting.popleft())
            self._started += 1

    def _work(self, position: int, client: Client) -> None:
        work = self._stage.work
        try:
            if self._cancel.is_cancelled:
                return
            outputs = self._slots.occupy(
                work.graph.digest, lambda device: self._run(work, device, client.values)
            )
            with self._changed:
                self._outputs[position] = client, outputs
                del outputs
                if self._folding:
                    return
                self._folding = True
            while turn := self._take_turn():
                client = turn[0]
                self._fold(client.index, turn[1])
        except Exception as error:
            with self._changed:
                if not self._cancel.is_cancelled:
                    self._failure = self._failure or ClientFailed(client.index, error)
                self._changed.notify()

    def _take_turn(self) -> tuple[Client, list[tf.Tensor]] | None:
        with self._changed:
            turn = self._outputs.pop(self.finished, None)
            self._folding = turn is not None
            return turn

    def _fold(self, index: int, outputs: list[tf.Tensor]) -> None:
        stage, device = self._stage, self._slots.devices[0]
        if stage.zero and stage.fold:
            if self._accumulators is None:
                self._accumulators = self._run(stage.zero, device, [])
            operands = self._accumulators + outputs
            self._accumulators = self._run(stage.fold, device, operands)
        results = self._export(outputs[: stage.num_results])
        with self._changed:
            if results:
                self._results[index] = results
            self.finished += 1
            self._start_more()
            if self.finished >= self._awaited:
                self._changed.notify()

    def _run(
        self, routine: Routine, device: Device, own: Sequence[Operand]
    ) -> list[tf.Tensor]:
        operands = routine.select([*self._shared.on(device), *own])
        return self._runner.run(
            routine.graph, operands, self._cancel, device, self._options
        )

    def _export(self, tensors: list[tf.Tensor]) -> list[Value]:
        if self._has_bound_client and any(t.dtype == tf.variant for t in tensors):
            raise errors.Error(
                "A dataset made from a worker's own data cannot leave that worker. "
                "Reduce it to tensors at the client."
            )
        return [to_value(tensor) for tensor in tensors]
