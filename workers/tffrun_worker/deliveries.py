"""Cuts a shard into the runs of clients that a worker fetches at once.

One run is fetched while the one before is at work. So memory follows the runs, not the
shard.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from tffrun.execution.devices import Device
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport import values

_BYTES = 32 * 2**20
_CLIENTS = 512
# A GPU takes many clients in one call, so it is sent more at once.
_GPU_BYTES = 2**29
_GPU_CLIENTS = 1024


@dataclasses.dataclass
class Delivery:
    """Clients, and the blobs that they need, by digest."""

    clients: list[pb.Client] = dataclasses.field(default_factory=list)
    blobs: dict[bytes, pb.BlobRef] = dataclasses.field(default_factory=dict)
    nbytes: int = 0


def references(messages: Iterable[pb.Value]) -> dict[bytes, pb.BlobRef]:
    return {r.digest: r for message in messages for r in values.references(message)}


def cut(shard: pb.Shard, devices: Sequence[Device], room: int) -> Iterator[Delivery]:
    """Gives every slot a client, unless that takes over half of `room` bytes."""
    slots, nbytes, clients = sum(each.slots for each in devices), _BYTES, _CLIENTS
    if not devices[0].is_host and shard.engine != pb.Shard.TENSORFLOW:
        nbytes, clients = _GPU_BYTES, _GPU_CLIENTS * len(devices)
    if len(shard.clients) > 1:  # What all need, such as a graph, comes only once.
        first, last = (references(shard.clients[at].values) for at in (0, -1))
        nbytes += sum(first[digest].size for digest in first.keys() & last.keys())
    delivery = Delivery()
    for client in shard.clients:
        needed = references(client.values)
        more = sum(r.size for d, r in needed.items() if d not in delivery.blobs)
        count = len(delivery.clients)
        is_enough = count >= slots and (delivery.nbytes >= nbytes or count >= clients)
        is_full = delivery.nbytes + more > room // 2
        if count and (is_enough or is_full or shard.one_at_a_time):
            yield delivery
            delivery, more = Delivery(), sum(r.size for r in needed.values())
        delivery.clients.append(client)
        delivery.blobs |= needed
        delivery.nbytes += more
    if delivery.clients:
        yield delivery
