"""Says when a driver comes to a worker's port, and when it goes."""

import logging
import threading
import time

import grpc
import psutil

from tffrun.transport import ports
from tffrun_worker.access import Caller

_LOOK_SECONDS = 2.0

_log = logging.getLogger(__name__)


class Visits:
    """A visit is a connection that has made a call. Any thread may use it.

    gRPC does not say when one ends, so a thread asks the system while there are any.
    """

    def __init__(self) -> None:
        self._callers: dict[tuple[str, str], Caller] = {}  # By host and port.
        self._lock = threading.Lock()

    def note(self, context: grpc.ServicerContext, caller: Caller) -> None:
        peer = ports.split_peer(context.peer())
        with self._lock:
            if peer in self._callers:
                return
            if not self._callers:
                threading.Thread(
                    target=self._watch, name="tffrun-visits", daemon=True
                ).start()
            self._callers[peer] = caller
        _log.info("The driver at %s came.", caller)

    def _watch(self) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            with self._lock:
                known = set(self._callers)
            gone = known - _peers()
            with self._lock:
                for peer in gone:
                    _log.info("The driver at %s went.", self._callers.pop(peer))
                if not self._callers:
                    return


def _peers() -> set[tuple[str, str]]:
    return {
        (each.raddr.ip.removeprefix("::ffff:"), str(each.raddr.port))
        for each in psutil.Process().net_connections("tcp")
        if each.raddr and each.status == psutil.CONN_ESTABLISHED
    }
