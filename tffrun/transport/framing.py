"""Carries messages and blobs of any size over a stream of small chunks."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

from tffrun.errors import Malformed
from tffrun.plan.blob import Blob
from tffrun.transport import protocol_pb2 as pb

CHUNK_BYTES = 1000_000
MAX_MESSAGE_BYTES = 256 * 2**20
_ALIGNMENT = 64  # TensorFlow copies a buffer that is aligned any less.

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
        size = int.from_bytes(self._read(4), "big")
        if size > MAX_MESSAGE_BYTES:
            raise Malformed(
                f"A message of {size} bytes is over the limit of {MAX_MESSAGE_BYTES}."
            )
        try:
            return kind.FromString(bytes(self._read(size)))
        except DecodeError as error:
            raise Malformed(f"A {kind.__name__} cannot be read: {error}") from None

    def blob(self, reference: pb.BlobRef) -> Blob:
        blob = Blob(self._read(reference.size))
        if blob.digest != reference.digest:
            raise Malformed("A blob does not match its digest.")
        return blob

    def _read(self, size: int) -> memoryview:
        padded = np.empty(size + _ALIGNMENT, np.uint8)
        start = -padded.ctypes.data % _ALIGNMENT
        target, filled = padded.data[start : start + size], 0
        while filled < size:
            if not self._rest:
                chunk = next(self._stream, None)
                if chunk is None:
                    raise Malformed("The stream ended early.")
                self._rest = memoryview(chunk)
            piece = self._rest[: size - filled]
            target[filled : filled + len(piece)] = piece
            self._rest, filled = self._rest[len(piece) :], filled + len(piece)
        return target
