"""Routes TFF's own `ExecutorGroup` service to the adapter, which loads on first use."""

import functools
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import grpc

from tffrun import errors
from tffrun_worker.calls import Method
from tffrun_worker.worker import Worker

if TYPE_CHECKING:
    from tffrun_worker.executor_group import ExecutorGroup

_SERVICE = "/tensorflow_federated.v0.ExecutorGroup/"
_METHODS = (
    "GetExecutor",
    "CreateValue",
    "CreateCall",
    "CreateStruct",
    "CreateSelection",
    "Compute",
    "Dispose",
    "DisposeExecutor",
)

# gRPC does not say when a client has gone. One that was only idle is told that its
# executor is unknown, upon which TFF makes a new one and tries again.
IDLE_SECONDS = 600.0


def methods(worker: Worker, idle_seconds: float = IDLE_SECONDS) -> dict[str, Method]:
    lock = threading.Lock()

    @functools.cache
    def load() -> "ExecutorGroup":
        from tffrun_worker.executor_group import ExecutorGroup

        return ExecutorGroup(worker, idle_seconds)

    def handle(
        name: str, requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        try:
            with lock:
                group = load()
        except (ImportError, errors.Error) as error:
            context.abort(
                grpc.StatusCode.UNIMPLEMENTED,
                "TFF's RemoteExecutor needs TFF on the worker, and it cannot load "
                f"here. tffrun.connect does without. {error}",
            )
        yield group.handle(name, next(requests, b""), context)

    return {_SERVICE + name: functools.partial(handle, name) for name in _METHODS}
