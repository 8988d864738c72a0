"""Puts a question about its records to a worker, and waits for it as a shard would."""

import asyncio
import time

import grpc

from tffrun import errors
from tffrun.driver.settings import Settings
from tffrun.transport import framing, network, service
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.channels import Channel
from tffrun.transport.connection import Unreachable, diagnose
from tffrun.transport.links import Link

_RETRY_SECONDS = 0.2


def ask(link: Link, question: pb.Question, settings: Settings) -> pb.Answer:
    deadline = None
    while not link.closed.is_set():
        problem = link.problem
        if connection := link.connection:
            asking = network.start(
                _converse(connection.channel, question, settings.heartbeat_timeout)
            )
            try:
                return asking.result()
            except grpc.RpcError as error:
                if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
                    raise errors.Error(
                        f"The worker {link.endpoint} refused a question about its "
                        f"records: {error.details()}"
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
        if problem.is_final:
            raise errors.Error(
                f"Cannot ask {link.endpoint} about its records: {problem}"
            )
        deadline = deadline or time.monotonic() + settings.timeout
        if time.monotonic() >= deadline:
            raise errors.Error(
                f"Waited {settings.timeout:g} s to ask {link.endpoint} about its "
                f"records: {problem}"
            )
        time.sleep(_RETRY_SECONDS)
    raise errors.Error("The cluster is closed.")


async def _converse(
    channel: Channel, question: pb.Question, patience: float
) -> pb.Answer:
    async def read() -> bytes | None:
        return await asyncio.wait_for(stream.read(), patience)

    stream = await asyncio.wait_for(channel.open(service.ASK), patience)
    try:
        for chunk in framing.chunks(question):
            await asyncio.wait_for(stream.write(chunk), patience)
        reader = framing.AsyncReader(read)
        while not (answer := await reader.message(pb.Answer)).content:
            pass
        return answer
    finally:
        stream.cancel()
