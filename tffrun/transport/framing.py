"""Carries messages and blobs of any size over a stream of small chunks."""

import functools
import hashlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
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
        return self._hashed(reference, _allocate(reference.size))

    def returned(self, references: Sequence[pb.BlobRef]) -> list[Blob]:
        """Returns the blobs of a reply, which may have checksums for digests."""
        targets = _allocate_together([reference.size for reference in references])
        return [
            (self._summed if reference.HasField("crc32") else self._hashed)(
                reference, target
            )
            for reference, target in zip(references, targets, strict=True)
        ]

    def _hashed(self, reference: pb.BlobRef, target: memoryview) -> Blob:
        found = hashlib.sha256()
        for piece in self._fill(target):
            found.update(piece)
        if found.digest() != reference.digest:
            raise Malformed("A blob does not match its digest.")
        return Blob(target, reference.digest)

    def _summed(self, reference: pb.BlobRef, target: memoryview) -> Blob:
        found = 0
        for piece in self._fill(target):
            found = zlib.crc32(piece, found)
        if found != reference.crc32:
            raise Malformed("A blob does not match its checksum.")
        return Blob(target)

    def _fill(self, target: memoryview) -> Iterator[memoryview]:
        """Yields each piece, to be checked while it is in the processor's cache."""
        for piece in self._pieces(len(target)):
            target[: len(piece)] = piece
            target = target[len(piece) :]
            yield piece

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


def _allocate(size: int) -> memoryview:
    padded = np.empty(size + _ALIGNMENT, np.uint8)
    start = -padded.ctypes.data % _ALIGNMENT
    return padded.data[start : start + size]


def _allocate_together(sizes: Sequence[int]) -> Iterator[memoryview]:
    """Puts neighbours in one block, as NumPy gets huge pages only for a large one."""
    rooms = [size + -size % _ALIGNMENT for size in sizes]
    left, block = sum(rooms), memoryview(b"")
    for size, room in zip(sizes, rooms, strict=True):
        if not block or room > len(block):
            block = _allocate(max(room, min(left, _LARGE_BLOCK_BYTES)))
        yield block[:size]
        left, block = left - room, block[room:]


@functools.cache
def reuse_freed_chunks() -> None:
    """Has glibc keep freed chunks, as faulting memory in costs more than hashing it.

    It learns to from the first large block that is freed, so nothing need be set.
    """
    np.empty(_LARGE_BLOCK_BYTES, np.uint8)
