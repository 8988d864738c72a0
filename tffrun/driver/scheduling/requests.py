"""Writes the request for each shard of a pass."""

from tffrun.driver.assignment import Assignment
from tffrun.driver.scheduling.sharding import Shard
from tffrun.plan.passes import Choice, Options
from tffrun.plan.values import ResidentDataset
from tffrun.transport import passes, values
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.blobs import Blobs


class Requests:
    """Encodes what the shards have in common only once.

    Attributes:
        blobs: All that the requests so far refer to, which a worker may ask for.
    """

    def __init__(self, assignment: Assignment, options: Options) -> None:
        self.blobs, self._assignment = Blobs(), assignment
        self._common = passes.encode(assignment.pass_, options, self.blobs)
        self._common.key = assignment.key
        for value in assignment.shared:
            self._common.shared.append(values.encode(value, self.blobs))

    def objection(self, shard: Shard, revision: int) -> str:
        """Says what a worker with this revision of the protocol would do wrong."""
        if revision < 2 and self._common.engine == Choice.COMPILED:
            return "It has no compiled engine."
        if revision or not shard.owner:
            return ""
        own = (value for client in shard.clients for value in client.values)
        given = (*self._assignment.shared, *own)
        named = any(isinstance(v, ResidentDataset) and v.name for v in given)
        if named or self._assignment.pass_.kept:
            return "It would make anew, with other draws, a dataset that must stay."
        return ""

    def write(self, shard: Shard, *, one_at_a_time: bool) -> pb.Shard:
        message = pb.Shard(one_at_a_time=one_at_a_time)
        message.MergeFrom(self._common)
        for client in shard.clients:
            encoded = [values.encode(value, self.blobs) for value in client.values]
            message.clients.add(index=client.index, values=encoded)
        return message
