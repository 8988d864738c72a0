"""The port on which a driver takes workers that dial it: `tffrun.Driver`."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

from tffrun.errors import Malformed
from tffrun.transport import framing, knocks, ports, service, version
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.credentials import Credentials, Unproven
from tffrun.transport.members import Members, Refused
from tffrun.transport.sites import Line

HANDSHAKE_SECONDS = 10.0
_LEAST_PATIENCE_SECONDS = 5.0  # A driver can be that busy while it loads TensorFlow.
_MAX_BEAT_SECONDS = 5.0
_GRACE_SECONDS = 0.5

_M = TypeVar("_M", bound=Message)
_Context: TypeAlias = grpc.aio.ServicerContext


class Listener:
    """It runs on the network's thread, where a caller that stalls holds up nobody.

    Args:
        silence: Seconds after which a site should take its link for dead.

    Attributes:
        refusals: Who was turned away, and why.
    """

    def __init__(self, members: Members, own: Credentials, silence: float) -> None:
        self.refusals = knocks.Refusals(own, "driver")
        self._members, self._own = members, own
        self._patience = max(silence, _LEAST_PATIENCE_SECONDS)

    async def start(self, address: str) -> None:
        routes = {"Join": _route(self._join), "Answer": _route(self._answer)}
        door = {"Knock": _route(self._knock)}
        self._server = server = grpc.aio.server(
            handlers=[
                grpc.method_handlers_generic_handler(service.DRIVER, routes),
                grpc.method_handlers_generic_handler(service.DOOR, door),
            ],
            options=ports.OPTIONS,
        )
        ports.bind(server, address, self._own.for_listening())
        await server.start()

    async def stop(self) -> None:
        servers = [self._server]
        for site in self._members.sites.values():
            site.line.hang_up()
            servers += site.relays
        # Without a moment's grace, gRPC would write an error into each site's log.
        await asyncio.gather(*(each.stop(_GRACE_SECONDS) for each in servers))

    async def _join(self, context: _Context) -> None:
        line = await self._greet(context)
        welcome = pb.Welcome(name=line.name, patience=self._patience)
        try:
            await self._members.admit(line)
        except Refused as refusal:
            self.refusals.note(line.host, str(refusal))
            welcome.refusal, welcome.is_final = str(refusal), refusal.is_final
            return await _send(context, welcome)
        try:
            await _send(context, welcome)
            while (ring := await self._next_ring(line)) is not None:
                await self._check(context)  # It may have left the roster.
                await _send(context, ring)
        finally:
            line.hang_up()

    async def _greet(self, context: _Context) -> Line:
        certified = await self._check(context)
        if objection := version.objection(context, "worker"):
            await self._refuse(context, objection)
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            hello = await _receive(context, pb.Hello)
        name = hello.name if certified is None else certified
        return Line(name, ports.split_peer(context.peer())[0], hello.process)

    async def _check(self, context: _Context) -> str | None:
        """Ends the call unless its caller is welcome. Returns any certified name."""
        try:
            certified = self._own.check(context)
        except Unproven as unproven:
            await self._refuse(context, str(unproven))
        has_proved = self._own.token or certified is not None
        if not (has_proved or ports.is_loopback(context.peer())):
            await self._refuse(
                context,
                "The driver has no token, so takes only workers on its own host. Set "
                "TFFRUN_TOKEN to the same secret on the driver and on each worker",
            )
        return certified

    async def _next_ring(self, line: Line) -> pb.Ring | None:
        try:
            async with asyncio.timeout(min(self._patience / 5, _MAX_BEAT_SECONDS)):
                return await line.rings.get()
        except TimeoutError:
            return pb.Ring()

    async def _answer(self, context: _Context) -> None:
        certified = await self._check(context)
        async with asyncio.timeout(max(HANDSHAKE_SECONDS, self._patience)):
            shown = await _receive(context, pb.Ticket)
        sites = self._members.sites.items()
        lines = (site.line for name, site in sites if certified in (None, name))
        found = (line.streams.get(shown.ticket) for line in lines)
        if not (stream := next(filter(None, found), None)) or stream.is_taken:
            raise Malformed("No call has that ticket.")
        stream.is_taken = True
        try:
            await stream.carry(context)
        finally:
            stream.cancel()

    async def _knock(self, context: _Context) -> None:
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            card = await _receive(context, pb.Card)
        host = ports.split_peer(context.peer())[0]
        await context.abort(knocks.REASON, self.refusals.answer(card, host))

    async def _refuse(self, context: _Context, reason: str) -> None:
        self.refusals.note(ports.split_peer(context.peer())[0], reason)
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, reason)


def _route(handle: Callable[[_Context], Awaitable[None]]) -> grpc.RpcMethodHandler:
    async def guarded(_: Any, context: _Context) -> None:
        with contextlib.suppress(grpc.aio.InternalError):  # The caller has gone.
            try:
                await handle(context)
            except TimeoutError:
                await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "Too slow.")
            except Malformed as error:
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    return grpc.stream_stream_rpc_method_handler(guarded)


async def _send(context: _Context, message: Message) -> None:
    await context.write(message.SerializeToString())


async def _receive(context: _Context, kind: type[_M]) -> _M:
    data = await context.read()
    return framing.parse(kind, None if data is grpc.aio.EOF else data)
