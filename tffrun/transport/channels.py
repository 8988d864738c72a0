"""Calls on a worker, as streams of chunks. Only the network's thread uses these."""

import asyncio
import weakref
from typing import Protocol

import grpc

from tffrun.transport import credentials, service, version

_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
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


class PortChannel:
    """To a worker, or from a site to a driver, that listens on a port."""

    def __init__(
        self, address: str, token: str | None, tls: grpc.ChannelCredentials | None
    ) -> None:
        if tls is None:
            self._channel = grpc.aio.insecure_channel(address, _OPTIONS)
        else:
            self._channel = grpc.aio.secure_channel(address, tls, _OPTIONS)
        self._calls: weakref.WeakSet[grpc.aio.StreamStreamCall] = weakref.WeakSet()
        self._metadata = [version.header()]
        if token is not None:
            self._metadata.append(credentials.authorization(token))

    async def open(self, method: str) -> Stream:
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
