"""The port on which a worker takes drivers' calls."""

import functools
import logging
import threading
from collections.abc import Generator, Iterator
from typing import Any

import grpc
from grpc_health.v1 import health

from tffrun import errors
from tffrun.transport import service, version
from tffrun_worker import access
from tffrun_worker.calls import MAX_CALLS, Calls
from tffrun_worker.guard.audit import AuditLog
from tffrun_worker.stand_in import Aborted, Deferred
from tffrun_worker.visits import Visits

# Each holds one of the spare threads, and health checks need some too.
_MAX_WAITING_REFUSALS = MAX_CALLS * 3 // 4

_log = logging.getLogger(__name__)


class Server(Calls, grpc.GenericRpcHandler):
    """Checks each caller. gRPC's threads run the calls.

    Every method is registered as a stream of requests, because only then does the
    handler see its caller before a message is read.
    """

    def __init__(
        self,
        host: str,
        port: int,
        policy: access.Access,
        tls: grpc.ServerCredentials | None,
        max_message_bytes: int,
        visits: Visits | None = None,
        audit: AuditLog | None = None,
    ) -> None:
        super().__init__(audit)
        self._waiting_refusals = threading.Semaphore(_MAX_WAITING_REFUSALS)
        self._policy, self._visits = policy, visits
        limit = "grpc.max_receive_message_length", max_message_bytes
        self.port = self.open_port(host, port, tls, [self], [limit])

    def service(self, details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler | None:
        name = details.method
        if name.startswith(f"/{health.SERVICE_NAME}/"):
            return None
        answer = self._answer_driver if name in service.METHODS else self.answer
        return grpc.stream_stream_rpc_method_handler(functools.partial(answer, name))

    def check_caller(self, name: str, context: grpc.ServicerContext) -> None:
        if refusal := self._objection(name, context):
            context.abort(*refusal)
        if self._visits and self.is_serving:  # A waiting driver calls again and again.
            self._visits.note(context)

    def _objection(
        self, name: str, context: grpc.ServicerContext
    ) -> access.Refusal | None:
        if refusal := self._policy.objection(context):
            return refusal
        if name in service.METHODS and (reason := version.objection(context, "driver")):
            return grpc.StatusCode.FAILED_PRECONDITION, f"{reason}."
        return None

    def _answer_driver(
        self, name: str, requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> Generator[bytes, None, None]:
        """Holds a refusal back until the driver has written all. See protocol.proto."""
        deferred: Any = Deferred(context)
        try:
            yield from self.answer(name, requests, deferred)
            return
        except Aborted as aborted:
            refusal = aborted.args
        except grpc.RpcError:  # The driver has gone.
            raise
        except Exception as error:
            _log.exception("A call failed.")
            refusal = grpc.StatusCode.UNKNOWN, errors.describe(error)
        is_welcome = self._objection(name, context) is None
        if is_welcome and self._waiting_refusals.acquire(blocking=False):
            try:
                yield service.REFUSING
                for _ in requests:
                    pass
            finally:
                self._waiting_refusals.release()
        context.abort(*refusal)
