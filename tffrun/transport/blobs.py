"""The blobs that go with a message."""

from zlib_ng import zlib_ng

from tffrun.errors import Malformed
from tffrun.plan.blob import Blob
from tffrun.transport import protocol_pb2 as pb


class Blobs(dict[bytes, Blob]):
    """The blobs that go with a message, by digest."""

    def refer(self, blob: Blob, reference: pb.BlobRef | None = None) -> pb.BlobRef:
        """Adds `blob`, and fills in `reference`, which is quicker than copying one."""
        if reference is None:
            reference = pb.BlobRef()
        reference.digest = digest = blob.digest
        reference.size, self[digest] = len(blob.data), blob
        return reference

    def refer_to_tensor(self, content: Blob) -> pb.BlobRef:
        return self.refer(content)

    def references(self) -> list[pb.BlobRef]:
        return list(map(self.refer, list(self.values())))

    def resolve(self, reference: pb.BlobRef) -> Blob:
        if (blob := self.get(reference.digest)) is None:
            raise Malformed("A message names a blob that did not come with it.")
        return blob


class ChecksummedBlobs(Blobs):
    """A reply's. Its tensors are only guarded against damage, which costs far less."""

    def __init__(self) -> None:
        super().__init__()
        self._checksummed: dict[bytes, pb.BlobRef] = {}

    def refer_to_tensor(self, content: Blob) -> pb.BlobRef:
        name = str(len(self)).encode()
        self[name] = content
        self._checksummed[name] = pb.BlobRef(
            digest=name, size=len(content), crc32=zlib_ng.crc32(content.data)
        )
        return self._checksummed[name]

    def references(self) -> list[pb.BlobRef]:
        return [
            self._checksummed[name] if name in self._checksummed else self.refer(blob)
            for name, blob in list(self.items())
        ]
