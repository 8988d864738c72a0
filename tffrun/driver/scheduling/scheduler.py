"""Hands shards to free workers, again if need be, and yields them as they end.

Workers hold nothing but caches, so any attempt at a shard gives the same output.
The first to arrive counts, and any other is dropped: each client counts once.
"""

import dataclasses
import functools
import logging
import queue
import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any

from tffrun import errors
from tffrun.driver import masked_sums, outlook
from tffrun.driver.asking import Patience
from tffrun.driver.assignment import Assignment
from tffrun.driver.masked_sums import MaskedSum
from tffrun.driver.scheduling import sharding
from tffrun.driver.scheduling.attempt import Attempt
from tffrun.driver.scheduling.board import MAX_LOSSES, Board, Deal, Task
from tffrun.driver.scheduling.requests import Named, Requests
from tffrun.driver.scheduling.watchdog import Watchdog
from tffrun.driver.timing import Timing, measure, note_engine, note_spent
from tffrun.plan.clients import ShardOutput
from tffrun.plan.passes import Choice, Options
from tffrun.privacy.fixed_point import Layout
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.connection import Unreachable
from tffrun.transport.links import Link

_TICK_SECONDS = 0.05

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Scheduler:
    """The interpreter's backend for a cluster.

    Attributes:
        warned: The passes that have fallen back, and from what.
        steps: Of the passes whose masked sums needed others than the usual ones.
    """

    links: Sequence[Link]
    options: Options
    patience: Patience
    warned: set[tuple[object, str]] = dataclasses.field(default_factory=set)
    named: Named = dataclasses.field(default_factory=Named)
    steps: dict[object, list[int]] = dataclasses.field(default_factory=dict)

    def __call__(
        self, assignment: Assignment, timing: Timing
    ) -> Generator[ShardOutput, None, None]:
        if sites := self._masking_sites(assignment):
            work = functools.partial(self._masked, assignment, timing, sites)
            yield from masked_sums.until_summed(work)
        else:
            yield from _Dispatcher(self, assignment, timing).outputs()

    def _masking_sites(self, assignment: Assignment) -> list[Link]:
        if not assignment.sums:
            return []
        owners = {sharding.owner(c, assignment.shared) for c in assignment.clients}
        sites = masked_sums.guarded(self.links, owners)
        if assignment.is_secure and len(sites) < len(owners - {None}):
            raise errors.Error(
                "A secure sum needs clients at two or more sites, all of them guarded, "
                f"and these are at {', '.join(sorted(filter(None, owners)))}. To "
                "compute the same values in the clear, pass simulate_secure_sums=True."
            )
        return sites

    def _masked(
        self, assignment: Assignment, timing: Timing, sites: list[Link], round_: bytes
    ) -> list[ShardOutput]:
        """Sites return 0 for their sums. The first of them is given the sum of all."""
        masking = {
            link: pb.Masking(
                site=link.endpoint.address, round=round_, totals=assignment.sums
            )
            for link in sites
        }
        dispatcher = _Dispatcher(self, assignment, timing, masking)
        outputs = sorted(dispatcher.outputs(), key=lambda output: output.position)
        offers = dict(output.offer for output in outputs if output.offer)
        first = next(output for output in outputs if output.offer)
        totals: list[Any] = list(first.totals)
        identity = assignment.pass_.identity, assignment.sums
        layout = Layout.of(
            [totals[at] for at in assignment.sums], self.steps.get(identity, ())
        )
        with measure(timing, "merging"):
            sums = MaskedSum(offers, self.patience, assignment.cancel, timing).add_up(
                layout, lambda better: self.steps.update({identity: better.steps})
            )
        for at, total in zip(assignment.sums, sums, strict=True):
            totals[at] = total
        outputs[first.position] = dataclasses.replace(first, totals=totals)
        return outputs


class _Dispatcher:
    """One pass in progress. Only the calling thread touches it."""

    def __init__(
        self,
        scheduler: Scheduler,
        assignment: Assignment,
        timing: Timing,
        masking: Mapping[Link, pb.Masking] | None = None,
    ) -> None:
        self._scheduler, self._assignment, self._timing = scheduler, assignment, timing
        links = list(scheduler.links)  # A site may join meanwhile.
        with measure(timing, "sending"):
            ahead = outlook.of(assignment, len(links))
            options = dataclasses.replace(scheduler.options, outlook=ahead)
            self._requests = Requests(
                assignment, options, scheduler.named, masking or {}
            )
            shards = sharding.split(
                assignment.clients,
                assignment.shared,
                len(links),
                in_any_order=assignment.is_in_any_order,
                vectorised=options.engine is not Choice.TENSORFLOW
                and all(link.has_gpu for link in links),
            )
        self._board = Board(shards, links)
        self._watchdog = Watchdog(self._board, scheduler.patience)
        self._news: queue.SimpleQueue[Attempt] = queue.SimpleQueue()
        self._watched = time.monotonic()
        self._completed: list[Task] = []  # Whose outputs are yet to be yielded.

    def outputs(self) -> Generator[ShardOutput, None, None]:
        positions = {task: at for at, task in enumerate(self._board.tasks)}
        compiled, whys = 0, [""] * len(positions)
        try:
            self._deal()
            for _ in positions:
                while not self._completed:
                    self._tick()
                task = self._completed.pop()
                output, task.output, at = task.output, None, positions[task]
                assert output
                compiled, whys[at] = compiled + output.compiled, output.why
                note_spent(self._timing, output.spent)
                yield dataclasses.replace(output, position=at, count=len(positions))
            why = next(filter(None, whys), "")
            verdict = self._scheduler.options.verdict(
                compiled, len(self._assignment.clients), why
            )
            note_engine(self._timing, *verdict, self._assignment.reads_datasets)
        finally:
            for attempt in list(self._board.attempts):
                self._retire(attempt)

    def _tick(self) -> None:
        board = self._board
        self._assignment.cancel.check()
        if board.links[0].closed.is_set():
            raise errors.Error("The cluster is closed.")
        computing = any(attempt.begun for attempt in board.attempts)
        try:
            with measure(self._timing, "computing" if computing else "sending"):
                attempt = self._news.get(timeout=_TICK_SECONDS)
            if attempt in board.attempts and attempt.outcome is not None:
                self._conclude(attempt, attempt.outcome)
        except queue.Empty:
            pass
        if (now := time.monotonic()) > self._watched + _TICK_SECONDS:
            self._watched = now
            for attempt in self._watchdog.silent(now):
                problem = Unreachable(
                    f"silent for {self._scheduler.patience.silence:g} s"
                )
                self._conclude(attempt, problem)
            self._watchdog.check(now)
            self._launch(board.races(now))
        if not self._scheduler.patience.waits_for_sites:
            self._watchdog.check_sites()
        self._deal()

    def _deal(self) -> None:
        """Goes round the workers, so that none gets two shards before all have one."""
        while self._launch(self._board.deals(time.monotonic())):
            pass

    def _launch(self, deals: Iterable[Deal]) -> bool:
        launched = False
        for task, link, connection in deals:
            with measure(self._timing, "sending"):
                shard, blobs = task.shard, self._requests.blobs
                request = self._requests.write(
                    shard, link, one_at_a_time=task.is_suspect
                )
                attempt = Attempt(
                    link, connection, shard, request, blobs, self._news.put
                )
            self._board.begin(task, attempt)
            launched = True
        return launched

    def _retire(self, attempt: Attempt) -> Task:
        attempt.abandon()
        self._timing.bytes_sent += attempt.bytes_sent
        self._timing.bytes_received += attempt.bytes_received
        return self._board.end(attempt)

    def _conclude(self, attempt: Attempt, outcome: ShardOutput | Exception) -> None:
        task, now = self._retire(attempt), time.monotonic()
        attempt.outcome = None  # The attempt may outlive the need for a large output.
        if isinstance(outcome, errors.Full):
            self._board.mark_full(attempt.link, now)
            self._watchdog.turned_away(attempt, str(outcome), now)
            return self._board.put_back(task)
        if attempt.accepted:
            self._watchdog.heard_from_a_worker()
        if isinstance(outcome, Unreachable):
            attempt.link.lose(attempt.connection, outcome)
            return self._retry(task, attempt)
        if isinstance(outcome, Exception):
            raise outcome
        self._board.complete(task, outcome, now - attempt.started)
        self._completed.append(task)
        self._warn_once(outcome.fallbacks, attempt.link)
        for rival in list(task.attempts):
            self._retire(rival)
            # Otherwise a frozen worker would lose every race, and go unnoticed.
            rival.link.check(rival.connection, self._scheduler.patience.silence)

    def _retry(self, task: Task, lost: Attempt) -> None:
        task.losses += lost.accepted
        if task.losses >= MAX_LOSSES:
            culprit = f"client {lost.current_client}" if lost.begun else task.shard
            raise errors.ComputationError(
                f"Gave up on {culprit}: {MAX_LOSSES} workers were lost while they ran "
                f"it, the last being {lost.link.endpoint}. It may crash them or use up "
                "their memory; see that worker's log."
            )
        self._board.put_back(task)

    def _warn_once(self, fallbacks: Sequence[str], link: Link) -> None:
        for warning in fallbacks:
            what = self._assignment.pass_.identity, warning.partition(":")[0]
            if what not in self._scheduler.warned:
                self._scheduler.warned.add(what)
                _log.warning("%s (on the worker %s)", warning, link.endpoint)
