"""The port on which a worker takes drivers' calls."""

import functools
import logging
import threading
from collections.abc import Generator, Iterator
from typing import Any

import grpc
from grpc_health.v1 import health

from tffrun import errors
from tffrun.transport import knocks, ports, service, version
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.credentials import Unproven
from tffrun_worker.access import Access, Caller
from tffrun_worker.calls import MAX_CALLS, Calls, Refusal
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

    Args:
        host: Or the address of a Unix socket, which has no `port`.
    """

    def __init__(
        self,
        host: str,
        port: int,
        policy: Access,
        max_message_bytes: int,
        visits: Visits | None = None,
        audit: AuditLog | None = None,
    ) -> None:
        super().__init__(audit)
        self._waiting_refusals = threading.Semaphore(_MAX_WAITING_REFUSALS)
        self._policy, self._visits = policy, visits
        self._refusals = knocks.Refusals(policy.credentials, "worker")
        limit = "grpc.max_receive_message_length", max_message_bytes
        tls = policy.credentials.for_listening()
        self.port = self.open_port(host, port, tls, [self], [limit])

    def service(self, details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler | None:
        name = details.method
        if name.startswith(f"/{health.SERVICE_NAME}/"):
            return None
        if name == service.KNOCK:
            return grpc.unary_unary_rpc_method_handler(self._knock, pb.Card.FromString)
        answer = self._answer_driver if name in service.METHODS else self._answer_any
        return grpc.stream_stream_rpc_method_handler(functools.partial(answer, name))

    def _knock(self, card: pb.Card, context: grpc.ServicerContext) -> None:
        host = ports.split_peer(context.peer())[0]
        answer = knocks.REASON, self._refusals.answer(card, host)
        list(self.answer(service.KNOCK, iter(()), context, Caller.at(context), answer))

    def _greet(
        self, name: str, context: grpc.ServicerContext
    ) -> tuple[Caller, Refusal | None]:
        try:
            caller = self._policy.admit(context)
        except Unproven as unproven:
            host = ports.split_peer(context.peer())[0]
            self._refusals.note(host, str(unproven).rstrip("."))
            return Caller.at(context), (grpc.StatusCode.UNAUTHENTICATED, str(unproven))
        if name in service.METHODS and (reason := version.objection(context, "driver")):
            return caller, (grpc.StatusCode.FAILED_PRECONDITION, f"{reason}.")
        if self._visits and self.is_serving:  # A waiting driver calls again and again.
            self._visits.note(context, caller)
        return caller, None

    def _answer_any(
        self, name: str, requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> Generator[bytes, None, None]:
        return self.answer(name, requests, context, *self._greet(name, context))

    def _answer_driver(
        self, name: str, requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> Generator[bytes, None, None]:
        """Holds a refusal back until the driver has written all. See protocol.proto."""
        deferred: Any = Deferred(context)
        caller, objection = self._greet(name, context)
        try:
            yield from self.answer(name, requests, deferred, caller, objection)
            return
        except Aborted as aborted:
            refusal = aborted.args
        except grpc.RpcError:  # The driver has gone.
            raise
        except Exception as error:
            _log.exception("A call failed.")
            refusal = grpc.StatusCode.UNKNOWN, errors.describe(error)
        if not objection and self._waiting_refusals.acquire(blocking=False):
            try:
                yield service.REFUSING
                for _ in requests:
                    pass
            finally:
                self._waiting_refusals.release()
        context.abort(*refusal)
