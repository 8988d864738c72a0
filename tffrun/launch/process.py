"""A worker in a child process, which is restarted if it dies."""

import logging
import os
import re
import subprocess
import sys
import threading
from collections.abc import Sequence

from tffrun import errors
from tffrun.transport.credential_files import TOKEN_VARIABLE

_READY = re.compile(r"tffrun-worker ready on (.+) \(")

_log = logging.getLogger(__name__)


class WorkerProcess:
    """Starts at once, and ends with this process even if that is killed.

    Any thread may use it. A thread of its own waits on the child.

    Args:
        token: With one, the worker opens a port. Without, `flags` must name a socket.
    """

    def __init__(self, flags: Sequence[str], token: str | None = None) -> None:
        self._flags = flags
        self._environment = {**os.environ, TOKEN_VARIABLE: token or ""}
        self._environment.pop("TF_CONFIG", None)
        self._address, self._has_port = "", token is not None
        self._settled = threading.Event()
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self.process = self._spawn()
        threading.Thread(
            target=self._supervise, name="tffrun-child", daemon=True
        ).start()

    def address(self, timeout: float) -> str:
        """Waits until the worker first serves. A restart keeps the address."""
        if not self._settled.wait(timeout):
            raise errors.Error(f"A worker did not start within {timeout:g} s.")
        if not self._address:
            raise errors.Error("A worker could not start. Its own message is above.")
        return self._address

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
        self.process.kill()  # It holds nothing but caches.
        self.process.wait()

    def _spawn(self) -> subprocess.Popen[str]:
        # -P keeps the user's files, such as a `random.py`, off the worker's path.
        command = [
            sys.executable,
            "-P",
            "-m",
            "tffrun_worker",
            f"--parent={os.getpid()}",
        ]
        if self._has_port:
            command.append(f"--port={self._address.rpartition(':')[2] or 0}")
        return subprocess.Popen(
            [*command, *self._flags],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            env=self._environment,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C ends a computation, not the cluster.
        )

    def _supervise(self) -> None:
        while True:
            served = self._relay_output()
            self._settled.set()
            if not self._address or self._stopped.wait(0 if served else 1):
                return
            with self._lock:
                if self._stopped.is_set():
                    return
                _log.info("Restarting the worker on %s.", self._address)
                self.process = self._spawn()

    def _relay_output(self) -> bool:
        """Returns when the child has ended, and says whether it ever served."""
        served = False
        with self.process as child:
            for line in child.stdout or ():
                if not served and (ready := _READY.match(line)):
                    self._address, served = ready[1], True
                    self._settled.set()
                else:
                    print(line, end="")
        return served
