"""Splits a cohort into shards.

The split depends only on the cohort, its sizes and the configured
workers. So the order of a floating-point sum does not depend on who is alive.
"""

import dataclasses
import functools
from collections.abc import Sequence

from tffrun import errors
from tffrun.plan.clients import Client
from tffrun.plan.values import ON_A_WORKER, Dataset, Value, bytes_to_send

# More shards even out slow workers, but each sends back a whole set of accumulators.
_SHARDS_PER_WORKER = 4
_MAX_BYTES_TO_MERGE = 64 * 2**20
_BYTES_FOR_ANY_CLIENT = 1024
_LEEWAY = 1.1  # How far a home may exceed its share of the bytes.


@dataclasses.dataclass(frozen=True)
class Shard:
    clients: Sequence[Client]
    owner: str | None = None  # The only worker that can run it, if it is bound.
    home: int | None = None  # The number of the one that is likely to have its data.

    @functools.cached_property
    def size(self) -> int:
        return sum(map(_size, self.clients))

    def __str__(self) -> str:
        first, last = self.clients[0].index, self.clients[-1].index
        return f"client {first}" if first == last else f"clients {first} to {last}"


def split(
    clients: Sequence[Client],
    shared: Sequence[Value],
    num_workers: int,
    *,
    in_any_order: bool = False,
    vectorised: bool = False,
) -> list[Shard]:
    """With `in_any_order`, clients that have a home are grouped by it.

    `vectorised` says that GPUs may run a shard's clients at once. More shards would
    then make each call narrower and no quicker, so a worker gets one.
    """
    groups: dict[str | None, list[Client]] = {}
    for client in clients:
        groups.setdefault(owner(client, shared), []).append(client)
    if num_workers == 1:
        return [Shard(clients, next(filter(None, groups), None))]

    # What is aggregated is about as large as what is broadcast.
    affordable = _MAX_BYTES_TO_MERGE // (num_workers * bytes_to_send(shared) + 1)
    most = 1 if vectorised else _SHARDS_PER_WORKER
    count = num_workers * max(1, min(most, affordable))
    if in_any_order and None not in map(_home, clients) and list(groups) == [None]:
        return [
            Shard(run, home=home)
            for home, group in enumerate(_by_home(clients, num_workers))
            for run in _even_runs(group, count // num_workers)
        ]
    return [
        Shard(run, site)
        for site, group in groups.items()
        for run in _even_runs(group, 1 if site else count)
    ]


def _by_home(clients: Sequence[Client], num_workers: int) -> list[list[Client]]:
    """Sends a client elsewhere only if its home has more than its share already."""
    share = sum(map(_size, clients)) / num_workers
    loads, homes, strays = [0] * num_workers, {}, []
    for client in sorted(clients, key=_size, reverse=True):
        home = (_home(client) or 0) % num_workers
        if loads[home] and loads[home] + _size(client) / 2 > _LEEWAY * share:
            strays.append(client)
        else:
            homes[client.index] = home
            loads[home] += _size(client)
    for client in strays:
        homes[client.index] = home = loads.index(min(loads))
        loads[home] += _size(client)
    groups: list[list[Client]] = [[] for _ in loads]
    for client in clients:
        groups[homes[client.index]].append(client)
    return groups


def _home(client: Client) -> int | None:
    homes = (v.home for v in client.values if isinstance(v, Dataset))
    return next((home for home in homes if home is not None), None)


def _even_runs(clients: Sequence[Client], count: int) -> list[list[Client]]:
    """Each client goes to the run in which the middle of its bytes falls."""
    sizes = [_size(client) for client in clients]
    total, before = sum(sizes), 0
    runs: dict[int, list[Client]] = {}
    for client, size in zip(clients, sizes, strict=True):
        runs.setdefault((2 * before + size) * count // (2 * total), []).append(client)
        before += size
    return list(runs.values())


def owner(client: Client, shared: Sequence[Value]) -> str | None:
    """Returns the only worker that can run the client, if it is bound to one."""
    owners = {v.owner for v in (*client.values, *shared) if isinstance(v, ON_A_WORKER)}
    if len(owners) > 1:
        raise errors.Error(
            f"Client {client.index} needs data from both {' and '.join(sorted(owners))}"
            ", but a client runs on one worker."
        )
    return owners.pop() if owners else None


def _size(client: Client) -> int:
    return _BYTES_FOR_ANY_CLIENT + client.nbytes
