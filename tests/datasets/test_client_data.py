"""Handles, and datasets made from ids, give what the plain datasets give on stock."""

import collections
import itertools
import sqlite3

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tests import models
from tests.computations import Dataset, at_clients, on_each_client, type_of
from tests.in_process import first_assignment
from tffrun.plan import values

simulated = tff.simulation.datasets
IDS = ["c", "a", "d", "b"]


def numbered(sizes=(7, 3, 12, 1)):
    return simulated.TestClientData(
        {
            name: collections.OrderedDict(y=np.arange(n) + 100 * at, x=np.arange(n))
            for at, (name, n) in enumerate(zip(IDS, sizes, strict=True))
        }
    )


def from_function(function):
    return simulated.ClientData.from_clients_and_tf_fn(IDS, function)


def code(client_id):
    return tf.cast(tf.strings.unicode_decode(client_id, "UTF-8")[0], tf.int64)


def collect(dataset):
    """Returns a dataset's integers in order, with -1 after each element."""

    def add(so_far, element):
        flat = (tf.reshape(each, [-1]) for each in tf.nest.flatten(element))
        return tf.concat([so_far, *flat, [-1]], 0)

    empty = tf.compat.v1.placeholder_with_default(tf.zeros([0], tf.int64), [None])
    return dataset.reduce(empty, add)


def read_out(data, ids=IDS):
    cohort = list(map(data.create_tf_dataset_for_client, ids))
    computation = tff.tensorflow.computation(collect, type_of(cohort[0]))
    return [each.tolist() for each in on_each_client(computation)(cohort)]


def usual(dataset):
    doubled = dataset.map(lambda record: (2 * record["x"], record["y"]))
    return doubled.shuffle(5, seed=3).repeat(2).batch(4).take(5)


def noisy(dataset):
    return dataset.map(lambda x: x + tf.random.uniform([], 0, 99, tf.int64, seed=1))


def database(folder):
    with sqlite3.connect(path := str(folder / "clients.sqlite")) as connection:
        connection.execute("CREATE TABLE client_metadata (client_id, split_name)")
        connection.execute(
            "CREATE TABLE examples (split_name, client_id, serialized_example_proto)"
        )
        for name in IDS:
            connection.execute("INSERT INTO client_metadata VALUES (?, '')", [name])
            rows = [(name, b"%d" % (n * ord(name))) for n in range(5)]
            connection.executemany("INSERT INTO examples VALUES ('', ?, ?)", rows)
    return simulated.SqlClientData(path).preprocess(
        lambda d: d.map(lambda text: tf.strings.to_number(text, tf.int64)).batch(2)
    )


OFFSETS = tf.constant([10, 20], tf.int64)
KINDS = {
    "arrays": lambda _: numbered().preprocess(usual),
    "files": database,
    "captures": lambda _: from_function(
        lambda c: Dataset.range(code(c) - 95)
    ).preprocess(lambda d: d.shuffle(4, seed=1).map(lambda x: x + OFFSETS)),
    "computed": lambda _: from_function(lambda c: Dataset.range(code(c) - 97)),
    "uncounted": lambda _: from_function(
        lambda c: Dataset.range(code(c) - 90).filter(lambda x: x > 0)
    ).preprocess(lambda d: d.take(d.cardinality() // 2)),
    "batched": lambda _: from_function(lambda c: Dataset.range(code(c) - 90).batch(4)),
    "reshuffled": lambda _: from_function(
        lambda c: Dataset.range(code(c) - 90).shuffle(9, seed=2)
    ).preprocess(lambda d: d.repeat(2)),
    "endless": lambda _: from_function(
        lambda c: Dataset.range(code(c), 102).repeat()
    ).preprocess(lambda d: d.take(9)),
    "seeded twice": lambda _: (
        from_function(lambda c: Dataset.range(code(c) - 95))
        .preprocess(noisy)
        .preprocess(noisy)
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_handles_give_the_plain_datasets_elements(
    cluster, stock, kind, tmp_path, caplog
):
    data = KINDS[kind](tmp_path)
    handles = cluster.client_data(data)

    assert handles.client_ids == data.client_ids
    assert handles.element_type_structure == data.element_type_structure
    assert read_out(handles) == read_out(handles) == stock(read_out, data)
    assert "cannot be traced" not in caplog.text


def test_preprocessing_that_needs_the_data_runs_for_each_client(cluster, stock, caplog):
    def halve(dataset):
        return dataset.take(len(dataset) // 2)

    handles = cluster.client_data(numbered()).preprocess(halve)

    assert read_out(handles) == stock(read_out, numbered().preprocess(halve))
    assert "halve cannot be traced once" in caplog.text


def test_global_seed_gives_the_plain_datasets_orders(cluster, stock):
    data = numbered().preprocess(lambda d: usual(d.shuffle(20)))
    handles, found = cluster.client_data(data), []
    try:
        for run in (lambda: read_out(handles), lambda: stock(read_out, data)):
            tf.random.set_seed(5)
            found.append([run(), run()])
    finally:
        tf.random.set_seed(None)

    assert found[0] == found[1]
    assert found[0][0] != found[0][1]


def test_unseeded_shuffle_follows_the_key_as_a_plain_one_does(cluster, addresses):
    data = numbered().preprocess(lambda d: d.shuffle(20).batch(3))
    with tffrun.seeded(1):
        first, second = (read_out(cluster.client_data(data)) for _ in range(2))
    with tffrun.connect(addresses, rewrites=False, seed=1):
        assert [first, second] == [read_out(data), read_out(data)]
    assert first != second


def test_client_is_read_once_when_sampled_and_traced_once(cluster):
    reads, traces = collections.Counter(), []

    def make(client_id):
        reads[client_id] += 1
        return Dataset.range(ord(client_id), ord(client_id) + 1)

    def preprocess(dataset):
        traces.append(dataset)
        return dataset.repeat(2)

    data = from_function(make)
    reads.clear()
    handles = cluster.client_data(data).preprocess(preprocess)
    assert not reads

    assert read_out(handles, "ab") == [[97, -1, 97, -1], [98, -1, 98, -1]]
    assert read_out(handles, "cb")[0] == [99, -1, 99, -1]
    assert (reads, len(traces)) == (dict.fromkeys("abc", 1), 1)


def test_generator_runs_on_the_driver_for_each_handle(cluster):
    numbers = itertools.count()
    data = from_function(
        lambda _: Dataset.from_generator(lambda: [next(numbers)], tf.int64, [])
    )

    assert read_out(cluster.client_data(data), "aa") == [[0, -1], [1, -1]]


def test_bad_arguments_are_named(cluster):
    handles = cluster.client_data(numbered())

    with pytest.raises(TypeError, match="ClientData, not a list"):
        cluster.client_data([])
    with pytest.raises(ValueError, match="no client with the id 'z'"):
        handles.create_tf_dataset_for_client("z")
    with pytest.raises(TypeError, match="must return a dataset, not a int"):
        handles.preprocess(lambda _: 1)
    with pytest.raises(KeyError, match="misspelt"):
        handles.preprocess(lambda d: d.map(lambda record: record["misspelt"]))


def population(count, size):
    random = np.random.default_rng(0)
    examples = next(iter(models.clients([count * size], count * size)[0]))
    x, y = (each.numpy() for each in examples)
    parts = np.split(random.permutation(len(y)), count)
    return simulated.TestClientData({str(i): (x[p], y[p]) for i, p in enumerate(parts)})


@pytest.mark.parametrize("engine", ["tensorflow", "compiled"])
def test_training_gives_stock_weights_and_records_travel_once(addresses, stock, engine):
    data = population(16, 60).preprocess(lambda d: d.shuffle(9, seed=1).batch(16))
    process, order = models.fed_avg(), np.random.default_rng(0).permutation(16)
    state = stock(process.initialize)

    def train(data, ids):
        cohort = [data.create_tf_dataset_for_client(str(each)) for each in ids]
        return process.next(state, cohort)

    with tffrun.connect(
        addresses[: 1 + (engine != "compiled")], engine=engine
    ) as cluster:
        handles = cluster.client_data(data)
        train(handles, range(16))
        found = train(handles, order)
        sent = cluster.timings()[-1].bytes_sent

    models.assert_close(found, stock(train, data, order))
    # An idle worker may take a shard from the home of its clients.
    assert sent < 16 * 60 * 36 * 4 * (0.1 if engine == "compiled" else 1)


def test_aggregate_that_minds_the_order_gets_the_cohorts(cluster):
    text = tff.TensorType(np.str_)
    join = tff.tensorflow.computation(lambda a, b: a + b, text, text)
    handles = cluster.client_data(from_function(lambda c: Dataset.from_tensors(c)))
    cohort = list(map(handles.create_tf_dataset_for_client, "abcddcba"))
    first = tff.tensorflow.computation(
        lambda d: d.get_single_element(), type_of(cohort[0])
    )
    same = tff.tensorflow.computation(lambda a: a, text)

    @tff.federated_computation(at_clients(type_of(cohort[0])))
    def spell(datasets):
        return tff.federated_aggregate(
            tff.federated_map(first, datasets), "", join, join, same
        )

    assert spell(cohort) == b"abcddcba"
    assert not first_assignment(spell, cohort).is_in_any_order


def test_fed_avg_may_take_its_clients_in_any_order(stock):
    process = models.fed_avg()
    arguments = stock(process.initialize), models.clients()

    assert first_assignment(process.next, *arguments).is_in_any_order


@pytest.mark.parametrize("kind", ["arrays", "files", "sliced"])
def test_ids_and_a_dataset_computation_give_stocks(cluster, stock, kind, tmp_path):
    def sliced(client_id):
        starts = tf.lookup.KeyValueTensorInitializer(IDS, [0, 5, 9, 20])
        first = tf.lookup.StaticHashTable(starts, -9)[tf.convert_to_tensor(client_id)]
        rows = tf.gather(np.arange(30), first + tf.range(6))
        return usual(Dataset.from_tensor_slices({"x": rows, "y": -rows}))

    data = from_function(sliced) if kind == "sliced" else KINDS[kind](tmp_path)
    make = data.dataset_computation
    computation = tff.simulation.compose_dataset_computation_with_computation(
        make,
        on_each_client(tff.tensorflow.computation(collect, make.type_signature.result)),
    )

    for _ in range(2):
        np.testing.assert_equal(computation(IDS), stock(computation, IDS))
    (own,) = first_assignment(computation, IDS).clients[0].values
    assert isinstance(own, values.Dataset)
    if kind != "files":
        with pytest.raises(tffrun.Error, match="failed at client 1"):
            computation(["a", "z"])
