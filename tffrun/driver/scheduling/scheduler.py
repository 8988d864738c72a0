"""Hands shards to free workers, again if need be, and yields them in order.

Workers hold nothing but caches, so any attempt at a shard gives the same output.
The first to arrive counts, and any other is dropped: each client counts once.
"""

import dataclasses
import logging
import queue
import statistics
import time
from collections.abc import Generator, Sequence

from tffrun import errors
from tffrun.driver.assignment import Assignment
from tffrun.driver.scheduling import sharding
from tffrun.driver.scheduling.attempt import Attempt
from tffrun.driver.timing import Timing, measure
from tffrun.plan.clients import ShardOutput
from tffrun.plan.passes import Options
from tffrun.transport import links, passes, values
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.blobs import Blobs
from tffrun.transport.connection import Connection, Unreachable
from tffrun.transport.links import Link

MAX_LOSSES = 3  # Workers that one shard may take down.
STALL_SECONDS = 60.0
_TICK_SECONDS = 0.05
_STRAGGLER_SECONDS = 0.5

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Scheduler:
    """The runtime's backend for a cluster.

    Attributes:
        timeout: Seconds to wait when no worker can take what is left.
        silence: Seconds without a heartbeat after which a worker is lost.
    """

    links: Sequence[Link]
    options: Options
    timeout: float
    silence: float

    def __call__(
        self, assignment: Assignment, timing: Timing
    ) -> Generator[ShardOutput, None, None]:
        return _Dispatcher(self, assignment, timing).outputs()


@dataclasses.dataclass(eq=False)
class _Task:
    shard: sharding.Shard
    home: Link  # Where its data is likely to be cached.
    attempts: list[Attempt] = dataclasses.field(default_factory=list)
    losses: int = 0
    output: ShardOutput | None = None

    @property
    def is_suspect(self) -> bool:
        """Whether to run it alone, client by client, to learn which one is fatal."""
        return self.losses >= MAX_LOSSES - 1


class _Dispatcher:
    """One assignment in progress. Only the calling thread touches it."""

    def __init__(
        self, scheduler: Scheduler, assignment: Assignment, timing: Timing
    ) -> None:
        self._scheduler, self._assignment, self._timing = scheduler, assignment, timing
        self._links = scheduler.links
        self._blobs = Blobs()
        with measure(timing, "sending"):
            self._message = passes.encode(
                assignment.pass_, scheduler.options, self._blobs
            )
            self._message.shared.extend(
                values.encode(v, self._blobs) for v in assignment.shared
            )
            shards = sharding.split(
                assignment.clients, assignment.shared, len(self._links)
            )
        # The largest go first, so that the small ones even out the end of the round.
        self._pending = [
            _Task(shard, self._links[position % len(self._links)])
            for position, shard in enumerate(sorted(shards, key=lambda s: -s.size))
        ]
        self._tasks = sorted(self._pending, key=lambda t: t.shard.clients[0].index)
        self._attempts: dict[Attempt, _Task] = {}
        self._news: queue.SimpleQueue[Attempt] = queue.SimpleQueue()
        self._paces: list[float] = []  # Seconds a byte, of the shards that are done.
        self._stranded_since: float | None = None
        self._stall = STALL_SECONDS
        self._watched = time.monotonic()

    def outputs(self) -> Generator[ShardOutput, None, None]:
        try:
            self._dispatch()
            for task in self._tasks:
                while task.output is None:
                    self._step()
                output, task.output = task.output, None
                yield output
        finally:
            for attempt in list(self._attempts):
                self._retire(attempt)

    def _step(self) -> None:
        if self._assignment.cancel.is_cancelled:
            raise errors.Cancelled("The computation was cancelled.")
        if self._links[0].closed.is_set():
            raise errors.Error("The cluster is closed.")
        computing = any(attempt.begun for attempt in self._attempts)
        try:
            with measure(self._timing, "computing" if computing else "sending"):
                attempt = self._news.get(timeout=_TICK_SECONDS)
            if attempt in self._attempts and attempt.outcome is not None:
                self._land(attempt, attempt.outcome)
        except queue.Empty:
            pass
        if (now := time.monotonic()) > self._watched + _TICK_SECONDS:
            self._watched = now
            self._watch(now)
            self._race_stragglers(now)
        self._dispatch()

    def _dispatch(self) -> None:
        """Deals shards in turn, so that no worker gets two before all have one."""
        launched = True
        while launched and self._pending:
            launched = False
            for link, attempts in self._loads():
                connection = link.connection
                if connection and (task := self._next_for(link, connection, attempts)):
                    self._pending.remove(task)
                    self._launch(task, link, connection)
                    launched = True

    def _loads(self) -> list[tuple[Link, list[Attempt]]]:
        loads: dict[Link, list[Attempt]] = {link: [] for link in self._links}
        for attempt in self._attempts:
            loads[attempt.link].append(attempt)
        return sorted(loads.items(), key=lambda load: len(load[1]))

    def _next_for(
        self, link: Link, connection: Connection, attempts: list[Attempt]
    ) -> _Task | None:
        if attempts:
            # A shard that has not begun is still fetching the shared values.
            if any(not f.begun or self._attempts[f].is_suspect for f in attempts):
                return None
            left = sum(len(f.shard.clients) - f.finished for f in attempts)
            send_ahead = len(attempts) == 1 and len(self._pending) > len(self._links)
            if left >= connection.description.slots and not send_ahead:
                return None
        possible = (
            task
            for task in self._pending
            if task.shard.owner in (None, link.endpoint.address)
            and not (task.is_suspect and attempts)
        )
        return min(possible, key=lambda task: task.home is not link, default=None)

    def _launch(self, task: _Task, link: Link, connection: Connection) -> None:
        with measure(self._timing, "sending"):
            message = pb.Shard(one_at_a_time=task.is_suspect)
            message.MergeFrom(self._message)
            for client in task.shard.clients:
                encoded = [values.encode(value, self._blobs) for value in client.values]
                message.clients.add(index=client.index, values=encoded)
            try:
                attempt = Attempt(
                    link, connection, task.shard, message, self._blobs, self._news.put
                )
            except ValueError:  # Another thread has just closed the channel.
                self._pending.append(task)
                return
        self._attempts[attempt] = task
        task.attempts.append(attempt)

    def _retire(self, attempt: Attempt) -> _Task:
        attempt.abandon()
        task = self._attempts.pop(attempt)
        task.attempts.remove(attempt)
        self._timing.bytes_sent += attempt.bytes_sent
        self._timing.bytes_received += attempt.bytes_received
        if attempt.accepted:
            self._stranded_since = None
        return task

    def _land(self, attempt: Attempt, outcome: ShardOutput | Exception) -> None:
        task = self._retire(attempt)
        attempt.outcome = None  # The attempt may outlive the need for a large output.
        if isinstance(outcome, ShardOutput):
            task.output = outcome
            self._paces.append((time.monotonic() - attempt.departed) / task.shard.size)
            for rival in list(task.attempts):
                self._retire(rival)
                # Otherwise a frozen worker would lose every race, and go unnoticed.
                rival.link.check(rival.connection, self._scheduler.silence)
        elif isinstance(outcome, Unreachable):
            attempt.link.lose(attempt.connection, outcome)
            self._retry(task, attempt)
        else:
            raise outcome

    def _retry(self, task: _Task, lost: Attempt) -> None:
        task.losses += lost.accepted
        if task.losses >= MAX_LOSSES:
            culprit = f"client {lost.current_client}" if lost.begun else task.shard
            raise errors.ComputationError(
                f"Gave up on {culprit}: {MAX_LOSSES} workers were lost while they ran "
                f"it, the last being {lost.link.endpoint}. It may crash them or use up "
                "their memory; see that worker's log."
            )
        if not task.attempts:
            self._pending.insert(0, task)

    def _race_stragglers(self, now: float) -> None:
        """Has an idle worker also try a shard that takes far longer than the rest."""
        if self._pending or not self._paces:
            return
        pace = statistics.median(self._paces)
        idle = (link for link, attempts in self._loads() if not attempts)
        for attempt, task in list(self._attempts.items()):
            expected = _STRAGGLER_SECONDS + 2 * pace * task.shard.size
            alone = len(task.attempts) == 1 and not (task.losses or task.shard.owner)
            if alone and now - attempt.departed > expected:
                for link in idle:
                    if connection := link.connection:
                        self._launch(task, link, connection)
                        break

    def _watch(self, now: float) -> None:
        silence, timeout = self._scheduler.silence, self._scheduler.timeout
        for attempt in list(self._attempts):
            if attempt.outcome is None and now - attempt.heard > silence:
                self._land(attempt, Unreachable(f"silent for {silence:g} s"))

        if self._attempts:
            latest = max(self._attempts, key=lambda attempt: attempt.advanced)
            if now - latest.advanced > self._stall:
                _log.warning(
                    "No client has finished for %.0f s. Waiting for client %d on %s.",
                    now - latest.advanced,
                    latest.current_client,
                    latest.link.endpoint,
                )
                self._stall *= 2
        elif self._pending:
            self._stranded_since = self._stranded_since or now
            if now - self._stranded_since > timeout:
                raise self._stranded(self._pending[0])

    def _stranded(self, task: _Task) -> errors.Error:
        owner, waited = task.shard.owner, f"{self._scheduler.timeout:g} s"
        absent = [
            link for link in self._links if owner in (None, link.endpoint.address)
        ]
        message = f"No worker came back within {waited} to run {task.shard}"
        if owner:
            message += f", whose data only {owner} holds"
        elif task.losses > 1:
            message += f", which was running on {task.losses} of the workers lost"
        return errors.Error(f"{message}:\n{links.report(absent)}")
