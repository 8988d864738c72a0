"""What a driver says of its calls, for the workers' audit logs."""

import contextlib
import contextvars
import socket
from collections.abc import Iterator

from tffrun.transport import protocol_pb2 as pb

_stated: contextvars.ContextVar[pb.Claims] = contextvars.ContextVar("claims")


def current() -> pb.Claims:
    return _stated.get(None) or pb.Claims(name=socket.gethostname())


@contextlib.contextmanager
def stating(run: str, purpose: str, round_: int = 0) -> Iterator[None]:
    """Applies to the calls that this thread or task makes in the block."""
    run = run.encode(errors="replace").decode()  # A folder's name may be any bytes.
    token = _stated.set(
        pb.Claims(name=socket.gethostname(), run=run, purpose=purpose, round=round_)
    )
    try:
        yield
    finally:
        _stated.reset(token)
