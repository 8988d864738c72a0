"""Calls on a *site*, which is a worker that has dialled the driver.

The driver asks the site to open a stream, and makes its call on that. So gRPC still
keeps the calls apart, and paces each. Only the network's thread uses these.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Iterator

import grpc

from tffrun.errors import Malformed
from tffrun.transport import channels, framing
from tffrun.transport import protocol_pb2 as pb

_CODES = {code.value[0]: code for code in grpc.StatusCode}


class Line:
    """A site's link, from its handshake until it drops.

    Attributes:
        process: The same each time that one worker dials.
        rings: What to send to the site, until None.
        streams: The calls in progress, by ticket.
        chunks_read: How many have come on all its calls.
    """

    def __init__(self, name: str, host: str, process: bytes) -> None:
        self.name, self.host, self.process = name, host, process
        self.rings: asyncio.Queue[pb.Ring | None] = asyncio.Queue()
        self.streams: dict[bytes, SiteStream] = {}
        self.chunks_read = 0
        self.is_up = True

    def call(self, method: str) -> "SiteStream":
        stream = SiteStream(self)
        self.streams[stream.ticket] = stream
        self.rings.put_nowait(pb.Ring(method=method, ticket=stream.ticket))
        return stream

    def hang_up(self) -> None:
        self.is_up = False
        self.rings.put_nowait(None)
        for stream in list(self.streams.values()):
            stream.cancel()


class SiteStream:
    """A `channels.Stream`, which waits for the site to answer its ring.

    Attributes:
        is_taken: Whether the site has shown its ticket, which is good only once.
    """

    def __init__(self, line: Line) -> None:
        self.line, self.ticket, self.is_taken = line, secrets.token_bytes(), False
        self._context: grpc.aio.ServicerContext | None = None
        self._settled, self._ended = asyncio.Event(), asyncio.Event()

    async def carry(self, context: grpc.aio.ServicerContext) -> None:
        """Has the call go over the site's stream, and returns when it ends."""
        if not self._ended.is_set():
            self._context = context
            self._settled.set()
            await self._ended.wait()

    async def write(self, chunk: bytes) -> bool:
        await self._settled.wait()
        with contextlib.suppress(grpc.aio.BaseError):
            if self._context:
                await self._context.write(chunk)
                return True
        return False

    async def read(self) -> bytes | None:
        await self._settled.wait()
        if chunk := await self._next():
            self.line.chunks_read += 1
            return chunk
        ending = framing.parse(pb.Ending, await self._next())
        if ending.code not in _CODES:
            raise Malformed(f"{ending.code} is not a status.")
        if ending.code:
            raise channels.failure(_CODES[ending.code], ending.details)
        return None

    def cancel(self) -> None:
        self.line.streams.pop(self.ticket, None)
        self._context = None
        self._settled.set()
        self._ended.set()

    finish = cancel

    async def _next(self) -> bytes:
        with contextlib.suppress(grpc.aio.BaseError):
            if self._context and (
                (data := await self._context.read()) is not grpc.aio.EOF
            ):
                return data
        raise channels.closed()


class Site:
    """A name, and the link of the worker that has it, or had it last.

    Attributes:
        relays: The servers through which other processes call it.
    """

    def __init__(self, line: Line) -> None:
        self.line = line
        self.relays: list[grpc.aio.Server] = []


class SiteChannel:
    """A `channels.Channel`. If the site has dialled again, it takes the new link."""

    def __init__(self, site: Site) -> None:
        self._site, self._used = site, site.line
        self._is_closed = False
        self._streams: list[SiteStream] = []

    async def open(self, method: str) -> channels.Stream:
        line = self._site.line
        if self._is_closed:
            raise channels.closed()
        if not line.is_up:
            raise channels.failure(
                grpc.StatusCode.UNAVAILABLE,
                f"its link from {line.host} dropped, and it has not dialled again",
            )
        self._used, self._streams = line, [*self._running(), line.call(method)]
        return self._streams[-1]

    async def close(self, *, is_lost: bool = False) -> None:
        self._is_closed = True
        for stream in self._running():
            stream.cancel()
        if is_lost:
            self._used.hang_up()

    def _running(self) -> Iterator[SiteStream]:
        return (each for each in self._streams if each.ticket in each.line.streams)
