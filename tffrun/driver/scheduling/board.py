"""Where each shard of a pass stands, and which worker should get which next."""

import dataclasses
import random
import statistics
from collections.abc import Iterator, Sequence

from tffrun.driver.scheduling.attempt import Attempt
from tffrun.driver.scheduling.sharding import Shard
from tffrun.plan.clients import ShardOutput
from tffrun.transport.connection import Connection
from tffrun.transport.links import Link

MAX_LOSSES = 3  # Workers that one shard may take down.
STRAGGLER_SECONDS = 0.5
_FULL_SECONDS = 0.2  # At most, before a full worker is asked again.


@dataclasses.dataclass(eq=False)
class Task:
    """A shard, and the attempts at it."""

    shard: Shard
    home: Link  # Where its data is likely to be cached.
    attempts: list[Attempt] = dataclasses.field(default_factory=list)
    losses: int = 0
    output: ShardOutput | None = None

    @property
    def is_suspect(self) -> bool:
        """Whether to run it alone, client by client, to learn which one is fatal."""
        return self.losses >= MAX_LOSSES - 1

    def can_run_on(self, link: Link) -> bool:
        return self.shard.owner in (None, link.endpoint.address)


Deal = tuple[Task, Link, Connection]


class Board:
    """Only the thread that runs the pass touches it.

    Attributes:
        tasks: In the order in which they are merged.
        pending: Those that no worker is running, in the order to deal them.
        attempts: Those in progress.
    """

    def __init__(self, shards: Sequence[Shard], links: Sequence[Link]) -> None:
        self.links = links
        # The largest go first, so that the small ones even out the end of the round.
        self.pending = [
            Task(
                shard,
                links[position % len(links) if shard.home is None else shard.home],
            )
            for position, shard in enumerate(sorted(shards, key=lambda s: -s.size))
        ]
        self.tasks = sorted(self.pending, key=lambda task: task.shard.clients[0].index)
        self.attempts: dict[Attempt, Task] = {}
        self._paces: list[float] = []  # Seconds a byte, of the shards that are done.
        self._full_until: dict[Link, float] = {}

    def begin(self, task: Task, attempt: Attempt) -> None:
        if task in self.pending:
            self.pending.remove(task)
        self.attempts[attempt] = task
        task.attempts.append(attempt)

    def end(self, attempt: Attempt) -> Task:
        task = self.attempts.pop(attempt)
        task.attempts.remove(attempt)
        return task

    def complete(self, task: Task, output: ShardOutput, seconds: float) -> None:
        task.output = output
        self._paces.append(seconds / task.shard.size)

    def put_back(self, task: Task) -> None:
        if not task.attempts:
            self.pending.insert(0, task)

    def mark_full(self, link: Link, now: float) -> None:
        """Gives it one shard at a time. The pause varies, so drivers take turns."""
        self._full_until[link] = now + random.SystemRandom().uniform(0, _FULL_SECONDS)

    @property
    def awaits_room(self) -> bool:
        """Whether what is pending could run on a worker that is up, but was full."""
        return any(
            link.connection and task.can_run_on(link)
            for link in self._full_until
            for task in self.pending
        )

    def deals(self, now: float) -> Iterator[Deal]:
        """Offers each worker one shard, the least busy first."""
        for link, attempts in self._loads() if self.pending else ():
            connection = link.connection
            if connection and self._has_room(link, connection, attempts, now):
                possible = (
                    task
                    for task in self.pending
                    if task.can_run_on(link) and not (task.is_suspect and attempts)
                )
                if task := min(
                    possible, key=lambda t: t.home is not link, default=None
                ):
                    yield task, link, connection

    def races(self, now: float) -> Iterator[Deal]:
        """Offers an idle worker each shard that takes far longer than the rest."""
        if self.pending or not self._paces:
            return
        pace = statistics.median(self._paces)
        idle = (
            (link, connection)
            for link, attempts in self._loads()
            if not (attempts or link in self._full_until)
            and (connection := link.connection)
        )
        for attempt, task in list(self.attempts.items()):
            expected = STRAGGLER_SECONDS + 2 * pace * task.shard.size
            alone = len(task.attempts) == 1 and not (task.losses or task.shard.owner)
            if (
                alone
                and now - attempt.started > expected
                and (free := next(idle, None))
            ):
                yield task, *free

    def _loads(self) -> list[tuple[Link, list[Attempt]]]:
        loads: dict[Link, list[Attempt]] = {link: [] for link in self.links}
        for attempt in self.attempts:
            loads[attempt.link].append(attempt)
        return sorted(loads.items(), key=lambda load: len(load[1]))

    def _has_room(
        self, link: Link, connection: Connection, attempts: list[Attempt], now: float
    ) -> bool:
        if link in self._full_until:
            return not attempts and now >= self._full_until[link]
        # A shard that has not begun is still fetching the shared values.
        if any(not a.begun or self.attempts[a].is_suspect for a in attempts):
            return False
        left = sum(len(a.shard.clients) - a.finished for a in attempts)
        send_ahead = len(attempts) == 1 and len(self.pending) > len(self.links)
        return not attempts or left < connection.description.slots or send_ahead
