"""Lets a method end a call as gRPC does, where someone else sends the status."""

from typing import NoReturn

import grpc


class Aborted(BaseException):
    """Holds a status and its text. No handler of a method's own errors catches it."""


class StandIn:
    """The base of what a method gets in place of a `grpc.ServicerContext`."""

    def abort(self, code: grpc.StatusCode, details: str) -> NoReturn:
        raise Aborted(code, details)
