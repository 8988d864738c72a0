"""Tells a driver that a worker is alive while it works on an `Answer`."""

from collections.abc import Callable, Generator
from concurrent import futures
from typing import TypeVar

from tffrun.transport import protocol_pb2 as pb
from tffrun.transport import service
from tffrun_worker.guard import audit

T = TypeVar("T")


def during(work: Callable[[], T]) -> Generator[bytes, None, T]:
    """Yields heartbeats until `work` is done, and then returns its result."""
    with futures.ThreadPoolExecutor(1, "tffrun-answer") as thread:
        result = thread.submit(work)
        while futures.wait([result], service.HEARTBEAT_SECONDS).not_done:
            yield from audit.notice(pb.Answer())
    return result.result()
