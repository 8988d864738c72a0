"""A channel to one worker, and the reason in plain words when it fails."""

import asyncio
import re

import grpc

from tffrun import errors
from tffrun.errors import Malformed
from tffrun.transport import channels, framing, knocks, network, service, version
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.credentials import Credentials
from tffrun.transport.endpoint import Endpoint
from tffrun.transport.sites import SiteChannel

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


class NoHandshake(Unreachable):
    """Something listens there, and it may be that the credentials do not fit."""


class Connection:
    """A channel on which a worker has described itself. Any thread may use it.

    Raises:
        Unreachable: If it does not, within `timeout` seconds.
    """

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        framing.reuse_freed_chunks()
        self.channel = network.start(_open(endpoint)).result()
        try:
            self.description = self.describe(timeout)
        except Unreachable as problem:
            self.close()
            if not isinstance(problem, NoHandshake):
                raise
            asking = explained(problem, endpoint.address, endpoint.credentials)
            raise network.start(asking).result() from None

    def describe(self, timeout: float) -> pb.Description:
        return network.start(describe(self.channel, timeout)).result()

    def close(self, *, is_lost: bool = False) -> None:
        network.start(self.channel.close(is_lost=is_lost))


async def _open(endpoint: Endpoint) -> channels.Channel:
    if endpoint.site:
        return SiteChannel(endpoint.site)
    try:
        return channels.PortChannel(endpoint.address, endpoint.credentials)
    except errors.Error as error:
        raise Unreachable(str(error)) from None


async def explained(
    problem: NoHandshake, address: str, own: Credentials, proxy: str = ""
) -> Unreachable:
    """Returns the other side's reason in its place, if that gives one."""
    reason = await knocks.knock(address, own, proxy)
    return Unreachable(reason, is_final=True) if reason else problem


async def describe(channel: channels.Channel, timeout: float) -> pb.Description:
    try:
        async with asyncio.timeout(timeout):
            stream = await channel.open(service.DESCRIBE)
            try:
                return await framing.AsyncReader(stream.read).message(pb.Description)
            finally:
                stream.cancel()
    except TimeoutError:
        raise Unreachable(
            "no answer: the host is down, frozen or behind a firewall"
        ) from None
    except grpc.RpcError as error:
        raise diagnose(error) from None
    except Malformed as error:
        raise Unreachable(f"its reply was damaged ({error})") from None


def diagnose(error: grpc.RpcError, peer: version.Role = "worker") -> Unreachable:
    code, details = error.code(), error.details() or ""
    expected = "tffrun-worker" if peer == "worker" else "tffrun driver"
    if code in _REFUSALS:
        return Unreachable(version.explain(details, peer), is_final=True)
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED:
        return Unreachable(details, is_full=True)
    if code is grpc.StatusCode.UNIMPLEMENTED:
        return Unreachable(f"it speaks gRPC, but is no {expected}", is_final=True)
    if status := re.search(r"HTTP proxy returned response code (\d+)", details):
        return Unreachable(f"the proxy answered with HTTP status {status[1]}")
    if re.search("DNS|resolving|lookup failed", details):
        return Unreachable("name not found")
    if "Connection refused" in details:
        return Unreachable(f"connection refused: no {expected} listens there")
    if "WRONG_VERSION_NUMBER" in details:
        return NoHandshake(
            "it speaks no TLS, which a token or a certificate needs. Is it a "
            f"{expected} of this release?",
            is_final=True,
        )
    if re.search("(?i)handshake|certificate|peer name|hostname verif", details):
        cause = details.rpartition("last error: ")[2]
        is_final = bool(re.search("(?i)ssl|certificate|peer name|hostname", cause))
        return NoHandshake(f"the TLS handshake failed ({cause})", is_final=is_final)
    if "failed to connect" in details and re.search("closed|reset|pipe|EOF", details):
        return NoHandshake(
            f"it closed the connection, as a {expected} does that expects TLS or a "
            "client certificate"
        )
    return Unreachable(details or code.name)
