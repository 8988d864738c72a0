"""The errors that tffrun raises."""

import grpc


class Error(Exception):
    """Base of tffrun's own errors. The message says what to do next."""


class ComputationError(Error, grpc.RpcError):
    """A computation failed, at a client or at the server.

    It is also a `grpc.RpcError`, which is what programs written for TFF's own
    runtime catch.
    """

    def __init__(
        self, message: str, code: grpc.StatusCode = grpc.StatusCode.INTERNAL
    ) -> None:
        super().__init__(message)
        self._code = code

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return str(self)


class Cancelled(Error):
    """The caller gave up on the work."""
