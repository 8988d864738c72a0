"""Writes the request for each shard of a pass."""

import threading
from collections.abc import Iterator, Mapping

import cachetools

from tffrun.driver import claims
from tffrun.driver.assignment import Assignment
from tffrun.driver.scheduling.sharding import Shard
from tffrun.plan import keys
from tffrun.plan.blob import Blob
from tffrun.plan.passes import Options
from tffrun.transport import framing, passes, values
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.blobs import Blobs
from tffrun.transport.links import Link

# Beside a larger broadcast, waiting to be asked for it costs nothing.
_MAX_ENCLOSED_BYTES = 16 * 2**20
_DIGESTS_KEPT = 2**14


class Named:
    """The blobs that a driver's passes have lately shared. Any thread may use it.

    Attributes:
        secret: Under which a guarded worker keeps this driver's blobs from others.
    """

    def __init__(self) -> None:
        self.secret = keys.random()
        self._digests: cachetools.LRUCache[bytes, bool]
        self._digests = cachetools.LRUCache(_DIGESTS_KEPT)
        self._lock = threading.Lock()

    def add(self, blobs: Blobs) -> list[Blob]:
        """Returns those that are new, unless they are too many to tell."""
        if len(blobs) > _DIGESTS_KEPT // 4:
            return []
        with self._lock:
            new = [blob for name, blob in blobs.items() if name not in self._digests]
            self._digests.update(dict.fromkeys(blobs, True))
        return new


class Requests:
    """Encodes what the shards have in common only once.

    Attributes:
        blobs: All that the requests so far refer to, which a worker may ask for.
    """

    def __init__(
        self,
        assignment: Assignment,
        options: Options,
        named: Named,
        masking: Mapping[Link, pb.Masking],
    ) -> None:
        self.blobs, self._masking = Blobs(), masking
        self._common = passes.encode(assignment.pass_, options, self.blobs)
        self._common.key, self._common.driver = assignment.key, named.secret
        self._common.claims.CopyFrom(claims.current())
        for value in assignment.shared:
            values.encode(value, self.blobs, self._common.shared.add())
        # What has changed since an earlier round is on no worker, so it goes unasked.
        new = named.add(self.blobs)
        is_first = assignment.pass_.work.graph.digest in (blob.digest for blob in new)
        is_large = sum(map(len, new)) > _MAX_ENCLOSED_BYTES
        self._enclosed = [] if is_first or is_large else new
        self._served: set[Link] = set()

    def write(
        self, shard: Shard, link: Link, *, one_at_a_time: bool
    ) -> Iterator[bytes]:
        """Returns the chunks that open a call to that worker."""
        masking = self._masking.get(link) if shard.owner else None
        message = pb.Shard(one_at_a_time=one_at_a_time, masking=masking)
        message.MergeFrom(self._common)
        for client in shard.clients:
            add = message.clients.add(index=client.index).values.add
            for value in client.values:
                values.encode(value, self.blobs, add())
        enclosed = [] if link in self._served else self._enclosed
        self._served.add(link)
        message.enclosed.extend(blob.digest for blob in enclosed)
        return framing.chunks(message, enclosed)
