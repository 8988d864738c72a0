import numpy as np
import pytest

import tffrun
from tffrun.records import partitions
from tffrun.records.sources import SplitById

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


def held_out(ids, sizes, seed=0):
    """Returns the places of each client's held-out records."""
    split, sizes = SplitById(0.2, seed), np.array(sizes)
    rows, others = (split.rows(ids, sizes, held_out=each) for each in (True, False))
    assert sorted([*rows, *others]) == list(range(sizes.sum()))
    starts = np.cumsum(sizes) - sizes
    return [
        tuple(rows[(at <= rows) & (rows < at + n)] - at)
        for at, n in zip(starts, sizes, strict=True)
    ]


@pytest.mark.parametrize("size", [1, 2, 7, 20])
def test_the_held_out_share_is_met_even_by_small_clients(size):
    counts = list(map(len, held_out(list(map(str, range(2000))), [size] * 2000)))

    assert np.mean(counts) == pytest.approx(0.2 * size, abs=0.04)
    assert max(counts) <= np.ceil(0.2 * size)


def test_each_place_is_as_likely_to_be_held_out():
    places = held_out(list(map(str, range(2000))), [10] * 2000)

    np.testing.assert_allclose(np.bincount(np.ravel(places)), 400, rtol=0.15)


def test_a_clients_split_follows_from_the_seed_and_its_id_alone():
    (alone,) = held_out(["b"], [50])

    assert held_out(["a", "b", "c"], [9, 50, 50])[1] == alone
    assert alone != held_out(["c"], [50])[0] and alone != held_out(["b"], [50], 1)[0]
    # Stored runs go on with it, so it may never change.
    assert held_out(["b"], [10]) == [(0, 7)]
