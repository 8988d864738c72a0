"""The errors that tffrun raises."""

import grpc


class Error(Exception):
    """Base of tffrun's own errors. The message says what to do next."""


class ComputationError(Error, grpc.RpcError):
    """A computation failed, at a client or at the server.

    It is also a `grpc.RpcError`, which is what programs written for TFF's own
    runtime catch.
    """

    def code(self) -> grpc.StatusCode:
        return grpc.StatusCode.INTERNAL  # As TFF's runtime gives, whatever failed.

    def details(self) -> str:
        return str(self)


class SiteLost(Error):
    """The only worker that holds some records is not there."""

    def __init__(self, message: str, site: str = "") -> None:
        super().__init__(message)
        self.site = site


class Cancelled(Error):
    """The caller gave up on the work."""


class Malformed(Error):
    """What came over the wire is not what the protocol allows."""


class Full(Error):
    """A worker has no room for more work just now."""


class OutOfMemory(Error):
    """A call ran out of memory. It might succeed with fewer clients under way."""


def describe(error: BaseException) -> str:
    return (
        str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    )


def printable(text: str) -> str:
    """What another host says must not pass for further lines of a log."""
    return "".join(each if each.isprintable() else "?" for each in text[:500])
