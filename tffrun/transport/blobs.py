"""Bytes that travel, and are cached, by their digest."""

import functools
import hashlib

from tffrun import errors
from tffrun.transport import protocol_pb2 as pb


class Malformed(errors.Error):
    """What came over the wire is not what the protocol allows."""


class Blob:
    """Bytes that nobody changes. They are hashed when first needed, and not copied."""

    def __init__(self, data: bytes | memoryview) -> None:
        self.data = data

    def __len__(self) -> int:
        return len(self.data)

    @functools.cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.data).digest()


class Blobs(dict[bytes, Blob]):
    """The blobs that go with a message, by digest."""

    def refer(self, blob: Blob) -> pb.BlobRef:
        self[blob.digest] = blob
        return pb.BlobRef(digest=blob.digest, size=len(blob))

    def resolve(self, reference: pb.BlobRef) -> Blob:
        if reference.digest not in self:
            raise Malformed("A message names a blob that did not come with it.")
        return self[reference.digest]
