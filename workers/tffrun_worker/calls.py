"""What a worker does with a call, whichever side opened the link."""

import contextlib
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from tffrun.launch import tf_config
from tffrun.transport import ports
from tffrun_worker.access import Caller
from tffrun_worker.guard.audit import AuditLog
from tffrun_worker.threads import CallThreads

MAX_CALLS = 128

Method = Callable[[Iterator[bytes], grpc.ServicerContext], Iterator[bytes]]
Refusal = tuple[grpc.StatusCode, str]


class Calls:
    """Answers health checks from the start, and other calls once it has `serve`d.

    Any thread may use it. Each call runs on one of `threads`.
    """

    def __init__(self, audit: AuditLog | None = None) -> None:
        # The spare threads refuse calls over the limit, and answer health checks.
        self.threads = CallThreads(2 * MAX_CALLS, "tffrun-call")
        self._audit = audit
        self._methods: Mapping[str, Method] = {}
        self._refusal: str | None = "the worker is still starting"
        self._count = 0
        self._lock = threading.Lock()
        self._health = health.HealthServicer()
        self._health.set("", health_pb2.HealthCheckResponse.NOT_SERVING)
        self._servers: list[grpc.Server] = []

    def open_port(
        self,
        host: str,
        port: int,
        tls: grpc.ServerCredentials | None = None,
        handlers: Sequence[grpc.GenericRpcHandler] = (),
        options: Sequence[tuple[str, int]] = (),
    ) -> int:
        """Serves health checks and `handlers` there, and returns the port."""
        address = host
        if not host.startswith(ports.SOCKET):
            check_can_bind(host, port)
            address = tf_config.join_address(host or "::", port)
        server = grpc.server(self.threads, handlers, options=[*ports.OPTIONS, *options])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        port = ports.bind(server, address, tls)
        server.start()
        self._servers.append(server)
        return port

    def serve(self, methods: Mapping[str, Method]) -> None:
        self._methods, self._refusal = methods, None
        self._health.set("", health_pb2.HealthCheckResponse.SERVING)

    def check(self) -> None:
        """Raises if no more calls can come."""

    def drain(self) -> None:
        """Refuses new calls from now on."""
        self._refusal = "the worker is shutting down"
        self._health.enter_graceful_shutdown()

    @property
    def is_serving(self) -> bool:
        return self._refusal is None

    @property
    def is_idle(self) -> bool:
        return self._count == 0

    def stop(self) -> None:
        for server in self._servers:
            server.stop(grace=0.1).wait()

    def answer(
        self,
        name: str,
        requests: Iterator[bytes],
        context: grpc.ServicerContext,
        caller: Caller,
        objection: Refusal | None = None,
    ) -> Generator[bytes, None, None]:
        """Runs a call, or refuses it. Either way it goes into the audit log."""

        def run(context: grpc.ServicerContext) -> Generator[bytes, None, None]:
            if objection:
                context.abort(*objection)
            with self._admitted(context):
                if name not in self._methods:
                    context.abort(grpc.StatusCode.UNIMPLEMENTED, "No such method.")
                yield from self._methods[name](requests, context)

        audit = self._audit
        replies = audit.recorded(name, context, caller, run) if audit else run(context)
        with contextlib.closing(replies):
            for chunk in replies:
                yield bytes(chunk)  # gRPC takes no subclass, such as a notice.

    @contextlib.contextmanager
    def _admitted(self, context: grpc.ServicerContext) -> Iterator[None]:
        with self._lock:
            if self._refusal:
                context.abort(grpc.StatusCode.UNAVAILABLE, self._refusal)
            if self._count >= MAX_CALLS:
                context.abort(
                    grpc.StatusCode.RESOURCE_EXHAUSTED,
                    f"the worker is at its limit of {MAX_CALLS} calls at once",
                )
            self._count += 1
        try:
            yield
        finally:
            with self._lock:
                self._count -= 1


def check_can_bind(host: str, port: int) -> None:
    ports.check_can_bind(host, port, f"--host={host}", "Leave --host out")
