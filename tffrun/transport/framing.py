"""Carries messages and blobs of any size over a stream of small chunks."""

import functools
import hashlib
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator
from typing import TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message
from zlib_ng import zlib_ng

from tffrun.errors import Malformed
from tffrun.plan.blob import Blob
from tffrun.transport import protocol_pb2 as pb

CHUNK_BYTES = 1000_000
MAX_MESSAGE_BYTES = 256 * 2**20
_ALIGNMENT = 64  # TensorFlow copies a buffer that is aligned any less.
_LARGE_BLOCK_BYTES = 31 * 2**20  # glibc learns nothing from one over 32 MB.

_M = TypeVar("_M", bound=Message)
_T = TypeVar("_T")
_Parsing = Generator[None, bytes | None, _T]  # Yields to be sent the next chunk.


def chunks(message: Message | None, blobs: Iterable[Blob] = ()) -> Iterator[bytes]:
    """Yields the chunks that hold `message` and then `blobs`."""
    buffers = [blob.data for blob in blobs]
    if message is not None:
        data = message.SerializeToString()
        buffers[:0] = [len(data).to_bytes(4, "big"), data]

    pieces, room = [], CHUNK_BYTES
    for buffer in buffers:
        rest = memoryview(buffer)
        while rest:
            pieces.append(rest[:room])
            rest, room = rest[room:], room - len(pieces[-1])
            if not room:
                yield b"".join(pieces)
                pieces, room = [], CHUNK_BYTES
    if pieces:
        yield b"".join(pieces)


def parse(kind: type[_M], data: bytes | None) -> _M:
    """Reads a message that came whole. None is the end of its stream."""
    if data is None:
        raise Malformed("The stream ended early.")
    try:
        return kind.FromString(data)
    except DecodeError as error:
        raise Malformed(f"A {kind.__name__} cannot be read: {error}") from None


class Reader:
    """Reads what `chunks` wrote."""

    def __init__(self, stream: Iterator[bytes]) -> None:
        self._stream, self._parser = stream, _Parser()

    def message(self, kind: type[_M]) -> _M:
        return self._finish(self._parser.message(kind))

    def blob(self, reference: pb.BlobRef) -> Blob:
        """Returns a blob that is checked against its digest, so may be cached by it."""
        return self._finish(self._parser.blob(reference))

    def _finish(self, parsing: _Parsing[_T]) -> _T:
        try:
            next(parsing)
            while True:
                parsing.send(next(self._stream, None))
        except StopIteration as end:
            return end.value


class AsyncReader:
    """A `Reader` for replies, which gets each chunk from `read`."""

    def __init__(self, read: Callable[[], Awaitable[bytes | None]]) -> None:
        self._read, self._parser = read, _Parser()

    async def message(self, kind: type[_M]) -> _M:
        return await self._finish(self._parser.message(kind))

    async def returned(self, reference: pb.BlobRef, room: memoryview | None) -> Blob:
        """Returns a blob of a reply, which may have a checksum in place of a digest.

        It is read into `room`, which has its size, or else into new memory.
        """
        return await self._finish(self._parser.returned(reference, room))

    async def _finish(self, parsing: _Parsing[_T]) -> _T:
        try:
            next(parsing)
            while True:
                parsing.send(await self._read())
        except StopIteration as end:
            return end.value


class _Parser:
    def __init__(self) -> None:
        self._rest = memoryview(b"")

    def message(self, kind: type[_M]) -> _Parsing[_M]:
        size = int.from_bytes((yield from self._joined(4)), "big")
        if size > MAX_MESSAGE_BYTES:
            raise Malformed(
                f"A message of {size} bytes is over the limit of {MAX_MESSAGE_BYTES}."
            )
        return parse(kind, (yield from self._joined(size)))

    def blob(self, reference: pb.BlobRef) -> _Parsing[Blob]:
        found = hashlib.sha256()
        data = yield from self._fill(_aligned(reference.size), found.update)
        if found.digest() != reference.digest:
            raise Malformed("A blob does not match its digest.")
        return Blob(data, reference.digest)

    def returned(
        self, reference: pb.BlobRef, room: memoryview | None
    ) -> _Parsing[Blob]:
        if not reference.HasField("crc32"):
            return (yield from self.blob(reference))
        found = 0

        def update(piece: memoryview) -> None:
            nonlocal found
            found = zlib_ng.crc32(piece, found)

        data = yield from self._fill(room or _aligned(reference.size), update)
        if found != reference.crc32:
            raise Malformed("A blob does not match its checksum.")
        return Blob(data)

    def _joined(self, size: int) -> _Parsing[bytes]:
        pieces: list[memoryview] = []
        yield from self._pieces(size, pieces.append)
        return b"".join(pieces)

    def _fill(
        self, target: memoryview, check: Callable[[memoryview], None]
    ) -> _Parsing[memoryview]:
        filled = 0

        def take(piece: memoryview) -> None:
            nonlocal filled
            target[filled : filled + len(piece)] = piece
            check(piece)  # While it is in the processor's cache.
            filled += len(piece)

        yield from self._pieces(len(target), take)
        return target

    def _pieces(self, size: int, take: Callable[[memoryview], None]) -> _Parsing[None]:
        while size:
            if not self._rest:
                if (chunk := (yield)) is None:
                    raise Malformed("The stream ended early.")
                self._rest = memoryview(chunk)
            piece, self._rest = self._rest[:size], self._rest[size:]
            size -= len(piece)
            take(piece)


def _aligned(size: int) -> memoryview:
    padded = np.empty(size + _ALIGNMENT, np.uint8)
    start = -padded.ctypes.data % _ALIGNMENT
    return padded.data[start : start + size]


@functools.cache
def reuse_freed_chunks() -> None:
    """Has glibc keep freed chunks, as faulting memory in costs more than hashing it.

    It learns to from the first large block that is freed, so nothing need be set.
    """
    np.empty(_LARGE_BLOCK_BYTES, np.uint8)
