"""One link that a worker has opened to a driver, from its handshake until it drops."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import grpc

from tffrun import errors
from tffrun.transport import channels, framing, network, service
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.channels import PortChannel
from tffrun_worker.access import Caller
from tffrun_worker.calls import Calls
from tffrun_worker.stand_in import Aborted, StandIn

HANDSHAKE_SECONDS = 20.0  # The driver may first have to ask a namesake if it lives.

_log = logging.getLogger(__name__)


class DriverLink:
    """Its coroutines run on the network's thread, and each call on one of its own."""

    def __init__(self, driver: Caller, channel: PortChannel, calls: Calls) -> None:
        self._driver, self._channel, self._calls = driver, channel, calls
        self._running: set[bytes] = set()  # The tickets of calls, until they are sent.
        self._silence: asyncio.Timeout | None = None
        self._patience = 0.0

    @property
    def is_idle(self) -> bool:
        return not self._running

    async def join(self, hello: pb.Hello) -> pb.Welcome:
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            self._rings = stream = await self._channel.open(service.JOIN)
            await stream.write(hello.SerializeToString())
            return framing.parse(pb.Welcome, await stream.read())

    async def take_calls(self, patience: float) -> None:
        """Returns when the link drops, or raises `TimeoutError` if it goes silent."""
        self._patience = patience
        try:
            with contextlib.suppress(grpc.RpcError, errors.Malformed):
                async with asyncio.timeout(patience) as self._silence:
                    while not self._channel.is_stale:
                        ring = framing.parse(pb.Ring, await self._read(self._rings))
                        if ring.method:
                            self._running.add(ring.ticket)
                            self._calls.threads.submit(self._answer, ring)
        finally:
            self._silence = None

    async def _read(self, stream: channels.Stream) -> bytes | None:
        """A heartbeat may wait behind a large request, so any chunk counts as one."""
        chunk = await stream.read()
        if self._silence and not self._silence.expired():
            self._silence.reschedule(asyncio.get_running_loop().time() + self._patience)
        return chunk

    def _answer(self, ring: pb.Ring) -> None:
        try:
            with contextlib.suppress(grpc.RpcError, errors.Malformed):
                stream = network.start(self._pick_up(ring.ticket)).result()
                ending = self._run(ring.method, stream)
                network.start(self._end(stream, ending)).result()
        except Exception:  # Nobody reads this task's future.
            _log.exception("A call failed.")
        finally:
            self._running.discard(ring.ticket)

    async def _pick_up(self, ticket: bytes) -> channels.Stream:
        stream = await self._channel.open(service.ANSWER)
        await stream.write(pb.Ticket(ticket=ticket).SerializeToString())
        return stream

    def _run(self, method: str, stream: channels.Stream) -> pb.Ending:
        def requests() -> Iterator[bytes]:
            while (chunk := network.start(self._read(stream)).result()) is not None:
                yield chunk

        context: Any = _Dialled(self._driver.address)
        try:
            replies = self._calls.answer(method, requests(), context, self._driver)
            with contextlib.closing(replies):
                for chunk in replies:
                    if not network.start(stream.write(chunk)).result():
                        break
        except Aborted as aborted:
            return _ending(*aborted.args)
        except grpc.aio.AioRpcError:
            return _ending(grpc.StatusCode.UNAVAILABLE, "the link was closed")
        except Exception as error:
            _log.exception("A call failed.")
            return _ending(grpc.StatusCode.UNKNOWN, errors.describe(error))
        return _ending(grpc.StatusCode.OK, "")

    async def _end(self, stream: channels.Stream, ending: pb.Ending) -> None:
        """The driver reads only once it has written all, so the rest is taken too."""
        await stream.write(b"")
        await stream.write(ending.SerializeToString())
        while await self._read(stream) is not None:
            pass


def _ending(code: grpc.StatusCode, details: str) -> pb.Ending:
    return pb.Ending(code=code.value[0], details=details)


class _Dialled(StandIn):
    """What a method uses of a `grpc.ServicerContext`."""

    def __init__(self, address: str) -> None:
        self._address = address

    def peer(self) -> str:
        return f"dialled:{self._address}"
