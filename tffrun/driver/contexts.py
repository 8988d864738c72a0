"""The contexts in which TFF invokes computations."""

import asyncio
import threading
import weakref
from typing import Any

import tensorflow_federated as tff

from tffrun.compiler.tff_private import tensorflow_computation


def async_context(
    factory: tff.framework.ExecutorFactory,
) -> tff.framework.AsyncExecutionContext:
    return tff.framework.AsyncExecutionContext(
        factory,
        transform_args=tensorflow_computation.transform_args,
        transform_result=tensorflow_computation.transform_result,
    )


class SyncContext(tff.framework.SyncExecutionContext):
    """Like TFF's own, but an interrupted call also stops its work.

    Its event loop has a thread of its own, so the caller may be running another.
    """

    def __init__(self, factory: tff.framework.ExecutorFactory) -> None:
        self._executor_factory = factory
        self._async_context = async_context(factory)
        self._loop = loop = asyncio.new_event_loop()
        threading.Thread(
            target=_serve, args=[loop], name="tffrun-context", daemon=True
        ).start()
        weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)

    def invoke(self, comp: tff.Computation, arg: Any) -> Any:
        invocation = self._async_context.invoke(comp, arg)
        running = asyncio.run_coroutine_threadsafe(invocation, self._loop)
        try:
            return running.result()
        finally:
            running.cancel()


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()
