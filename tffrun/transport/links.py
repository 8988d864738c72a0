"""Knows which workers are up, and keeps trying those that are not."""

import dataclasses
import logging
import threading
import time
from collections.abc import Iterable, Sequence

from tffrun import errors
from tffrun.transport.connection import Connection, Unreachable
from tffrun.transport.endpoint import Endpoint

PROBE_SECONDS = 5.0
_RETRY_SECONDS = 0.2
_QUIET_SECONDS = 5.0

_log = logging.getLogger(__name__)


class Link:
    """One worker. Any thread may use it, and it has a thread while it is down.

    Attributes:
        connection: None while the worker is down.
        problem: What last went wrong.
        has_gpu: Whether it had one, or a stand-in for one, when it was last up.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.connection: Connection | None = None
        self.problem = Unreachable("no answer yet")
        self.has_gpu = False
        self.closed = threading.Event()
        self._lock = threading.Lock()
        self._checking = threading.Lock()
        self._probe_in_background(None)

    def lose(self, connection: Connection, problem: Unreachable) -> None:
        """Takes the worker out of use, unless `connection` is replaced already."""
        with self._lock:
            if connection is not self.connection:
                return
            self.connection, self.problem = None, problem
        _log.warning(
            "Lost the worker %s: %s. Its unfinished clients will run again.",
            self.endpoint,
            problem,
        )
        self._probe_in_background(connection)

    def check(self, connection: Connection, timeout: float) -> None:
        """Asks in the background whether the worker is only slow, or is lost."""

        def ask() -> None:
            try:
                connection.describe(timeout)
            except Unreachable as problem:
                if not problem.is_full:
                    self.lose(connection, problem)
            finally:
                self._checking.release()

        if self._checking.acquire(blocking=False):
            threading.Thread(target=ask, name="tffrun-check", daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self.closed.set()
            connection, self.connection = self.connection, None
        if connection:
            connection.close()

    def _probe_in_background(self, lost: Connection | None) -> None:
        threading.Thread(
            target=self._probe, args=[lost], name="tffrun-probe", daemon=True
        ).start()

    def _probe(self, lost: Connection | None) -> None:
        if lost:
            lost.close(is_lost=True)
            self.closed.wait(_RETRY_SECONDS)
        while not self.closed.is_set():
            try:
                if relocate := self.endpoint.relocate:
                    self.endpoint = dataclasses.replace(
                        self.endpoint, address=relocate()
                    )
                connection = Connection(self.endpoint, PROBE_SECONDS)
            except Unreachable as problem:
                self.problem = problem
                self.closed.wait(_RETRY_SECONDS)
                continue
            devices = connection.description.devices
            self.has_gpu = any(not name.startswith("CPU") for name in devices)
            with self._lock:
                self.connection = connection
            if self.closed.is_set():
                self.close()
            elif lost:
                _log.info("The worker %s is back.", self.endpoint)
            return


def wait_for_all(links: Sequence[Link], timeout: float) -> None:
    """Returns once every worker is up, or raises with what was seen of the rest."""
    start, announced = time.monotonic(), False
    while missing := [link for link in links if link.connection is None]:
        waited = time.monotonic() - start
        if refusing := [link for link in missing if link.problem.is_final]:
            raise errors.Error(f"Cannot use these workers:\n{report(refusing)}")
        if waited > timeout:
            raise errors.Error(
                f"These workers did not come up in {timeout:g} s:\n{report(missing)}"
            )
        if waited > _QUIET_SECONDS and not announced:
            _log.warning("Waiting up to %g s for:\n%s", timeout, report(missing))
            announced = True
        time.sleep(0.01)


def report(links: Iterable[Link]) -> str:
    return "\n".join(f"  {link.endpoint}: {link.problem}" for link in links)
