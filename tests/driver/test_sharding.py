"""A cohort is split by its sizes and the configured workers, and by nothing else."""

import hypothesis
import numpy as np
import pytest
import tensorflow_federated as tff
from hypothesis import strategies as st

import tffrun
from tests.computations import at_clients
from tffrun.driver.scheduling import sharding
from tffrun.plan.blob import Blob
from tffrun.plan.clients import Client
from tffrun.plan.values import Dataset, ResidentDataset


def sized(nbytes):
    return np.broadcast_to(np.uint8(0), nbytes)


def split(values, workers, shared=()):
    clients = [Client(index, [value]) for index, value in enumerate(values)]
    return sharding.split(clients, shared, workers)


def indices(shards):
    return [[client.index for client in shard.clients] for shard in shards]


@hypothesis.settings(derandomize=True, database=None, deadline=None)
@hypothesis.given(st.lists(st.integers(0, 10**6), min_size=1), st.integers(1, 9))
def test_each_client_is_in_one_shard_in_order_and_shards_are_even(sizes, workers):
    shards = split(map(sized, sizes), workers)

    assert [i for shard in indices(shards) for i in shard] == list(range(len(sizes)))
    assert len(shards) <= 4 * workers
    if workers > 1:
        fair = sum(shard.size for shard in shards) / (4 * workers)
        assert max(shard.size for shard in shards) <= fair + max(sizes) + 1024


def test_one_worker_gets_one_shard():
    assert indices(split(map(sized, [5] * 9), 1)) == [list(range(9))]


def test_each_gpu_worker_gets_one_shard_so_that_its_groups_are_wide(start_worker):
    workers = [start_worker("--device=xla_cpu").address for _ in range(2)]
    kind = tff.TensorType(np.int32)
    same = tff.tensorflow.computation(lambda total, _: total + 0, kind, kind)
    add = tff.tensorflow.computation(lambda a, b: a + b, kind, kind)

    @tff.federated_computation(at_clients(np.int32))
    def count_shards(values):
        """Each starts from 1."""
        report = tff.tensorflow.computation(lambda total: total, kind)
        return tff.federated_aggregate(values, 1, same, add, report)

    counts = []
    for engine in ("auto", "tensorflow"):
        with tffrun.connect(workers, engine=engine):
            counts.append(count_shards([0] * 16))

    assert counts == [2, 8]


def test_large_client_gets_a_shard_to_itself():
    assert [2] in indices(split(map(sized, [1, 1, 10**6, 1, 1]), 2))


def test_large_model_gets_fewer_shards():
    counts = [len(split(map(sized, [5] * 99), 2, [sized(n)])) for n in (1, 2**30)]

    assert counts == [8, 2]


def test_resident_clients_go_to_their_owners():
    values = [ResidentDataset("id", owner=owner) for owner in "aba"]

    shards = split([*values, sized(1)], 2)

    assert indices(shards) == [[0, 2], [1], [3]]
    assert [shard.owner for shard in shards] == ["a", "b", None]


def test_client_cannot_need_two_owners():
    here, there = (ResidentDataset("id", owner=owner) for owner in "ab")

    with pytest.raises(tffrun.Error, match="Client 0 needs data from both a and b"):
        split([here], 2, [there])


def homes(numbers, *, in_any_order=True):
    cohort = [Dataset(Blob(b""), (), home=number) for number in numbers]
    clients = [Client(index, [value]) for index, value in enumerate(cohort)]
    shards = sharding.split(clients, [], 2, in_any_order=in_any_order)
    found = {client.index: shard.home for shard in shards for client in shard.clients}
    return [found[index] for index in range(len(numbers))]


def test_clients_go_home_wherever_they_are_in_the_cohort():
    assert homes([4, 7, 9, 2, 6, 1]) == [0, 1, 1, 0, 0, 1]


def test_crowded_home_passes_clients_on():
    assert homes([2] * 10) == [0] * 6 + [1] * 4


def test_homes_do_not_count_where_the_order_matters():
    assert homes([4, 7, 9, 2], in_any_order=False) == [None] * 4
