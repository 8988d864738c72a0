"""Lets a method end a call as gRPC does, where someone else sends the status."""

from typing import Any, NoReturn

import grpc


class Aborted(BaseException):
    """Holds a status and its text. No handler of a method's own errors catches it."""


class StandIn:
    """The base of what a method gets in place of a `grpc.ServicerContext`."""

    def abort(self, code: grpc.StatusCode, details: str) -> NoReturn:
        raise Aborted(code, details)


class Deferred(StandIn):
    """A call's own context, except that `abort` only raises `Aborted`."""

    def __init__(self, context: grpc.ServicerContext) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)
