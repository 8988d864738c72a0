import numpy as np
import pytest

import tffrun
from tffrun.apps.data import partitions

LABELS = np.arange(2000) % 10


def deal(partition, labels=LABELS, clients=20):
    return partitions.deal(partition, labels, clients, np.random.default_rng(0))


def share_of_commonest_label(clients):
    return np.mean([np.bincount(LABELS[r]).max() / len(r) for r in clients.values()])


@pytest.mark.parametrize("partition", ["iid", "shards", "dirichlet:0.001"])
@pytest.mark.parametrize(
    "labels", [LABELS, LABELS.astype(bytes).astype(object), np.linspace(0, 1, 2000)]
)
def test_every_record_goes_to_one_client_and_none_is_empty(partition, labels):
    clients = deal(partition, labels, 30)
    assert len(clients) == 30 and all(map(len, clients.values()))
    assert sorted(np.concatenate(list(clients.values()))) == list(range(2000))


def test_shards_give_a_client_two_labels_at_most():
    counts = [len(set(LABELS[rows])) for rows in deal("shards").values()]
    assert max(counts) == 2


def test_a_smaller_alpha_is_more_skewed():
    assert share_of_commonest_label(deal("iid")) < 0.2
    assert share_of_commonest_label(deal("dirichlet:100")) < 0.2
    assert share_of_commonest_label(deal("dirichlet:0.05")) > 0.6


def test_too_few_records_are_refused():
    with pytest.raises(tffrun.Error, match="too few for --clients=1001"):
        deal("shards", clients=1001)


@pytest.mark.parametrize(("size", "held"), [(1, 0), (2, 20), (20, 200)])
def test_the_held_out_share_is_met_and_apart_even_for_small_clients(size, held):
    clients = {str(n): np.arange(size) + n * size for n in range(50)}
    train, test = partitions.hold_out(clients, 0.2, np.random.default_rng(0))
    assert sum(map(len, test.values())) == held
    for client, rows in clients.items():
        assert len(train[client])
        assert sorted([*train[client], *test.get(client, [])]) == rows.tolist()
