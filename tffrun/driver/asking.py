"""Puts a question or a delivery to a site, and waits for it as a shard would."""

import asyncio
import time
from collections.abc import Iterator, Sequence

import grpc
from google.protobuf.message import Message

from tffrun import errors
from tffrun.driver.settings import Settings
from tffrun.plan.blob import Blob
from tffrun.transport import framing, network, service
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.channels import Channel
from tffrun.transport.connection import Unreachable, diagnose
from tffrun.transport.links import Link

_RETRY_SECONDS = 0.2


def ask(
    link: Link, method: str, request: Message, blobs: Sequence[Blob], settings: Settings
) -> pb.Answer:
    """With a quorum, it does not wait for a site that is lost."""
    what = "a question about its records" if method == service.ASK else "the model"
    deadline = None
    while not link.closed.is_set():
        problem = link.problem
        if connection := link.connection:
            chunks = framing.chunks(request, blobs)
            asking = network.start(
                _converse(
                    connection.channel, method, chunks, settings.heartbeat_timeout
                )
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
        deadline = deadline or time.monotonic() + settings.timeout
        is_over = problem.is_final or (settings.quorum and not problem.is_full)
        if is_over or time.monotonic() >= deadline:
            waited = "" if is_over else f"Waited {settings.timeout:g} s. "
            raise errors.SiteLost(
                f"{waited}Cannot send {link.endpoint} {what}: {problem}",
                link.endpoint.address,
            )
        time.sleep(_RETRY_SECONDS)
    raise errors.Error("The cluster is closed.")


async def _converse(
    channel: Channel, method: str, chunks: Iterator[bytes], patience: float
) -> pb.Answer:
    async def read() -> bytes | None:
        return await asyncio.wait_for(stream.read(), patience)

    stream = await asyncio.wait_for(channel.open(method), patience)
    try:
        for chunk in chunks:
            await asyncio.wait_for(stream.write(chunk), patience)
        reader = framing.AsyncReader(read)
        while not (answer := await reader.message(pb.Answer)).content:
            pass
        return answer
    finally:
        stream.cancel()
