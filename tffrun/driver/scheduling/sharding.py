"""Splits a cohort into shards.

The split depends only on the cohort, its sizes and the configured number of
workers. So the order of a floating-point sum does not depend on who is alive.
"""

import dataclasses
from collections.abc import Sequence

from tffrun import errors
from tffrun.plan.clients import Client
from tffrun.plan.values import ResidentDataset, Value

# More shards even out slow workers, but each sends back a whole set of accumulators.
_SHARDS_PER_WORKER = 4
_MAX_BYTES_TO_MERGE = 64 * 2**20
_BYTES_FOR_ANY_CLIENT = 1024


@dataclasses.dataclass(frozen=True)
class Shard:
    clients: Sequence[Client]
    owner: str | None = None  # The only worker that can run it, if it is bound.

    @property
    def size(self) -> int:
        return sum(map(_size, self.clients))

    def __str__(self) -> str:
        first, last = self.clients[0].index, self.clients[-1].index
        return f"client {first}" if first == last else f"clients {first} to {last}"


def split(
    clients: Sequence[Client], shared: Sequence[Value], num_workers: int
) -> list[Shard]:
    groups: dict[str | None, list[Client]] = {}
    for client in clients:
        groups.setdefault(_owner(client, shared), []).append(client)
    if num_workers == 1:
        return [Shard(clients, next(filter(None, groups), None))]

    # What is aggregated is about as large as what is broadcast.
    affordable = _MAX_BYTES_TO_MERGE // (num_workers * _nbytes(shared) + 1)
    count = num_workers * max(1, min(_SHARDS_PER_WORKER, affordable))
    return [
        Shard(run, owner)
        for owner, group in groups.items()
        for run in _even_runs(group, 1 if owner else count)
    ]


def _even_runs(clients: Sequence[Client], count: int) -> list[list[Client]]:
    """Each client goes to the run in which the middle of its bytes falls."""
    sizes = [_size(client) for client in clients]
    total, before = sum(sizes), 0
    runs: dict[int, list[Client]] = {}
    for client, size in zip(clients, sizes, strict=True):
        runs.setdefault((2 * before + size) * count // (2 * total), []).append(client)
        before += size
    return list(runs.values())


def _owner(client: Client, shared: Sequence[Value]) -> str | None:
    owners = {
        v.owner for v in (*client.values, *shared) if isinstance(v, ResidentDataset)
    }
    if len(owners) > 1:
        raise errors.Error(
            f"Client {client.index} needs data from both {' and '.join(sorted(owners))}"
            ", but a client runs on one worker."
        )
    return owners.pop() if owners else None


def _size(client: Client) -> int:
    return _BYTES_FOR_ANY_CLIENT + _nbytes(client.values)


def _nbytes(values: Sequence[Value]) -> int:
    return sum(v.nbytes for v in values if not isinstance(v, ResidentDataset))
