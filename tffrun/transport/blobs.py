"""The blobs that go with a message."""

from tffrun.errors import Malformed
from tffrun.plan.blob import Blob
from tffrun.transport import protocol_pb2 as pb


class Blobs(dict[bytes, Blob]):
    """The blobs that go with a message, by digest."""

    def refer(self, blob: Blob) -> pb.BlobRef:
        self[blob.digest] = blob
        return pb.BlobRef(digest=blob.digest, size=len(blob))

    def resolve(self, reference: pb.BlobRef) -> Blob:
        if reference.digest not in self:
            raise Malformed("A message names a blob that did not come with it.")
        return self[reference.digest]
