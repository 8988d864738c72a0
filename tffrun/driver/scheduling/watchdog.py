"""Notices when a pass makes no progress, and says why."""

import logging

from tffrun import errors
from tffrun.driver.asking import Patience
from tffrun.driver.scheduling.attempt import Attempt
from tffrun.driver.scheduling.board import Board, Task
from tffrun.transport import links

STALL_SECONDS = 60.0

_log = logging.getLogger(__name__)


class Watchdog:
    """Only the thread that runs the pass touches it."""

    def __init__(self, board: Board, patience: Patience) -> None:
        self._board = board
        self._timeout, self._silence = patience.timeout, patience.silence
        self._stall = STALL_SECONDS
        self._stranded_since: float | None = None
        self._full_since: float | None = None

    def heard_from_a_worker(self) -> None:
        self._stranded_since = self._full_since = None

    def turned_away(self, attempt: Attempt, reason: str, now: float) -> None:
        """A full worker is alive, so it is waited for as a long client is."""
        self._stranded_since, self._full_since = None, self._full_since or now
        if (waited := now - self._full_since) > self._stall:
            self._warn(waited, f"room on {attempt.link.endpoint}: {reason}")

    def silent(self, now: float) -> list[Attempt]:
        return [
            attempt
            for attempt in self._board.attempts
            if attempt.outcome is None and now - attempt.heard > self._silence
        ]

    def check(self, now: float) -> None:
        """Warns of a stall, and raises once no worker has been there for too long."""
        board = self._board
        if board.attempts:
            latest = max(board.attempts, key=lambda attempt: attempt.advanced)
            if (waited := now - latest.advanced) > self._stall:
                client, worker = latest.current_client, latest.link.endpoint
                self._warn(waited, f"client {client} on {worker}")
        elif board.pending and not board.awaits_room:
            self._stranded_since = self._stranded_since or now
            if now - self._stranded_since > self._timeout:
                raise self._stranded(board.pending[0])

    def check_sites(self) -> None:
        """Raises if a waiting shard has its records on a worker that is down."""
        owners = {task.shard.owner for task in self._board.pending}
        for link in self._board.links:
            if link.endpoint.address in owners and not link.connection:
                raise errors.SiteLost(
                    f"The site {link.endpoint} is not there: {link.problem}",
                    link.endpoint.address,
                )

    def _warn(self, waited: float, awaited: str) -> None:
        _log.warning(
            "No client has finished for %.0f s. Waiting for %s.", waited, awaited
        )
        self._stall *= 2

    def _stranded(self, task: Task) -> errors.Error:
        message = f"No worker came back within {self._timeout:g} s to run {task.shard}"
        if task.shard.owner:
            message += f", whose data only {task.shard.owner} holds"
        elif task.losses > 1:
            message += f", which was running on {task.losses} of the workers lost"
        absent = filter(task.can_run_on, self._board.links)
        return errors.Error(f"{message}:\n{links.report(absent)}")
