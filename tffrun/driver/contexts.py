"""The contexts in which TFF invokes computations."""

import asyncio
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import tensorflow_federated as tff

from tffrun.compiler.tff_private import tensorflow_computation
from tffrun.driver.executor import Executor, ExecutorFactory


class _ForOneCall(tff.framework.ExecutorFactory):
    """A context computes a call's result once, and keeps nothing of its executor."""

    def __init__(self, factory: ExecutorFactory) -> None:
        self._factory = factory

    def create_executor(self, cardinalities: Mapping[Any, int]) -> Executor:
        return self._factory.create_executor(cardinalities, computes_once=True)

    def clean_up_executor(self, cardinalities: Mapping[Any, int]) -> None:
        self._factory.clean_up_executor(cardinalities)


def async_context(factory: ExecutorFactory) -> tff.framework.AsyncExecutionContext:
    return tff.framework.AsyncExecutionContext(
        _ForOneCall(factory),
        transform_args=tensorflow_computation.transform_args,
        transform_result=tensorflow_computation.transform_result,
    )


class SyncContext(tff.framework.SyncExecutionContext):
    """Like TFF's own, but an interrupted call also stops its work.

    Its event loop has a thread of its own, so the caller may be running another.
    """

    def __init__(self, factory: ExecutorFactory) -> None:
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
