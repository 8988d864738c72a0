"""The gRPC server: its port, its routes, and its life from starting to draining."""

import concurrent.futures
import contextlib
import errno
import socket
import threading
from collections.abc import Callable, Iterator, Mapping

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from tffrun import errors
from tffrun.launch import tf_config
from tffrun.transport import service
from tffrun_worker import access

MAX_CALLS = 128

Method = Callable[[Iterator[bytes], grpc.ServicerContext], Iterator[bytes]]

_OUR_METHODS = (service.DESCRIBE, service.RUN)
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Otherwise two workers share a port in silence.
    # Notice a driver that has vanished, and so end its calls.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)


class Server(grpc.GenericRpcHandler):
    """Answers health checks from the start, and other calls once it has `serve`d.

    Every method is registered as a stream of requests, because only then does the
    handler see its caller before a message is read. gRPC's threads run the calls.
    """

    def __init__(
        self,
        host: str,
        port: int,
        policy: access.Access,
        tls: grpc.ServerCredentials | None,
        max_message_bytes: int,
        health_port: int | None = None,
    ) -> None:
        self._policy = policy
        self._methods: Mapping[str, Method] = {}
        self._refusal: str | None = "the worker is still starting"
        self._calls = 0
        self._lock = threading.Lock()
        self._health = health.HealthServicer()
        self._health.set("", health_pb2.HealthCheckResponse.NOT_SERVING)

        limit = [("grpc.max_receive_message_length", max_message_bytes)]
        main = self._new_server([self], [*_OPTIONS, *limit])
        self.port = _listen(main, host, port, tls)
        self._servers = [main]
        if health_port is not None:
            self._servers.append(self._new_server([], list(_OPTIONS)))
            _listen(self._servers[-1], host, health_port, None)
        for server in self._servers:
            server.start()

    def serve(self, methods: Mapping[str, Method]) -> None:
        self._methods, self._refusal = methods, None
        self._health.set("", health_pb2.HealthCheckResponse.SERVING)

    def drain(self) -> None:
        """Refuses new calls from now on."""
        self._refusal = "the worker is shutting down"
        self._health.enter_graceful_shutdown()

    @property
    def is_idle(self) -> bool:
        return self._calls == 0

    def stop(self) -> None:
        for server in self._servers:
            server.stop(grace=0.1).wait()

    def service(self, details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler | None:
        name = details.method
        if name.startswith(f"/{health.SERVICE_NAME}/"):
            return None

        def handle(
            requests: Iterator[bytes], context: grpc.ServicerContext
        ) -> Iterator[bytes]:
            self._policy.check(context)
            if name in _OUR_METHODS:
                access.check_version(context)
            with self._admitted(context):
                if name not in self._methods:
                    context.abort(grpc.StatusCode.UNIMPLEMENTED, "No such method.")
                yield from self._methods[name](requests, context)

        return grpc.stream_stream_rpc_method_handler(handle)

    @contextlib.contextmanager
    def _admitted(self, context: grpc.ServicerContext) -> Iterator[None]:
        with self._lock:
            if self._refusal:
                context.abort(grpc.StatusCode.UNAVAILABLE, self._refusal)
            if self._calls >= MAX_CALLS:
                context.abort(
                    grpc.StatusCode.RESOURCE_EXHAUSTED,
                    f"the worker is at its limit of {MAX_CALLS} calls at once",
                )
            self._calls += 1
        try:
            yield
        finally:
            with self._lock:
                self._calls -= 1

    def _new_server(
        self, handlers: list[grpc.GenericRpcHandler], options: list[tuple[str, int]]
    ) -> grpc.Server:
        # The spare threads refuse calls over the limit, and answer health checks.
        threads = concurrent.futures.ThreadPoolExecutor(2 * MAX_CALLS, "tffrun-call")
        server = grpc.server(threads, handlers, options=options)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        return server


def _listen(
    server: grpc.Server, host: str, port: int, tls: grpc.ServerCredentials | None
) -> int:
    check_can_bind(host, port)
    address = tf_config.join_address(host or "::", port)
    try:
        if tls is None:
            return server.add_insecure_port(address)
        return server.add_secure_port(address, tls)
    except RuntimeError:
        raise errors.Error(f"Cannot listen on {address}.") from None


def check_can_bind(host: str, port: int) -> None:
    """Raises with the cause, which gRPC would only log. No `host` means any."""
    try:
        family, *_, address = socket.getaddrinfo(host or "0.0.0.0", port)[0]
        socket.create_server(address, family=family).close()
    except socket.gaierror:
        raise errors.Error(f"--host={host} is not a name that resolves.") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise errors.Error(
                f"Port {port} is in use. End the process that has it, or pick another."
            ) from None
        if error.errno == errno.EADDRNOTAVAIL:
            raise errors.Error(
                f"--host={host} is not an address of this machine. A cloud host is "
                "often reached at an address that it cannot bind. Leave --host out to "
                "listen on every interface."
            ) from None
        raise errors.Error(f"Cannot listen on port {port}: {error.strerror}.") from None
