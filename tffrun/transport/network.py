"""The one thread on which a driver talks to all its workers, or a site to its driver.

With a thread for each call, waking them cost a driver more than the bytes did.
"""

import asyncio
import concurrent.futures
import functools
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

_T = TypeVar("_T")

_NAME = "tffrun-network"
_starting = threading.RLock()
_tasks: set[concurrent.futures.Future[Any]] = set()  # A loop does not keep its own.


def start(work: Coroutine[Any, Any, _T]) -> concurrent.futures.Future[_T]:
    """Runs `work` on the thread. Any thread may call this, and cancel the future."""
    with _starting:
        loop = _loop()
    future = asyncio.run_coroutine_threadsafe(work, loop)
    _tasks.add(future)
    future.add_done_callback(_tasks.discard)
    return future


def finish(work: Coroutine[Any, Any, Any]) -> None:
    """Waits for `work`, unless this is the thread, where garbage may be collected."""
    future = start(work)
    if threading.current_thread().name != _NAME:
        future.result()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=_NAME, daemon=True).start()
    return loop
