"""Runs a shard's clients side by side, and folds them in, in order.

What fails is tried again more modestly: a group client by client, a lack of memory
with smaller groups and then a narrower window, and anything else on the next engine. A
client is blamed only when it fails alone, on the plain engine.
"""

import dataclasses
import threading
from collections.abc import Mapping, Sequence

from tffrun import errors
from tffrun.engines.contract import (
    COMPILED,
    Engine,
    Passed,
    PreparedPass,
    Refused,
    Totals,
)
from tffrun.engines.fallbacks import Fallbacks, Ladder
from tffrun.engines.slots import Slots
from tffrun.engines.turns import History, Turn, Turns, Worked
from tffrun.execution.cancellation import Cancellation
from tffrun.execution.devices import HOST, Device
from tffrun.execution.stopwatch import COMPILING, Stopwatch
from tffrun.plan.clients import Client, Shared
from tffrun.plan.passes import Pass
from tffrun.plan.values import Value

_FIRST_CLIENTS = 8  # Which an engine may size its work by.


class ClientFailed(Exception):
    def __init__(self, index: int, message: str) -> None:
        super().__init__(index, message)
        self.index, self.message = index, message


class ShardLoop:
    """One shard of `count` clients, in progress.

    One thread adds clients and waits. Slot threads run the clients, and whichever
    finishes the next in order folds it in, so only a window of them is held at once.

    Attributes:
        totals: The accumulators, once every client has finished.
        compiled: How many clients the compiled engine has run.
        stopwatch: What the slots have spent on it.
    """

    def __init__(
        self,
        engines: Sequence[Engine],
        slots: Slots,
        fallbacks: Fallbacks,
        pass_: Pass,
        shared: Shared,
        count: int,
    ) -> None:
        self.totals: list[Value] = []
        self.compiled, self._why = 0, ""
        self.stopwatch = Stopwatch()
        self._slots, self._count, self._computation = slots, count, pass_.identity
        self._cancel = cancel = Cancellation()
        # An engine is prepared when a client first needs it, and so after `add`.
        home, first = slots.devices[0], list[Client]()
        self._first = first
        self._ladder = Ladder(
            engines,
            lambda engine: engine.prepare(pass_, shared, home, cancel, tuple(first)),
            fallbacks,
            self._computation,
        )
        self._widest = slots.window(shared.nbytes, count)
        # The totals so far, and who made them. Only the folding thread touches them.
        self._so_far: tuple[PreparedPass, Totals] | None = None

        self._changed = threading.Condition()  # Guards all below.
        self._turns = Turns()
        self._results: dict[int, list[Value]] = {}
        self._failure: Exception | None = None
        self._awaited, self._folding = 0, False
        # Until an engine has named its size of group, one turn at a time asks for it.
        self._group_size, self._is_asking = 0, False
        slots.tally(shards=1)

    @property
    def finished(self) -> int:
        return self._turns.finished

    @property
    def fallbacks(self) -> list[str]:
        return self._ladder.warnings

    @property
    def why(self) -> str:
        """Why any clients did not run on the compiled engine, if it was to be tried."""
        if self.compiled == self._count:
            return ""
        return self._ladder.why_not(COMPILED) or self._why

    def add(self, clients: Sequence[Client]) -> None:
        with self._changed:
            if not self._turns.added:
                self._first += clients[:_FIRST_CLIENTS]
            self._turns.add(clients)
            self._start_more()

    def wait(self, count: int, timeout: float) -> dict[int, list[Value]]:
        """Waits for `count` clients, and returns the new results, by client.

        Raises:
            ClientFailed: As soon as one has.
            errors.Full: If a client might fit, were there no other shard.
            Refused: If the compiled engine was insisted on, and cannot run the pass.
        """
        with self._changed:
            self._awaited = count
            self._start_more()
            self._changed.wait_for(
                lambda: self._failure or self.finished >= count, timeout
            )
            if self._failure:
                raise self._failure
            results, self._results = self._results, {}
            return results

    def close(self) -> None:
        """Stops whatever still runs. Call it once."""
        self._cancel.cancel()
        with self._changed:
            self._turns.clear()
            self._first.clear()
            self._so_far = self._failure = None
        self._slots.tally(shards=-1)

    def _start_more(self) -> None:
        narrowed = self._slots.narrowed(self._computation)
        window = min(self._widest, narrowed or self._widest)
        if narrowed:
            self._turns.drop_work_beyond(window, self._group_size or 1)
        # A group waits to be full, so that its size does not depend on timing.
        due = self._count if self._turns.added == self._count else self._awaited
        turns = []
        while not (self._failure or self._cancel.is_cancelled or self._is_asking) and (
            turn := self._turns.start(window, self._group_size or 1, due)
        ):
            self._is_asking = not (self._group_size or turn.history)
            turns.append(turn)
        if turns and self._turns.all_started(self._count):
            # The largest go first, so that the slots finish together.
            turns.sort(key=lambda turn: -sum(client.nbytes for client in turn.group))
        for turn in turns:
            self._slots.submit(self._take, turn)

    def _take(self, turn: Turn) -> None:
        try:
            with self._slots.occupy(self._computation) as device:
                self._work(turn, HOST if turn.history.needs_host else device)
            # Not sooner, or a turn that was put back would find its own device busy.
            with self._changed:
                self._start_more()
            self._fold_in_turn()
        except BaseException as error:  # A bug of ours, which the pool would hide.
            self._fail(ClientFailed(turn.group[0].index, errors.describe(error)))

    def _work(self, turn: Turn, device: Device) -> None:
        engine = self._ladder.first(turn.history.engines)
        narrowed = self._slots.narrowed(self._computation)
        assert engine, "The last engine is never given up."
        if self._cancel.is_cancelled or (narrowed and narrowed < turn.window):
            return self._put_back(turn)
        try:
            with self.stopwatch.running():
                with COMPILING:
                    prepared = self._ladder.prepared(engine)
                if prepared is None:
                    return self._put_back(turn)
                if not turn.history and self._regroup(turn, prepared):
                    return None
                work = prepared.work(turn.group, device)
        except Exception as error:
            return self._recover(turn, engine, device, error)
        with self._changed:
            self._turns.hand_in(Worked(turn, engine, work))

    def _regroup(self, turn: Turn, prepared: PreparedPass) -> bool:
        """Puts a turn back if it was formed for groups of another size."""
        size = prepared.group_size()
        if size > 1:
            size = self._slots.largest_group(self._computation, size)
        with self._changed:
            if size == self._group_size and len(turn.group) <= size:
                return False
            self._group_size = size
            self._put_back(turn)
        return True

    def _fold_in_turn(self) -> None:
        with self._changed:
            if self._folding:
                return
            self._folding = True
        while self._fold_next():
            pass

    def _fold_next(self) -> bool:
        with self._changed:
            worked = self._turns.next_to_fold()
            self._folding = worked is not None
        if worked is None:
            return False
        turn, engine = worked.turn, worked.engine
        try:
            with self.stopwatch.running():
                results = self._fold(worked)
        except Exception as error:
            del worked
            self._recover(turn, engine, self._slots.devices[0], error)
            with self._changed:
                self._start_more()
            return True
        del worked  # Before the next clients start, and need its memory.
        for name, reason in turn.history.failures.items():
            self._ladder.give_up(name, reason)
        self._slots.tally(finished=len(turn.group))
        with self._changed:
            pairs = zip(turn.group, results, strict=True)
            self._results.update((c.index, each) for c, each in pairs if each)
            self._turns.finished += len(turn.group)
            self.compiled += len(turn.group) * (engine.name == COMPILED)
            self._why = self._why or turn.history.passed_on.get(COMPILED, "")
            self._start_more()
            if self.finished >= self._awaited:
                self._changed.notify()
        return True

    def _fold(self, worked: Worked) -> list[list[Value]]:
        prepared, turn = self._ladder.prepared(worked.engine), worked.turn
        assert prepared
        maker, totals = self._so_far or (prepared, prepared.zero())
        if maker is not prepared:
            totals = maker.export(totals)
        totals, results = prepared.fold(totals, turn.group, worked.work)
        if turn.position + len(turn.group) == self._count:
            self.totals = prepared.export(totals)
        self._so_far = prepared, totals
        return results

    def _recover(
        self, turn: Turn, engine: Engine, device: Device, error: Exception
    ) -> None:
        message = errors.describe(error)
        lacks_memory = isinstance(error, errors.OutOfMemory | MemoryError)
        error.__traceback__ = None  # Its frames hold tensors.
        if self._cancel.is_cancelled:
            return None
        history = turn.history
        if isinstance(error, Refused):
            return self._fail(error)
        if isinstance(error, Passed):
            passed_on = {**history.passed_on, engine.name: message}
            history = dataclasses.replace(
                history, passed_on=passed_on, needs_host=error.needs_host
            )
            return self._put_back(turn, dict.fromkeys(error.clients, history))
        if lacks_memory and len(turn.group) > 1:
            self._slots.halve_groups(self._computation, len(turn.group), device)
            return self._put_back(turn)
        if lacks_memory and turn.window > 1:
            self._slots.narrow(self._computation, turn.window, device)
            return self._put_back(turn)
        if len(turn.group) > 1:
            indices = (client.index for client in turn.group)
            return self._put_back(turn, dict.fromkeys(indices, History(is_apart=True)))
        if lacks_memory and self._slots.shards > 1:
            return self._fail(errors.Full(f"{device} is out of memory"))

        failures = {**history.failures, engine.name: message}
        history = dataclasses.replace(history, failures=failures)
        if self._ladder.first(history.engines):
            return self._put_back(turn, {turn.group[0].index: history})
        if lacks_memory:
            self._slots.forget(self._computation)
            message = (
                f"It does not fit in the memory of {device} even alone. Use a smaller "
                f"batch or model. {message}"
            )
        return self._fail(ClientFailed(turn.group[0].index, message))

    def _put_back(
        self, turn: Turn, histories: Mapping[int, History] | None = None
    ) -> None:
        with self._changed:
            self._turns.put_back(turn, histories)
            self._is_asking = False

    def _fail(self, failure: Exception) -> None:
        with self._changed:
            if not self._cancel.is_cancelled:
                self._failure = self._failure or failure
            self._changed.notify()
