"""Opens a port, and tells who calls on it."""

import errno
import ipaddress
import socket
import urllib.parse
from collections.abc import Iterable, Mapping

import grpc

from tffrun import errors

OPTIONS = (
    ("grpc.so_reuseport", 0),  # Otherwise two processes share a port in silence.
    # Notice a caller that has vanished, and so end its calls.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)


def bind(
    server: grpc.Server | grpc.aio.Server,
    address: str,
    tls: grpc.ServerCredentials | None,
) -> int:
    try:
        if tls is None:
            return server.add_insecure_port(address)
        return server.add_secure_port(address, tls)
    except RuntimeError:
        raise errors.Error(f"Cannot listen on {address}.") from None


def check_can_bind(host: str, port: int, label: str, advice: str) -> None:
    """Raises with the cause, which gRPC would only log.

    Args:
        host: Empty for any.
        label: How the user gave it.
        advice: How the user asks for every interface.
    """
    try:
        family, *_, address = socket.getaddrinfo(host or "0.0.0.0", port)[0]
        socket.create_server(address, family=family).close()
    except socket.gaierror:
        raise errors.Error(f"{label} is not a name that resolves.") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise errors.Error(
                f"Port {port} is in use. End the process that has it, or pick another."
            ) from None
        if error.errno == errno.EADDRNOTAVAIL:
            raise errors.Error(
                f"{label} is not an address of this machine. A cloud host is often "
                f"reached at an address that it cannot bind. {advice} to listen on "
                "every interface."
            ) from None
        raise errors.Error(f"Cannot listen on port {port}: {error.strerror}.") from None


def split_peer(peer: str) -> tuple[str, str]:
    """Returns the host and port of a peer such as gRPC's `ipv6:%5B::1%5D:40000`."""
    host, _, port = urllib.parse.unquote(peer).partition(":")[2].rpartition(":")
    return host.strip("[]"), port


def is_loopback(peer: str) -> bool:
    return is_loopback_address(split_peer(peer)[0])


def is_loopback_address(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def certified_name(auth_context: Mapping[str, Iterable[bytes]]) -> str | None:
    """Returns the name in a caller's certificate, or None if it showed none."""
    if "x509_pem_cert" not in auth_context:
        return None
    keys = "x509_common_name", "x509_subject_alternative_name"
    names = (name for key in keys for name in auth_context.get(key, ()))
    return next(names, b"").decode(errors="replace")
