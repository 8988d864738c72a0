"""Carries messages and blobs of any size over a stream of small chunks."""

import functools
import hashlib
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

from tffrun.errors import Malformed
from tffrun.plan.blob import Blob
from tffrun.transport import protocol_pb2 as pb

CHUNK_BYTES = 1000_000
MAX_MESSAGE_BYTES = 256 * 2**20
_ALIGNMENT = 64  # TensorFlow copies a buffer that is aligned any less.
_LARGE_BLOCK_BYTES = 31 * 2**20  # glibc learns nothing from one over 32 MB.

_M = TypeVar("_M", bound=Message)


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


class Reader:
    """Reads what `chunks` wrote."""

    def __init__(self, stream: Iterator[bytes]) -> None:
        self._stream = stream
        self._rest = memoryview(b"")

    def message(self, kind: type[_M]) -> _M:
        size = int.from_bytes(b"".join(self._pieces(4)), "big")
        if size > MAX_MESSAGE_BYTES:
            raise Malformed(
                f"A message of {size} bytes is over the limit of {MAX_MESSAGE_BYTES}."
            )
        try:
            return kind.FromString(b"".join(self._pieces(size)))
        except DecodeError as error:
            raise Malformed(f"A {kind.__name__} cannot be read: {error}") from None

    def blob(self, reference: pb.BlobRef) -> Blob:
        """Returns a blob that is checked against its digest, so may be cached by it."""
        found = hashlib.sha256()
        data = self._read_aligned(reference.size, found.update)
        if found.digest() != reference.digest:
            raise Malformed("A blob does not match its digest.")
        return Blob(data, reference.digest)

    def returned(self, reference: pb.BlobRef) -> Blob:
        """Returns a blob of a reply, which may have a checksum in place of a digest."""
        if not reference.HasField("crc32"):
            return self.blob(reference)
        found = 0

        def update(piece: memoryview) -> None:
            nonlocal found
            found = zlib.crc32(piece, found)

        data = self._read_aligned(reference.size, update)
        if found != reference.crc32:
            raise Malformed("A blob does not match its checksum.")
        return Blob(data)

    def _read_aligned(
        self, size: int, check: Callable[[memoryview], None]
    ) -> memoryview:
        padded = np.empty(size + _ALIGNMENT, np.uint8)
        start = filled = -padded.ctypes.data % _ALIGNMENT
        target = padded.data
        for piece in self._pieces(size):
            target[filled : filled + len(piece)] = piece
            check(piece)  # While it is in the processor's cache.
            filled += len(piece)
        return target[start:filled]

    def _pieces(self, size: int) -> Iterator[memoryview]:
        while size:
            if not self._rest:
                chunk = next(self._stream, None)
                if chunk is None:
                    raise Malformed("The stream ended early.")
                self._rest = memoryview(chunk)
            piece, self._rest = self._rest[:size], self._rest[size:]
            size -= len(piece)
            yield piece


@functools.cache
def reuse_freed_chunks() -> None:
    """Has glibc keep freed chunks, as faulting memory in costs more than hashing it.

    It learns to from the first large block that is freed, so nothing need be set.
    """
    np.empty(_LARGE_BLOCK_BYTES, np.uint8)
