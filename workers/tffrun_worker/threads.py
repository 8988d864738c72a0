"""The threads on which a worker runs calls."""

import collections
import concurrent.futures
import functools
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

IDLE_SECONDS = 30.0

_T = TypeVar("_T")
_Task = Callable[[], None]


class CallThreads(concurrent.futures.Executor):
    """A pool that starts a thread only if all that it has are busy.

    On Python 3.12, `ThreadPoolExecutor` loses count of an idle thread whenever one
    that has just finished takes the new task first. Under a steady load it then grows
    to its limit. Here a task goes to one thread by name: the last to become idle. So
    those that a burst of calls has left are not used again, and end.

    Any thread may use it.
    """

    def __init__(self, limit: int, name: str) -> None:
        self._limit, self._name = limit, name
        self._count = 0
        self._idle: list[queue.SimpleQueue[_Task]] = []  # The inbox of each.
        self._backlog: collections.deque[_Task] = collections.deque()
        self._lock = threading.Lock()

    def submit(
        self, function: Callable[..., _T], /, *arguments: Any, **keywords: Any
    ) -> concurrent.futures.Future[_T]:
        future: concurrent.futures.Future[_T] = concurrent.futures.Future()
        call = functools.partial(function, *arguments, **keywords)
        task = functools.partial(_run, call, future)
        with self._lock:
            if self._idle:
                self._idle.pop().put(task)
            elif self._count < self._limit:
                self._start().put(task)
            else:
                self._backlog.append(task)
        return future

    def _start(self) -> queue.SimpleQueue[_Task]:
        inbox: queue.SimpleQueue[_Task] = queue.SimpleQueue()
        threading.Thread(
            target=self._serve, args=[inbox], name=self._name, daemon=True
        ).start()
        self._count += 1
        return inbox

    def _serve(self, inbox: queue.SimpleQueue[_Task]) -> None:
        while True:
            try:
                inbox.get(timeout=IDLE_SECONDS)()
            except queue.Empty:
                with self._lock:
                    if inbox in self._idle:  # Otherwise a task has just come.
                        self._idle.remove(inbox)
                        self._count -= 1
                        return
                continue
            with self._lock:
                if self._backlog:
                    inbox.put(self._backlog.popleft())
                else:
                    self._idle.append(inbox)


def _run(call: Callable[[], _T], future: concurrent.futures.Future[_T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
