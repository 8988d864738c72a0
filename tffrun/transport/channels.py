"""Calls on a worker, as streams of chunks. Only the network's thread uses these."""

import asyncio
import weakref
from typing import Protocol

import grpc

from tffrun import errors
from tffrun.transport import service, version
from tffrun.transport.credentials import Credentials, Options

_OPTIONS = (
    # A new channel must not inherit a connection that went silent, or its backoff.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),  # The scheduler does that.
    ("grpc.enable_channelz", 0),
)


class Stream(Protocol):
    """One call."""

    async def write(self, chunk: bytes) -> bool:
        """Returns False if the call has ended, and `read` then says why."""

    async def read(self) -> bytes | None:
        """Returns None at the end, or raises `grpc.RpcError`."""

    def cancel(self) -> None: ...

    def finish(self) -> None:
        """Lets go of a call whose last reply has been read."""


class Channel(Protocol):
    """The way to one worker."""

    async def open(self, method: str) -> Stream: ...

    async def close(self, *, is_lost: bool = False) -> None:
        """Ends its calls. With `is_lost`, none will use the same link again."""


def failure(code: grpc.StatusCode, details: str) -> grpc.RpcError:
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), details)


def closed() -> grpc.RpcError:
    return failure(grpc.StatusCode.UNAVAILABLE, "the link was closed")


def opened(
    address: str, tls: grpc.ChannelCredentials | None, options: Options, proxy: str = ""
) -> grpc.aio.Channel:
    """It goes through `proxy` or through none, whatever the environment says."""
    route = ("grpc.http_proxy", proxy) if proxy else ("grpc.enable_http_proxy", 0)
    options = [*_OPTIONS, *options, route]
    if tls is None:
        return grpc.aio.insecure_channel(address, options)
    return grpc.aio.secure_channel(address, tls, options)


class PortChannel:
    """To a worker, or from a site to a driver, that listens on a port."""

    def __init__(self, address: str, credentials: Credentials, proxy: str = "") -> None:
        self._own, self._trusted = credentials, set(credentials.trusted())
        self._channel = opened(address, *credentials.for_dialling(), proxy)
        self._calls: weakref.WeakSet[grpc.aio.StreamStreamCall] = weakref.WeakSet()
        self._metadata = [version.header(), *credentials.metadata()]

    @property
    def is_stale(self) -> bool:
        """Whether a certificate has left --tls_ca, which may be the other side's."""
        try:
            return not self._trusted.issubset(self._own.trusted())
        except errors.Error:
            return True

    async def open(self, method: str) -> Stream:
        if self.is_stale:
            raise failure(grpc.StatusCode.UNAVAILABLE, "--tls_ca has changed")
        try:
            call = self._channel.stream_stream(method)(metadata=self._metadata)
        except grpc.aio.UsageError:
            raise closed() from None
        self._calls.add(call)
        return _WorkerStream(call) if method in service.METHODS else _PortStream(call)

    async def close(self, *, is_lost: bool = False) -> None:
        for call in list(self._calls):  # Not every release of gRPC finds them all.
            call.cancel()
        await self._channel.close()


class _PortStream:
    def __init__(self, call: grpc.aio.StreamStreamCall) -> None:
        self._call = call
        self._has_failed_to_write = False

    async def write(self, chunk: bytes) -> bool:
        try:
            await self._call.write(chunk)
            return True
        except (grpc.RpcError, asyncio.InvalidStateError):
            self._has_failed_to_write = True
        except asyncio.CancelledError:
            _raise_if_the_task_is_cancelled()
        return False

    async def read(self) -> bytes | None:
        try:
            chunk = await self._call.read()
        except asyncio.CancelledError:
            _raise_if_the_task_is_cancelled()
            raise closed() from None
        except grpc.RpcError as error:
            # A write that is cut short leaves this in place of the call's status.
            if self._has_failed_to_write and error.code() is grpc.StatusCode.INTERNAL:
                raise closed() from None
            raise
        return None if chunk is grpc.aio.EOF else chunk

    def cancel(self) -> None:
        self._call.cancel()

    def finish(self) -> None:
        """The call ends by itself, which is less work than to cancel it."""


class _WorkerStream(_PortStream):
    """A call on a worker, which says why it refuses once this side has closed."""

    async def read(self) -> bytes | None:
        if (chunk := await super().read()) != service.REFUSING:
            return chunk
        try:
            await self._call.done_writing()
        except grpc.aio.InternalError:
            pass  # The call has ended already.
        except asyncio.CancelledError:
            _raise_if_the_task_is_cancelled()
        return await super().read()


def _raise_if_the_task_is_cancelled() -> None:
    """gRPC raises the same error if only the call is, as when its channel closes."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError
