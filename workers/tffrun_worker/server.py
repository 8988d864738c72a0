"""The port on which a worker takes drivers' calls."""

import functools

import grpc
from grpc_health.v1 import health

from tffrun.transport import service
from tffrun_worker import access
from tffrun_worker.calls import Calls
from tffrun_worker.guard.audit import AuditLog
from tffrun_worker.visits import Visits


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
        self._policy, self._visits = policy, visits
        limit = "grpc.max_receive_message_length", max_message_bytes
        self.port = self.open_port(host, port, tls, [self], [limit])

    def service(self, details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler | None:
        name = details.method
        if name.startswith(f"/{health.SERVICE_NAME}/"):
            return None
        return grpc.stream_stream_rpc_method_handler(
            functools.partial(self.answer, name)
        )

    def check_caller(self, name: str, context: grpc.ServicerContext) -> None:
        self._policy.check(context)
        if name in service.METHODS:
            access.check_version(context)
        if self._visits and self.is_serving:  # A waiting driver calls again and again.
            self._visits.note(context)
