"""Opens a port, and tells who calls on it."""

import contextlib
import errno
import ipaddress
import socket
import tempfile
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

import grpc

from tffrun import errors

SOCKET = "unix:"  # Before the path, in the address of a Unix socket.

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


@contextlib.contextmanager
def private_folder() -> Iterator[Path]:
    """Yields a folder for sockets that only this user can reach, and so need no TLS."""
    is_long = len(tempfile.gettempdir().encode()) > 60  # A socket's path is short.
    with tempfile.TemporaryDirectory(
        prefix="tffrun-", dir="/tmp" if is_long else None, ignore_cleanup_errors=True
    ) as folder:
        yield Path(folder)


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
    if peer.startswith(SOCKET):
        return "localhost", ""
    host, _, port = urllib.parse.unquote(peer).partition(":")[2].rpartition(":")
    return host.strip("[]"), port


def is_loopback(peer: str) -> bool:
    return is_this_host(split_peer(peer)[0])


def is_this_host(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
