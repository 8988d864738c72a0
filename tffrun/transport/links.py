"""Knows which workers are up, and keeps trying those that are not."""

import dataclasses
import logging
import math
import threading
import time
from collections.abc import Iterable, Sequence

from tffrun import errors
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.connection import Connection, Unreachable
from tffrun.transport.endpoint import Endpoint

PROBE_SECONDS = 5.0
_RETRY_SECONDS = 0.2
_QUIET_SECONDS = 5.0
# With a quorum there, how long the driver waits for one more before it begins.
LINGER_SECONDS = 15.0

_log = logging.getLogger(__name__)


class Link:
    """One worker. Any thread may use it, and it has a thread while it is down.

    Attributes:
        connection: None while the worker is down.
        problem: What last went wrong.
        has_gpu: Whether it had one, or a stand-in for one, when it was last up.
        is_guarded: Likewise.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.connection: Connection | None = None
        self.problem = Unreachable("no answer yet")
        self.has_gpu = self.is_guarded = False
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
        has_records = bool(connection.description.resident_clients)
        sequel = "" if has_records else " Its unfinished clients will run again."
        _log.warning("Lost the worker %s: %s.%s", self.endpoint, problem, sequel)
        self._probe_in_background(connection)

    def describe(self, connection: Connection, timeout: float) -> pb.Description | None:
        """Returns None if the worker is full, or is silent and so counts as lost."""
        try:
            return connection.describe(timeout)
        except Unreachable as problem:
            if not problem.is_full:
                self.lose(connection, problem)
            return None

    def check(self, connection: Connection, timeout: float) -> None:
        """Asks in the background whether the worker is only slow, or is lost."""

        def ask() -> None:
            try:
                self.describe(connection, timeout)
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
            self.is_guarded = connection.description.is_guarded
            with self._lock:
                self.connection = connection
            if self.closed.is_set():
                self.close()
            elif lost:
                _log.info("The worker %s is back.", self.endpoint)
            return


class Arrivals:
    """Tells when to begin without some workers. `quorum` is None if all are needed."""

    def __init__(self, quorum: int | None, timeout: float) -> None:
        self._quorum, self._count = quorum, 0
        self._last, self._deadline = time.monotonic(), time.monotonic() + timeout

    def are_enough(self, count: int) -> bool:
        if count > self._count:
            self._count, self._last = count, time.monotonic()
        is_time = time.monotonic() > min(self._last + LINGER_SECONDS, self._deadline)
        return is_time and count >= (self._quorum or math.inf)


def wait_for(links: Sequence[Link], timeout: float, quorum: int | None = None) -> None:
    """Returns once all or a quorum are up, or raises with what was seen of the rest."""
    arrivals, start, announced = Arrivals(quorum, timeout), time.monotonic(), False
    while missing := [link for link in links if link.connection is None]:
        waited = time.monotonic() - start
        refusing = [link for link in missing if link.problem.is_final]
        if len(links) - len(refusing) < (quorum or len(links)) and refusing:
            raise errors.Error(f"Cannot use these workers:\n{report(refusing)}")
        if arrivals.are_enough(len(links) - len(missing)):
            return _log.warning("Beginning without:\n%s", report(missing))
        if waited > timeout:
            raise errors.Error(
                f"These workers did not come up in {timeout:g} s:\n{report(missing)}"
            )
        if waited > _QUIET_SECONDS and not announced:
            _log.warning("Waiting up to %g s for:\n%s", timeout, report(missing))
            announced = True
        time.sleep(0.01)


def close(links: Iterable[Link]) -> None:
    for link in links:
        link.close()


def report(links: Iterable[Link]) -> str:
    return "\n".join(f"  {link.endpoint}: {link.problem}" for link in links)
