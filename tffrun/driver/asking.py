"""Puts a request to a site, and waits for the answer as a shard would."""

import asyncio
import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import grpc
from google.protobuf.message import Message

from tffrun import errors
from tffrun.execution.cancellation import Cancellation
from tffrun.plan.blob import Blob
from tffrun.transport import framing, network, service
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.channels import Channel
from tffrun.transport.connection import Unreachable, diagnose
from tffrun.transport.links import Link

_RETRY_SECONDS = 0.2
_SUBJECTS = {
    service.ASK: "a question about its records",
    service.DELIVER: "the model",
    service.SUM: "the request for its part of a sum",
}


@dataclasses.dataclass(frozen=True)
class Patience:
    """How long a driver waits.

    Attributes:
        timeout: Seconds for a worker to come back, if no other can do its work.
        silence: Seconds without a heartbeat after which a worker is lost.
        waits_for_sites: If not, work fails as soon as a site that it needs is lost.
    """

    timeout: float
    silence: float
    waits_for_sites: bool = True


class Reply(NamedTuple):
    answer: pb.Answer
    share: Blob | None


def ask(
    link: Link,
    method: str,
    request: Message,
    blobs: Sequence[Blob],
    patience: Patience,
    cancel: Cancellation | None = None,
) -> Reply:
    """Asks again if the site is lost and comes back, until `cancel` is set."""
    what = _SUBJECTS[method]
    deadline = None
    while not link.closed.is_set():
        problem = link.problem
        if connection := link.connection:
            chunks = framing.chunks(request, blobs)
            asking = network.start(
                _converse(connection.channel, method, chunks, patience.silence)
            )
            try:
                return asking.result()
            except grpc.RpcError as error:
                if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
                    raise errors.Error(
                        f"The worker {link.endpoint} refused {what}: {error.details()}"
                    ) from None
                problem = diagnose(error)
            except TimeoutError:
                problem = Unreachable("it has gone silent")
            except errors.Malformed as error:
                problem = Unreachable(f"its reply was damaged ({error})")
            finally:
                asking.cancel()
            if not problem.is_full:
                link.lose(connection, problem)
        deadline = deadline or time.monotonic() + patience.timeout
        is_over = problem.is_final or not (patience.waits_for_sites or problem.is_full)
        if is_over or time.monotonic() >= deadline:
            waited = "" if is_over else f"Waited {patience.timeout:g} s. "
            raise errors.SiteLost(
                f"{waited}Cannot send {link.endpoint} {what}: {problem}",
                link.endpoint.address,
            )
        time.sleep(_RETRY_SECONDS)
        if cancel:
            cancel.check()
    raise errors.Error("The cluster is closed.")


async def _converse(
    channel: Channel, method: str, chunks: Iterator[bytes], patience: float
) -> Reply:
    async def read() -> bytes | None:
        return await asyncio.wait_for(stream.read(), patience)

    stream = await asyncio.wait_for(channel.open(method), patience)
    try:
        for chunk in chunks:
            await asyncio.wait_for(stream.write(chunk), patience)
        reader = framing.AsyncReader(read)
        while not (answer := await reader.message(pb.Answer)).content:
            pass
        has_share = answer.HasField("share")
        return Reply(
            answer, await reader.returned(answer.share, None) if has_share else None
        )
    finally:
        stream.cancel()
