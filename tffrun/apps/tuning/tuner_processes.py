"""Tuners in child processes, which are replaced if they die and end with the parent."""

import contextlib
import importlib
import io
import multiprocessing.connection
import os
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any, NoReturn, Self

import cloudpickle

from tffrun import errors
from tffrun.launch import startup

_DISMISSAL_SECONDS = 5


class TunerProcesses:
    """Runs `work` in each of `size` processes. For one thread, which calls `tend`.

    `work` goes down a private pipe, by value where it is not importable, so that a
    script's or a notebook's own functions need no `__main__` guard.
    """

    def __init__(
        self,
        work: Callable[["Supervisor"], None],
        size: int,
        environment: Mapping[str, str],
    ) -> None:
        self._work = io.BytesIO()
        try:
            _Pickler(self._work).dump(work)
        except Exception as error:
            raise errors.Error(
                f"Cannot send the search to a tuner process: {error}. Make such "
                "objects inside the function or the hypermodel's build."
            ) from error
        self._environment = {**os.environ, **environment}
        self._size = size
        self._children: dict[Connection, subprocess.Popen[bytes]] = {}
        self._replaceable: set[Connection] = set()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            for _ in range(self._size):
                self._start()
            on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        for pipe in self._children:
            with contextlib.suppress(OSError):
                pipe.send("dismissed")
        for pipe, child in self._children.items():
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_DISMISSAL_SECONDS)
            child.kill()
            child.wait()
            pipe.close()

    def tend(self, timeout: float | None) -> bool:
        """Replaces the dead, and says whether any is still at work.

        Raises:
            tffrun.Error: What a child raised, or that it died before it began.
        """
        for pipe in self._ready(timeout):
            try:
                message = pipe.recv()
            except (EOFError, ConnectionResetError):
                self._bury(pipe)
                continue
            if isinstance(message, errors.Error):
                raise message
            if message == "replaceable":
                self._replaceable.add(pipe)
            else:
                self._children.pop(pipe).wait()
                pipe.close()
        return bool(self._children)

    def _ready(self, timeout: float | None) -> list[Connection]:
        ready = multiprocessing.connection.wait(self._children, timeout)
        return [pipe for pipe in self._children if pipe in ready]

    def _start(self) -> None:
        ours, theirs = multiprocessing.connection.Pipe()
        with theirs:
            self._children[ours] = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                env=self._environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the parent's to act on.
            )
        with contextlib.suppress(ConnectionError):  # `tend` finds that it died.
            ours.send((sys.path, self._work.getvalue()))

    def _bury(self, pipe: Connection) -> None:
        code = self._children.pop(pipe).wait()
        pipe.close()
        if pipe not in self._replaceable:
            raise errors.Error(
                f"A tuner process ended with code {code} before its first trial. Any "
                "message of its own is above."
            )
        self._start()


class Supervisor:
    """A child's view of its parent. Any thread may use it."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._lock = threading.Lock()
        self._stderr = os.dup(2)  # Loading TensorFlow redirects the original.

    def ask_for_replacement_if_lost(self) -> None:
        """A child that dies without having asked would do so again."""
        with self._lock, contextlib.suppress(OSError):
            self._pipe.send("replaceable")

    def exit_after(self, step: Callable[[], None]) -> NoReturn:
        """Ends the process at once, whatever its other threads are doing."""
        message: object
        try:
            step()
            message, code = "done", 0
        except errors.Error as error:
            message, code = errors.Error(str(error)), 1
        except BaseException:
            traceback.print_exc()
            message, code = errors.Error("A tuner failed, as is shown above."), 1
        with self._lock:
            try:
                self._pipe.send(message)
            except OSError:
                os.write(self._stderr, f"tffrun-tune: {message}\n".encode())
            else:
                sys.stdout.flush()
            finally:
                os._exit(code)

    def await_dismissal(self) -> None:
        try:
            self._pipe.recv()
        except (EOFError, OSError):
            raise errors.Error(
                "A tuner stops, because the process that started it has died. Run the "
                "same command again to resume."
            ) from None


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # `from tensorflow import keras` gives a lazy stand-in for the module.
        if isinstance(value, ModuleType) and type(value) is not ModuleType:
            return importlib.import_module, (value.__name__,)
        return super().reducer_override(value)


def _serve(pipe: Connection) -> None:
    sys.path[:], pickled = pipe.recv()
    supervisor = Supervisor(pipe)
    threading.Thread(
        target=supervisor.exit_after, args=[supervisor.await_dismissal], daemon=True
    ).start()

    def work() -> None:
        with startup.without_noise():  # A hypermodel brings TensorFlow with it.
            function = cloudpickle.loads(pickled)
        function(supervisor)

    supervisor.exit_after(work)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
