"""Routes TFF's own `ExecutorGroup` service to the adapter, which loads on first use."""

import functools
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import grpc

from tffrun import errors, startup
from tffrun_worker.server import Method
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


def methods(worker: Worker) -> dict[str, Method]:
    lock = threading.Lock()

    @functools.cache
    def load() -> "ExecutorGroup":
        startup.require_driver_python()
        from tffrun_worker.executor_group import ExecutorGroup

        return ExecutorGroup(worker)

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
