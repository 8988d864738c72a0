"""A channel to one worker, and the reason in plain words when it fails."""

import re
from collections.abc import Iterator
from typing import Any

import grpc

from tffrun import errors
from tffrun.errors import Malformed
from tffrun.transport import credentials, framing, service
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.endpoint import Endpoint

_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    # A new channel must not inherit a connection that went silent, or its backoff.
    ("grpc.use_local_subchannel_pool", 1),
)
_REFUSALS = (
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.FAILED_PRECONDITION,
)


class Unreachable(errors.Error):
    """A worker did not answer.

    Attributes:
        is_final: Whether waiting will not help.
        is_full: Whether it is up, and only has too many calls.
    """

    def __init__(
        self, reason: str, *, is_final: bool = False, is_full: bool = False
    ) -> None:
        super().__init__(reason)
        self.is_final, self.is_full = is_final, is_full


class Connection:
    """A channel on which a worker has described itself.

    Raises:
        Unreachable: If it does not, within `timeout` seconds.
    """

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        framing.reuse_freed_chunks()
        if endpoint.tls is None:
            self._channel = grpc.insecure_channel(endpoint.address, _OPTIONS)
        else:
            self._channel = grpc.secure_channel(
                endpoint.address, endpoint.tls, _OPTIONS
            )
        self._metadata = [(service.VERSION_HEADER, service.VERSION)]
        if endpoint.token is not None:
            self._metadata.append(credentials.authorization(endpoint.token))
        self._run = self._channel.stream_stream(service.RUN)
        self._describe = self._channel.stream_stream(service.DESCRIBE)
        try:
            self.description = self.describe(timeout)
        except Unreachable:
            self.close()
            raise

    def describe(self, timeout: float) -> pb.Description:
        try:
            replies = self._describe(iter(()), timeout=timeout, metadata=self._metadata)
            return framing.Reader(replies).message(pb.Description)
        except grpc.RpcError as error:
            raise diagnose(error) from None
        except Malformed as error:
            raise Unreachable(f"its reply was damaged ({error})") from None

    def run(self, requests: Iterator[bytes]) -> Any:
        """Starts a `Run` call, which is an iterator over the replies' chunks."""
        return self._run(requests, metadata=self._metadata)

    def close(self) -> None:
        self._channel.close()


def diagnose(error: grpc.RpcError) -> Unreachable:
    code, details = error.code(), error.details() or ""
    if code in _REFUSALS:
        return Unreachable(details, is_final=True)
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED:
        return Unreachable(details, is_full=True)
    if code is grpc.StatusCode.UNIMPLEMENTED:
        return Unreachable("it speaks gRPC, but is no tffrun-worker", is_final=True)
    if code is grpc.StatusCode.DEADLINE_EXCEEDED:
        return Unreachable("no answer: the host is down, frozen or behind a firewall")
    if re.search("DNS|resolving|lookup failed", details):
        return Unreachable("name not found")
    if "Connection refused" in details:
        return Unreachable("connection refused: no tffrun-worker listens there")
    if re.search("(?i)handshake|certificate|peer name|hostname verif", details):
        cause = details.rpartition("last error: ")[2]
        is_final = bool(re.search("(?i)ssl|certificate|peer name|hostname", cause))
        return Unreachable(f"the TLS handshake failed ({cause})", is_final=is_final)
    if "failed to connect" in details and re.search("closed|reset|pipe|EOF", details):
        return Unreachable(
            "it closed the connection, as a worker does that expects TLS or a client "
            "certificate"
        )
    return Unreachable(details or code.name)
