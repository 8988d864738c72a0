"""Lets other processes on the driver's host call a site, as if it had a port."""

import asyncio
import contextlib
from typing import Any

import grpc

from tffrun.transport import channels, ports, service
from tffrun.transport.sites import Site, SiteChannel


async def start(site: Site, address: str) -> None:
    """Listens on a socket in a `ports.private_folder`."""

    def route(method: str) -> grpc.GenericRpcHandler:
        async def handle(_: Any, context: grpc.aio.ServicerContext) -> None:
            with contextlib.suppress(grpc.aio.InternalError):  # The caller has gone.
                try:
                    await _pass_on(await SiteChannel(site).open(method), context)
                except grpc.RpcError as error:
                    await context.abort(error.code(), error.details() or "")

        _, name, own = method.split("/")
        handler = grpc.stream_stream_rpc_method_handler(handle)
        return grpc.method_handlers_generic_handler(name, {own: handler})

    routes = list(map(route, service.METHODS))
    server = grpc.aio.server(handlers=routes, options=ports.OPTIONS)
    ports.bind(server, address, None)
    await server.start()
    site.relays.append(server)


async def _pass_on(stream: channels.Stream, context: grpc.aio.ServicerContext) -> None:
    async def requests() -> None:
        with contextlib.suppress(grpc.aio.BaseError):
            while (chunk := await context.read()) is not grpc.aio.EOF:
                await stream.write(chunk)

    sending = asyncio.create_task(requests())
    try:
        while (chunk := await stream.read()) is not None:
            await context.write(chunk)
    except grpc.RpcError:  # As a worker does, it waits until the caller has written.
        await context.write(service.REFUSING)
        await sending
        raise
    finally:
        sending.cancel()
        stream.cancel()
