"""The compiled engine gives the plain path's answer, or leaves the client to it."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tests import models
from tests.compiled.both import (
    COMPILED,
    CPU,
    VECTORISED,
    agree,
    assigned,
    clients,
    compiled_steps,
    compiler_of,
    new_worker,
    summing,
)
from tests.computations import Dataset, at_clients, total
from tests.in_process import finished_shard, first_assignment
from tffrun.engines.compiled import cost_model, prepared
from tffrun.engines.compiled.store import Store
from tffrun.engines.contract import Refused
from tffrun.engines.shard_loop import ClientFailed
from tffrun.execution.devices import Device
from tffrun.plan.passes import Choice, Options

AUTO = Options(engine=Choice.AUTO)
mean = summing(lambda x, _: tf.reduce_mean(x, 0))


@pytest.fixture
def compiling_pays(monkeypatch):
    monkeypatch.setattr(cost_model, "ROUNDS", 10**9)


@pytest.mark.parametrize(
    "device, kind, options",
    [
        (CPU, "dropout", {"loop": models.Loop.DATASET_ITERATOR}),
        (VECTORISED, "recurrent", {"momentum": 0.9}),
        (VECTORISED, "convolutional", {"functional": True}),
        (CPU, "embedding", {}),
    ],
)
def test_fed_avg_agrees_for_clients_of_any_size(cluster, device, kind, options):
    process, sizes = models.fed_avg(kind, **options), (12, 3, 22, 0, 5)
    given = first_assignment(process.next, process.initialize(), models.clients(sizes))

    assert agree(given, new_worker(device), tolerance=1e-5).compiled == len(sizes)


@pytest.mark.parametrize("device", [CPU, VECTORISED])
@pytest.mark.parametrize(
    "policy, tolerance", [("mixed_bfloat16", 2e-2), ("mixed_float16", 2e-3)]
)
def test_fed_avg_in_mixed_precision_agrees(cluster, device, policy, tolerance):
    def model():
        layers = [
            models.layers.Conv1D(4, 3, activation="relu", dtype=policy),
            models.layers.Dropout(0.25, dtype=policy),
            models.layers.GRU(4, dtype=policy),
            models.layers.Dense(3, dtype="float32"),
        ]
        network = tf.keras.Sequential([models.layers.InputLayer((6, 6)), *layers])
        return tff.learning.models.from_keras_model(
            network, models.loss(), models.BATCH
        )

    optimizer = tff.learning.optimizers.build_sgdm(0.1)
    process = tff.learning.algorithms.build_weighted_fed_avg(model, optimizer)
    given = first_assignment(process.next, process.initialize(), models.clients([7, 8]))

    assert agree(given, new_worker(device), tolerance=tolerance).compiled == 2


@pytest.mark.parametrize("device", [CPU, VECTORISED])
def test_overflow_in_float16_shows_as_loss_scaling_needs(device):
    def step(x, _):
        scaled = tf.cast(x, tf.float16) * 60_000
        return tf.math.is_finite(tf.cast(scaled, tf.float32) / 60_000)

    assert agree(assigned(summing(step), clients()), new_worker(device)).compiled == 3


@pytest.mark.parametrize("device", [CPU, VECTORISED])
def test_missing_label_times_its_mask_is_nan_and_a_whole_quotient_is_whole(device):
    def step(x, y):
        mask = tf.cast(tf.math.is_finite(x), tf.float32)
        return x * mask, (41 * tf.cast(y, tf.float32)) // 41

    datasets = clients((7, 5))
    datasets[1] = datasets[1].map(lambda x, y: (x * np.nan, y))

    assert agree(assigned(summing(step), datasets), new_worker(device)).compiled == 2


@pytest.mark.parametrize("device", [CPU, VECTORISED])
def test_neither_padding_nor_a_neighbours_nan_leaks(device):
    def step(x, y):
        spread = tf.math.log(tf.abs(x)) / x  # Of a row of zeros, that is not finite.
        return tf.matmul(spread, x, transpose_a=True), tf.reduce_max(-tf.abs(x)), y + 1

    datasets = clients((7, 5, 2))
    datasets[1] = datasets[1].map(lambda x, y: (x * np.nan, y))
    given = assigned(summing(step), datasets)

    assert agree(given, new_worker(device)).compiled == 3
    results, _ = finished_shard(given, new_worker(device), COMPILED)
    assert [np.isfinite(each).all() for each in results] == [True, False, True]


def asserting(x, y):
    with tf.control_dependencies([tf.debugging.assert_less(y, np.int64(3), "Too big")]):
        return tf.identity(x)


def within_a_loop(x, y):
    return tf.while_loop(
        lambda n, _: n < 2, lambda n, x: (n + 1, asserting(x, y)), (0, x)
    )


@pytest.mark.parametrize(
    "step, device, message",
    [
        (asserting, CPU, "Too big"),
        (within_a_loop, VECTORISED, "Too big"),
        (
            lambda x, y: tf.nn.sparse_softmax_cross_entropy_with_logits(y, x),
            CPU,
            "valid range",
        ),
        (lambda x, y: tf.gather(tf.ones(3), y), VECTORISED, r"is not in \[0, 3\)"),
        (lambda x, y: tf.scatter_nd(y[:, None], x, [3, 4]), CPU, "does not index"),
        (lambda x, y: tf.gather(x, y[0] // 2), CPU, r"is not in \[0, 3\)"),
        (lambda x, y: 1 // (y - 7), CPU, "division by zero"),
        (
            lambda x, y: tf.gather(x, y // 7 * 2**32, batch_dims=1),
            CPU,
            r"is not in \[0, 4\)",
        ),
    ],
)
def test_what_xla_would_let_pass_names_its_client(step, device, message):
    datasets = clients((7, 5, 3, 4))
    datasets[2] = datasets[2].map(lambda x, y: (x, y * 0 + 7))

    with pytest.raises(ClientFailed, match=message) as failure:
        finished_shard(assigned(summing(step), datasets), new_worker(device), COMPILED)

    assert failure.value.index == 2


def test_more_of_the_largest_than_a_short_batch_has_names_its_client():
    step = summing(lambda x, _: tf.math.top_k(x[:, 0], 3).values)

    with pytest.raises(ClientFailed, match="at least k columns") as failure:
        finished_shard(assigned(step, clients((8, 7))), new_worker(), COMPILED)

    assert failure.value.index == 1


def test_client_that_tensorflow_lets_pass_runs_there_and_the_rest_compiled():
    datasets = clients((7, 5, 3))
    datasets[1] = datasets[1].map(lambda x, y: (x, y - 1))  # A negative id is dropped.
    step = summing(lambda x, y: tf.math.unsorted_segment_sum(x, y, 3))

    loop = agree(assigned(step, datasets))

    assert loop.compiled == 2
    assert "index was out of range" in loop.why


@pytest.mark.parametrize(
    "step",
    [
        lambda x, y: tf.math.in_top_k(y, x, 2),
        lambda x, y: tf.nn.softmax_cross_entropy_with_logits(tf.one_hot(y, 4), x),
        lambda x, _: tf.nn.max_pool2d(tf.reshape(x, [-1, 2, 2, 1]), 2, 2, "VALID"),
        lambda x, _: tf.argmax(x, 1),
        lambda x, _: tf.raw_ops.ReluGrad(gradients=x, features=-tf.ones_like(x)),
        lambda x, _: tf.cast(x, tf.int32) // 2**20,
    ],
)
def test_numbers_that_are_not_finite_give_what_tensorflow_gives(step):
    rows = [[[1, odd, 2, 0]] * 3 for odd in (np.nan, -np.inf, 5)]
    datasets = [
        Dataset.from_tensor_slices((np.float32(x), np.arange(3))).batch(3) for x in rows
    ]

    assert agree(assigned(summing(step), datasets)).compiled


def test_loop_that_goes_on_is_left_to_tensorflow_which_can_cancel_it():
    def count(_, y):
        return tf.while_loop(
            lambda n: n < 70_000 * tf.size(y) // 5, lambda n: [n + 1], [0]
        )

    assert agree(assigned(summing(count), clients((5, 2)))).compiled == 1


@pytest.mark.parametrize(
    "step",
    [
        lambda x, _: x[::-1],
        lambda x, _: tf.reshape(tf.transpose(x), [-1]),
        lambda x, _: tf.concat([x, x + 1], 0),
        lambda x, _: tf.cumsum(x, reverse=True),
        lambda x, _: x[-1],
        lambda x, _: tf.argmin(x * x),
        lambda x, _: tf.random.uniform([2, tf.shape(x)[0]], seed=1),
    ],
)
def test_step_that_moves_rows_is_never_padded(compiling_pays, step):
    given, worker = assigned(summing(step), clients((7,))), new_worker()

    automatic = agree(given, worker, AUTO)

    assert automatic.compiled == 0 and "batch" in automatic.why
    assert agree(given, worker).compiled == 1


def test_size_that_the_program_treats_apart_is_not_padded():
    def step(x, _):
        return tf.cond(tf.equal(tf.shape(x)[0], 2), lambda: x * 10, lambda: x)

    assert agree(assigned(summing(step), clients((7, 8)))).compiled == 2


@pytest.mark.parametrize("batch, most", [(10, 2), (None, 6)])
def test_clients_of_200_sizes_take_a_handful_of_compilations(batch, most):
    numbers = np.arange(200, dtype=np.int64)
    datasets = [
        Dataset.from_tensor_slices(numbers[:n]).batch(batch or n) for n in range(1, 201)
    ]
    given, worker = (
        assigned(
            lambda d: d.reduce(np.int64(0), lambda s, x: s + tf.reduce_sum(x)), datasets
        ),
        new_worker(),
    )

    results, loop = finished_shard(given, worker, COMPILED)

    assert results == list(np.cumsum(numbers)) and loop.compiled == 200
    assert compiled_steps(worker, given) <= most


def test_dataset_larger_than_what_is_read_at_once_is_streamed(monkeypatch):
    monkeypatch.setattr(prepared, "_GROUP_BYTES", 0)
    monkeypatch.setattr(prepared, "_CLIENT_BYTES", 20_000)
    given = assigned(total, [Dataset.range(n) for n in (1000, 3, 77, 78, 79)])

    results, loop = finished_shard(given, new_worker(), COMPILED)

    assert results == [n * (n - 1) // 2 for n in (1000, 3, 77, 78, 79)]
    assert loop.compiled == 5


def test_bits_do_not_depend_on_the_grouping(cluster):
    process = models.fed_avg("dropout", momentum=0.9)
    given = first_assignment(
        process.next, process.initialize(), models.clients([4, 6, 7] * 8)
    )
    first = new_worker(Device(slots=1))  # Groups of 6, against groups of 1.
    second = new_worker(Device(slots=6))
    second.cache = first.cache

    loops = [finished_shard(given, each, COMPILED)[1] for each in (first, second)]

    np.testing.assert_equal(loops[0].totals, loops[1].totals)


def test_text_before_and_after_a_loop_and_in_the_fold_stays_on_tensorflow():
    @tff.tensorflow.computation(np.str_)
    def work(name):
        dataset = Dataset.range(tf.strings.to_number(name, tf.int64)).batch(4)
        return tf.as_string(
            dataset.reduce(np.int64(0), lambda s, x: s + tf.reduce_sum(x))
        )

    @tff.federated_computation(at_clients(np.str_))
    def joined(names):
        join = tff.tensorflow.computation(lambda a, b: a + "," + b, np.str_, np.str_)
        same = tff.tensorflow.computation(lambda text: text, np.str_)
        return tff.federated_aggregate(
            tff.federated_map(work, names), "", join, join, same
        )

    _, loop = finished_shard(
        first_assignment(joined, ["3", "0", "10"]), new_worker(), COMPILED
    )

    assert (loop.totals, loop.compiled) == ([b",3,0,45"], 3)


def scaled_by_a_variable(dataset):
    factor = tf.Variable(1.0)

    @tf.function(autograph=False)
    def function(dataset):
        scaled = dataset.map(lambda x, y: (x * factor, y))
        first = mean(scaled)
        factor.assign(10.0)
        return first + mean(scaled)

    return function(dataset)


def half_filled_list(x, _):
    items = tf.raw_ops.EmptyTensorList(
        element_shape=[4], max_num_elements=2, element_dtype=x.dtype
    )
    items = tf.raw_ops.TensorListPushBack(input_handle=items, tensor=x[0])
    return tf.raw_ops.TensorListLength(input_handle=items)


@pytest.mark.parametrize(
    "function, cause",
    [
        (
            summing(lambda x, _: tf.linalg.det(tf.reshape(x, [-1, 2, 2]))),
            "MatrixDeterminant",
        ),
        (scaled_by_a_variable, "takes a variable"),
        (summing(half_filled_list), "list that grows"),
        (summing(lambda x, _: tf.abs(tf.cast(x, tf.complex64))), "omplex"),
        (summing(lambda x, y: tf.range(y[0])), "cannot lower|depends on the data"),
        (
            lambda d: d.reduce(tf.zeros([1]), lambda s, b: tf.concat([s, b[0][0]], 0)),
            "changes shape",
        ),
        (
            lambda d: d.take(1).map(lambda x, _: x).get_single_element(),
            "DatasetToSingleElement",
        ),
    ],
)
def test_what_cannot_be_compiled_is_refused_or_runs_as_before(
    compiling_pays, function, cause
):
    given = assigned(function, clients((7, 5)))

    with pytest.raises(Refused, match=cause):
        finished_shard(given, new_worker(), COMPILED)
    loop = agree(given, options=AUTO)

    assert loop.compiled == 0 and loop.why


def test_second_worker_compiles_nothing_that_the_first_has_kept(tmp_path):
    given, counts = assigned(mean, clients()), []
    for _ in range(2):
        worker = new_worker(store=Store(tmp_path / "cache", 2**26))
        agree(given, worker)
        counts.append(compiler_of(worker, given).compilations)

    assert counts[0] > counts[1] == 0
