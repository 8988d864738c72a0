"""The port on which a driver takes workers that dial it: `tffrun.Driver`."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

import cachetools
import grpc
from google.protobuf.message import Message

from tffrun.errors import Malformed
from tffrun.transport import framing, ports, proofs, service, version
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.roster import Refused, Roster
from tffrun.transport.sites import Line

HANDSHAKE_SECONDS = 10.0
_LEAST_PATIENCE_SECONDS = 5.0  # A driver can be that busy while it loads TensorFlow.
_MAX_BEAT_SECONDS = 5.0
_GRACE_SECONDS = 0.5
_REFUSALS_KEPT = 32

_M = TypeVar("_M", bound=Message)
_Context: TypeAlias = grpc.aio.ServicerContext

_log = logging.getLogger(__name__)


class Listener:
    """It runs on the network's thread, where a caller that stalls holds up nobody.

    Args:
        silence: Seconds after which a site should take its link for dead.

    Attributes:
        refusals: Who was lately turned away, and why. Any thread may read it.
    """

    def __init__(self, roster: Roster, token: str | None, silence: float) -> None:
        self.refusals: list[str] = []
        self._roster, self._key = roster, proofs.key_from(token)
        self._patience = max(silence, _LEAST_PATIENCE_SECONDS)
        self._told: cachetools.LRUCache[str, bool] = cachetools.LRUCache(_REFUSALS_KEPT)

    async def start(self, address: str, tls: grpc.ServerCredentials | None) -> None:
        routes = {"Join": _route(self._join), "Answer": _route(self._answer)}
        self._server = server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(service.DRIVER, routes)],
            options=ports.OPTIONS,
        )
        ports.bind(server, address, tls)
        await server.start()

    async def stop(self) -> None:
        servers = [self._server]
        for site in self._roster.sites.values():
            site.line.hang_up()
            servers += site.relays
        # Without a moment's grace, gRPC would write an error into each site's log.
        await asyncio.gather(*(each.stop(_GRACE_SECONDS) for each in servers))

    async def _join(self, context: _Context) -> None:
        line = await self._greet(context)
        welcome = pb.Welcome(
            proof=line.proofs.of("driver"), name=line.name, patience=self._patience
        )
        try:
            await self._roster.admit(line)
        except Refused as refusal:
            self._note(context, str(refusal))
            welcome.refusal, welcome.is_final = str(refusal), refusal.is_final
            return await _send(context, welcome)
        try:
            await _send(context, welcome)
            while (ring := await self._next_ring(line)) is not None:
                await _send(context, ring)
        finally:
            line.hang_up()

    async def _greet(self, context: _Context) -> Line:
        """The worker proves itself first, so a stranger gets nothing to guess from."""
        certified = ports.certified_name(context.auth_context())
        if (
            not self._key
            and certified is None
            and not ports.is_loopback(context.peer())
        ):
            await self._refuse(
                context,
                "The driver has no token, so takes only workers on its own host. Set "
                "TFFRUN_TOKEN to the same secret on the driver and on each worker",
            )
        if objection := version.objection(context, "worker"):
            await self._refuse(context, objection)
        challenge = pb.Challenge(nonce=proofs.nonce())
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            await _send(context, challenge)
            claim = await _receive(context, pb.Claim)
        agreed = proofs.Proofs(self._key, challenge, claim)
        if not agreed.holds(claim.proof, "worker"):
            await self._refuse(
                context,
                "The tokens differ, or only one side has one. Set TFFRUN_TOKEN to the "
                "same secret on the driver and on each worker",
            )
        name = claim.name if certified is None else certified
        return Line(name, ports.split_peer(context.peer())[0], agreed)

    async def _next_ring(self, line: Line) -> pb.Ring | None:
        try:
            async with asyncio.timeout(min(self._patience / 5, _MAX_BEAT_SECONDS)):
                return await line.rings.get()
        except TimeoutError:
            return pb.Ring()

    async def _answer(self, context: _Context) -> None:
        async with asyncio.timeout(max(HANDSHAKE_SECONDS, self._patience)):
            shown = await _receive(context, pb.Ticket)
        lines = (site.line for site in self._roster.sites.values())
        found = (line.streams.get(shown.ticket) for line in lines)
        if not (stream := next(filter(None, found), None)) or stream.is_taken:
            raise Malformed("No call has that ticket.")
        agreed = stream.line.proofs
        if not agreed.holds(shown.proof, "worker", shown.ticket):
            raise Malformed("No call has that ticket.")
        stream.is_taken, shown.proof = True, agreed.of("driver", shown.ticket)
        try:
            await _send(context, shown)
            await stream.carry(context)
        finally:
            stream.cancel()

    async def _refuse(self, context: _Context, reason: str) -> None:
        self._note(context, reason)
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, reason)

    def _note(self, context: _Context, reason: str) -> None:
        """A worker dials again and again, and is spoken of once."""
        refusal = f"{ports.split_peer(context.peer())[0]}: {reason}."
        if not self._told.get(refusal):
            self._told[refusal] = True
            self.refusals = list(self._told)
            _log.warning("Turned away a worker at %s", refusal)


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
