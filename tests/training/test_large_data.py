"""Data that is surveyed by a sample, and read as rounds need it."""

import collections
import itertools
import json
import threading
from concurrent import futures

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tffrun.apps import client_data
from tffrun.apps.training import at_driver, prefetch
from tffrun.records.options import ReadOptions


class Towns(tff.simulation.datasets.ClientData):
    """Client n has the five numbers from 10 n on. `odd` has other columns for some."""

    serializable_dataset_fn = None

    def __init__(self, count, odd=None):
        self.count, self.odd, self.read = count, odd or {}, set()

    @property
    def client_ids(self):
        return [str(n) for n in range(self.count)]

    @property
    def element_type_structure(self):
        return tf.data.Dataset.from_tensor_slices(self.columns("0")).element_spec

    def columns(self, client):
        x = 10.0 * int(client) + np.arange(5)
        usual = {"x": x, "kind": np.array(list("ababa")), "y": np.arange(5) % 2}
        return collections.OrderedDict(usual | self.odd.get(client, {}))

    def create_tf_dataset_for_client(self, client):
        self.read.add(client)
        return tf.data.Dataset.from_tensor_slices(self.columns(client))


def numbers(cohort, encoding):
    scale = encoding.numbers["x"]
    encoded = [b["x"][0]["numbers"][:, 0] for d in cohort.datasets for b in d]
    return np.round(np.concatenate(encoded) * scale.deviation + scale.mean).tolist()


def all_numbers(data):
    parts = data.train.for_evaluation(), data.held_out_by_client.for_evaluation()
    return sorted(x for part in parts for x in numbers(part, data.encoding))


def test_only_a_sample_of_many_clients_is_read_and_it_gives_the_encoding(
    federate, monkeypatch
):
    monkeypatch.setattr(at_driver, "_MOST_CLIENTS", 20)
    towns = Towns(2000)
    data = federate(data=lambda: towns)
    assert (data.settings.survey_clients, data.settings.clients) == (20, 2000)
    sample = sorted(towns.read - set(towns.client_ids[:5]))  # Those are read twice.
    assert len(sample) == 20

    train = numbers(data.train.for_evaluation(sample), data.encoding)
    held_out = numbers(data.held_out.for_evaluation(), data.encoding)
    assert data.encoding.numbers["x"].mean == pytest.approx(np.mean(train))
    assert len(held_out) == 20
    assert sorted(train + held_out) == sorted(
        x for client in sample for x in towns.columns(client)["x"]
    )


def test_a_file_gives_all_its_classes_whatever_the_sample(federate, tmp_path):
    y = np.array([0, 1] * 50 + [7, np.nan])
    np.savez(tmp_path / "a.npz", x=np.arange(102), y=y)
    data = federate(data=tmp_path / "a.npz", clients=10, survey_clients=2)
    assert data.encoding.target.classes == [0, 1, 7]
    assert all_numbers(data) == list(range(101))


def test_clients_that_shuffle_themselves_are_read_whole(federate, caplog):
    def clients():
        return Towns(8).preprocess(lambda data: data.shuffle(5))

    data = federate(data=clients, survey_clients=2)
    assert len(set(all_numbers(data))) == 40
    assert "change from one read to the next" in caplog.text


def test_what_the_sample_missed_is_said_and_the_remedy_works(
    cluster, tmp_path, caplog, capsys
):
    nothing = {name: values[:0] for name, values in Towns(1).columns("0").items()}
    odd = {"3": {"y": np.full(5, 7), "kind": np.array(["c"] * 5)}, "5": nothing}
    towns = Towns(12, odd)
    settings = {"data": lambda: towns, "model": "logreg", "survey_clients": 3}
    settings |= {"clients_per_round": 12, "rounds": 2, "out": tmp_path}
    with pytest.raises(tffrun.Error, match=r"Client '3'.* label 7.* --extra_classes"):
        tffrun.train(cluster, **settings)

    result = tffrun.train(
        cluster, **settings, extra_classes=["7"], eval_clients=True, profile=True
    )

    assert caplog.text.count("'kind' has values that the sample did not") == 1
    assert json.loads((tmp_path / "encoding.json").read_text())["classes"] == [0, 1, 7]
    clients = pd.read_csv(tmp_path / "clients.csv", index_col="client")
    assert sorted(clients.index) == [n for n in range(12) if n != 5]
    columns = towns.columns("3")
    chances = result.model({name: columns[name] for name in ("x", "kind")})[:, 2]
    row = clients.loc[3]
    assert (row.train_examples, row.eval_examples) == (4, 1)
    assert 4 * row.train_loss + row.eval_loss == pytest.approx(
        -np.log(chances).sum(), rel=1e-4
    )
    profile = capsys.readouterr().out
    for part in ("waiting for workers", "evaluating each client", "The longest part"):
        assert part in profile


@pytest.mark.parametrize(
    "odd, message",
    [
        ({"x": np.ones((5, 2))}, "client '1500' has records of the shapes"),
        ({"x": np.ones(4)}, "client '1500' cannot be read. ValueError"),
    ],
)
def test_client_that_cannot_be_read_is_named(federate, odd, message):
    data = federate(data=lambda: Towns(2000, {"1500": odd}), survey_clients=3)

    with pytest.raises(tffrun.Error, match=message):
        data.train.for_evaluation(["1500"])


def test_round_of_empty_clients_changes_nothing(cluster, tmp_path):
    nothing = {name: column[:0] for name, column in Towns(1).columns("0").items()}
    towns = Towns(1200, {str(n): nothing for n in range(1, 1200, 2)})
    sizes = {"clients_per_round": 1, "survey_clients": 9, "eval_every": 1, "rounds": 6}

    result = tffrun.train(data=lambda: towns, model="logreg", out=tmp_path, **sizes)

    pairs = itertools.pairwise(result.history)
    idle = [(a, b) for a, b in pairs if "train_loss" not in b]
    assert idle
    assert all(a["eval_loss"] == b["eval_loss"] for a, b in idle)


def test_two_threads_can_read_clients_at_once(monkeypatch):
    """`--algorithm=local` evaluates on one, while the other reads the next round."""
    monkeypatch.setattr(client_data, "_CACHED_BYTES", 5000)
    (clients,) = client_data.deliver(Towns(1001), ReadOptions(most_bytes=0), "towns")
    cache, inside = clients.read.cache, []
    store = type(cache).__setitem__

    def watched(self, *item):
        inside.append(clients.read.cache_lock.locked())
        store(self, *item)

    monkeypatch.setattr(type(cache), "__setitem__", watched)
    with futures.ThreadPoolExecutor(2) as threads:
        read = list(threads.map(clients.read, map(str, range(20))))

    assert [sheet.columns["x"][0] for sheet in read] == list(range(0, 200, 10))
    assert len(inside) >= 20 and all(inside)


def test_the_next_item_is_made_unasked_and_its_error_waits_for_its_turn():
    begun = threading.Event()

    def inverse(number):
        if not number:
            begun.set()
        return 1 / number

    with prefetch.mapping(inverse, [2, 0]) as results:
        assert next(results) == 0.5
        assert begun.wait(60)
        with pytest.raises(ZeroDivisionError):
            next(results)
