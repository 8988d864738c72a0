"""The corners of TFF's language, and what callers get for wrong arguments."""

import collections

import grpc
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tests.computations import (
    INTEGERS,
    Dataset,
    at_clients,
    at_server,
    integers,
    on_each_client,
    total,
    type_of,
)
from tests.in_process import graph_of
from tffrun.transport import framing

pytestmark = pytest.mark.usefixtures("cluster")

add = tff.tensorflow.computation(lambda a, b: a + b, np.int64, np.int64)
add_up = tff.tensorflow.computation(total, INTEGERS)
DTYPES = [np.bool_, np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16]
DTYPES += [np.uint32, np.uint64, np.float16, np.float32, np.float64, np.complex64]
DTYPES += [np.complex128]


def test_every_dtype_makes_the_round_trip_as_stock_gives_it(stock):
    values = [np.arange(200).astype(d) for d in DTYPES] + [d(1) for d in DTYPES]
    values += [np.zeros([0, 3], np.float32), np.array([["a", "bc"]]), "text"]
    types = [tff.TensorType(np.asarray(v).dtype.type, np.shape(v)) for v in values]
    echo = on_each_client(tff.tensorflow.computation(lambda x: x, tff.to_type(types)))

    for got, wanted in zip(*echo([values]), *stock(echo, [values]), strict=True):
        assert type(got) is type(wanted)
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_results_come_in_the_containers_that_stock_gives(stock):
    Pair = collections.namedtuple("Pair", "z a")

    @tff.federated_computation(at_clients(np.int64), at_server(np.int64))
    def mixed(values, offset):
        shared = tff.federated_broadcast(offset)
        zipped = tff.federated_zip(collections.OrderedDict(own=values, all=shared))
        return Pair([zipped, shared], (tff.federated_sum(values), ()))

    assert repr(mixed([1, 2], 5)) == repr(stock(mixed, [1, 2], 5))


def test_a_result_shares_no_memory_with_the_argument():
    echo = tff.federated_computation(lambda x: x, tff.TensorType(np.int64, [3]))
    given = np.arange(3)

    echo(given)[0] = 9

    assert given[0] == 0


@pytest.mark.parametrize(
    "type_spec, value",
    [
        (np.int32, 1.5),
        (np.int32, np.int64(1)),
        (np.int32, "1"),
        (np.int32, 2**40),
        (np.int32, object()),
        (tff.TensorType(np.int32, [2]), [1, 2, 3]),
        (tff.TensorType(np.int32, [2]), [1.0, 2.0]),
        (at_clients(np.int32), 1),
        (at_clients((np.int32, np.int32)), [(1, 2, 3)]),
        (INTEGERS, 1),
        (INTEGERS, Dataset.from_tensor_slices([1.0])),
        (at_clients(INTEGERS), [Dataset.range(3).batch(2)]),
        ((at_clients(np.int32), at_clients(np.int32)), ([1], [1, 2])),
    ],
)
def test_wrong_argument_raises_what_stock_raises(stock, type_spec, value):
    echo = tff.federated_computation(lambda x: x, tff.to_type(type_spec))
    with pytest.raises((TypeError, ValueError, NotImplementedError)) as expected:
        stock(echo, value)

    with pytest.raises(expected.type):
        echo(value)


def test_default_num_clients_applies_when_no_argument_has_clients(addresses):
    one = tff.tensorflow.computation(lambda: tf.constant(1))
    count = tff.federated_computation(
        lambda: tff.federated_sum(tff.federated_eval(one, tff.CLIENTS))
    )

    assert count() == 0
    with tffrun.connect(addresses, default_num_clients=7):
        assert count() == 7


def test_one_worker_sees_zero_once_and_never_merges(addresses):
    fail = tff.tensorflow.computation(lambda a, b: a * 0 - 1, np.int64, np.int64)
    same = tff.tensorflow.computation(lambda a: a, np.int64)

    @tff.federated_computation(at_clients(np.int64))
    def from_100(values):
        return tff.federated_aggregate(values, np.int64(100), add, fail, same)

    with tffrun.connect(addresses[:1]):
        assert from_100(list(range(50))) == 100 + 49 * 25


@pytest.mark.parametrize("dtypes", [["f4", "f4"], ["f8", "f8"], ["f4", "f8"]])
def test_unweighted_mean_is_stocks_to_the_bit(addresses, stock, dtypes):
    random = np.random.default_rng(0)
    values = [[random.normal(size=500).astype(d) for d in dtypes] for _ in range(7)]
    member = [tff.TensorType(np.dtype(d).type, [500]) for d in dtypes]
    mean = tff.federated_computation(
        lambda v: tff.federated_mean(v), at_clients(member)
    )

    with tffrun.connect(addresses[:1]) as cluster:
        for got, wanted in zip(mean(values), stock(mean, values), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)
    if len(set(dtypes)) == 1:
        assert cluster.timings()[-1].bytes_received < 2.5 * values[0][0].nbytes


def test_growing_accumulator_keeps_the_clients_in_order():
    vector = tff.TensorType(np.int64, [None])
    empty = tff.tensorflow.computation(lambda: tf.zeros([0], tf.int64))
    append = tff.tensorflow.computation(
        lambda v, x: tf.concat([v, [x]], 0), vector, np.int64
    )
    join = tff.tensorflow.computation(lambda a, b: tf.concat([a, b], 0), vector, vector)
    same = tff.tensorflow.computation(lambda v: v, vector)

    @tff.federated_computation(at_clients(np.int64))
    def collect(values):
        return tff.federated_aggregate(values, empty(), append, join, same)

    assert list(collect(list(range(1200)))) == list(range(1200))


def test_accumulator_may_be_a_dataset():
    empty = tff.tensorflow.computation(lambda: Dataset.range(0))
    join = tff.tensorflow.computation(lambda a, b: a.concatenate(b), INTEGERS, INTEGERS)
    same = tff.tensorflow.computation(lambda d: d, INTEGERS)

    @tff.federated_computation(at_clients(INTEGERS))
    def collect(datasets):
        return tff.federated_aggregate(datasets, empty(), join, join, same)

    joined = collect([integers(1, 2), integers(), integers(3), integers(4, 5)])

    assert list(joined.as_numpy_iterator()) == [1, 2, 3, 4, 5]


def test_clients_return_an_endless_dataset_that_holds_a_table():
    @tff.tensorflow.computation(INTEGERS)
    def translate(dataset):
        pairs = tf.lookup.KeyValueTensorInitializer(np.array([1, 2]), ["one", "two"])
        return dataset.map(tf.lookup.StaticHashTable(pairs, "many").lookup).repeat()

    (words,) = on_each_client(translate)([integers(2, 7)])

    assert list(words.take(3).as_numpy_iterator()) == [b"two", b"many", b"two"]


def test_argument_may_capture_a_table_or_a_variable_that_changes():
    pairs = tf.lookup.KeyValueTensorInitializer(np.array([1]), np.array([100]))
    table, offset = tf.lookup.StaticHashTable(pairs, 0), tf.Variable(np.int64(0))
    dataset = integers(1, 2).map(lambda x: table.lookup(x) + offset)

    assert on_each_client(add_up)([dataset]) == [100]
    offset.assign(5)
    assert on_each_client(add_up)([dataset]) == [110]
    (returned,) = on_each_client(
        tff.tensorflow.computation(lambda d: d.take(5), INTEGERS)
    )([dataset])
    assert list(returned.as_numpy_iterator()) == [105, 5]


def test_cached_and_repeated_pipelines_run():
    dataset = Dataset.range(5).cache().shuffle(5).repeat(2).prefetch(1)

    assert on_each_client(add_up)([dataset, dataset.filter(lambda x: x > 2)]) == [
        20,
        14,
    ]


def test_sequence_operators_keep_unsorted_names_apart():
    element = collections.OrderedDict(z=np.array([1, 2]), a=np.array([10, 20]))
    dataset = Dataset.from_tensor_slices(element)

    @tff.tensorflow.computation(type_of(dataset).element)
    def rename(e):
        return collections.OrderedDict(y=e["z"], b=e["a"] * 10)

    @tff.federated_computation(type_of(dataset))
    def sums(data):
        return tff.sequence_sum(data), tff.sequence_map(rename, data)

    summed, mapped = sums(dataset)

    assert summed == {"z": 3, "a": 30}
    assert list(mapped.as_numpy_iterator()) == [{"y": 1, "b": 100}, {"y": 2, "b": 200}]


def test_each_use_of_a_seeded_shuffle_starts_over():
    shuffle = tff.tensorflow.computation(lambda d: d.shuffle(50, seed=3), INTEGERS)
    first = tff.tensorflow.computation(lambda d: total(d.take(1)), INTEGERS)

    @tff.federated_computation(INTEGERS)
    def twice(dataset):
        shuffled = shuffle(dataset)
        return first(shuffled), first(shuffled), first(shuffled)

    assert len(set(*on_each_client(twice)([Dataset.range(50)]))) == 1


@pytest.mark.parametrize("in_a_reduce", [True, False])
def test_seeded_random_op_starts_over_on_each_call(any_cluster, in_a_reduce):
    def draw(dataset):
        if in_a_reduce:
            return dataset.reduce(
                0.0, lambda s, _: 2 * s + tf.random.uniform([], seed=5)
            )
        return tf.random.uniform([], seed=5)

    first_draw = tf.function(draw)(Dataset.range(3)).numpy()
    one_round = on_each_client(tff.tensorflow.computation(draw, INTEGERS))

    for _ in range(2):
        assert one_round([Dataset.range(3)] * 3) == [first_draw] * 3


def test_tensorflow_1_loops_and_branches_run_twice_in_one_stage(any_cluster):
    def count_to(limit):
        tally, base = tf.Variable(0), tf.Variable(100)

        def step(i):
            with tf.control_dependencies([tally.assign_add(i)]):
                return i + 1

        loop = tf.while_loop(lambda i: i < limit, step, [0])
        with tf.control_dependencies(tf.nest.flatten(loop)):
            return tf.cond(limit > 3, lambda: tally + base, lambda: tally + 0)

    tf.compat.v1.disable_control_flow_v2()
    try:
        counted = tff.tensorflow.computation(count_to, np.int32)
    finally:
        tf.compat.v1.enable_control_flow_v2()
    twice = tff.federated_computation(
        lambda x: (counted(x), counted(counted(x))), np.int32
    )

    assert "Switch" in {node.op for node in graph_of(counted).node}
    assert on_each_client(twice)([3, 4]) == [(3, 3), (106, 100 + 105 * 53)]


def test_deeply_nested_branches_do_not_starve_a_worker_of_threads():
    def nest(x, depth):
        return tf.cond(x > 0, lambda: nest(x, depth - 1) + 1, lambda: x) if depth else x

    deep = tff.tensorflow.computation(lambda x: nest(x, 14), np.int32)

    assert on_each_client(deep)([1] * 8) == [15] * 8


def test_each_call_gets_a_session_token_of_its_own():
    @tff.tensorflow.computation(np.int32)
    def token(_):
        return tf.identity(tff.framework.get_context_stack().current.session_token)

    assert len(set(on_each_client(token)([0, 0, 0]))) == 3


def test_functions_can_be_arguments():
    function = tff.FunctionType(np.int64, np.int64)
    twice = tff.federated_computation(lambda f, x: f(f(x)), function, np.int64)

    assert twice(tff.tensorflow.computation(lambda x: x * 3, np.int64), 2) == 18


def test_secure_sums_are_refused_unless_simulated(addresses):
    @tff.federated_computation(at_clients(np.int32))
    def secure(values):
        return (
            tff.federated_secure_sum(values, max_input=10),
            tff.federated_secure_sum_bitwidth(values, bitwidth=4),
            tff.backends.mapreduce.federated_secure_modular_sum(values, 7),
        )

    with pytest.raises(tffrun.Error, match="simulate_secure_sums=True"):
        secure([1])
    with tffrun.connect(addresses, simulate_secure_sums=True):
        assert secure(list(range(11))) == (55, 55, 55 % 7)
        with pytest.raises(grpc.RpcError, match="larger than maximum"):
            secure([1, 11])


def test_jax_is_refused():
    with pytest.raises(tffrun.Error, match=r"tff\.jax"):
        tff.jax.computation(lambda x: x + 1, np.int32)(1)


def test_python_callbacks_are_refused_on_the_driver(cluster):
    callback = tff.tensorflow.computation(
        lambda x: tf.py_function(abs, [x], tf.int64), np.int64
    )
    endless = Dataset.from_generator(
        lambda: iter(int, 1), output_signature=tf.TensorSpec([], tf.int64)
    )

    with pytest.raises(tffrun.Error, match="EagerPyFunc"):
        on_each_client(callback)([1])
    with pytest.raises(tffrun.Error, match=r"from_generator.*from_tensor_slices"):
        on_each_client(add_up)([endless])


def test_file_is_read_afresh_and_a_missing_one_names_the_way_out(tmp_path):
    file = tmp_path / "numbers"
    dataset = tf.data.TextLineDataset(str(file)).map(
        lambda line: tf.strings.to_number(line, tf.int64)
    )

    with pytest.raises(tffrun.Error, match=r"(?s)numbers.*same path on every worker"):
        on_each_client(add_up)([dataset])
    for number in (1, 2):
        file.write_text(f"{number}\n")
        assert on_each_client(add_up)([dataset] * 4) == [number] * 4


def test_failure_names_the_client_and_the_worker_and_is_tried_only_plainly(
    addresses, tmp_path
):
    @tff.tensorflow.computation(np.int32)
    def checked(x):
        name = tf.as_string(x) + "-" + tf.as_string(tf.timestamp(), precision=6)
        with tf.control_dependencies([tf.io.write_file(f"{tmp_path}/" + name, "")]):
            check = tf.debugging.assert_less(x, 9, message="too big")
        with tf.control_dependencies([check]):
            return tf.identity(x)

    with tffrun.connect(addresses[:1]), pytest.raises(grpc.RpcError) as failure:
        on_each_client(checked)([1, 2, 9, 3])

    assert isinstance(failure.value, tffrun.Error)
    assert failure.value.code() is grpc.StatusCode.INTERNAL
    assert f"at client 2, on the worker {addresses[0]}: " in failure.value.details()
    assert "too big" in failure.value.details()
    assert len(list(tmp_path.glob("9-*"))) == 2  # With the rewrites, and without.
    with pytest.raises(grpc.RpcError, match=r"(?s)at the server.*too big"):
        checked(9)


def test_tensors_larger_than_a_chunk_and_than_the_cache_are_averaged(
    start_worker, monkeypatch
):
    worker = start_worker(
        "--cache_megabytes=1", "--grpc_max_message_length_megabytes=1"
    )
    monkeypatch.setattr(framing, "CHUNK_BYTES", 9973)
    model = tff.TensorType(np.float32, [2_000_001])

    @tff.tensorflow.computation(model, INTEGERS)
    def shift(weights, dataset):
        return weights + tf.cast(total(dataset), tf.float32)

    @tff.federated_computation(at_server(model), at_clients(INTEGERS))
    def average(weights, datasets):
        shifted = tff.federated_map(shift, (tff.federated_broadcast(weights), datasets))
        return tff.federated_mean(shifted)

    weights = np.arange(2_000_001, dtype=np.float32)
    ones = Dataset.from_tensor_slices(np.ones(200_000, np.int64))
    with tffrun.connect(worker.address) as cluster:
        for _ in range(2):
            result = average(weights, [ones, integers(2)])
            np.testing.assert_array_equal(result, weights + 100_001)
        assert cluster.status()[0].cache_bytes <= 2**20
