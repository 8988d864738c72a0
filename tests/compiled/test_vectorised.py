"""What the compiled engine does for a GPU. The CPU stands in for one."""

import dataclasses
import threading

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tests import models
from tests.compiled.alone import lowered
from tests.compiled.both import (
    VECTORISED,
    agree,
    assigned,
    clients,
    new_worker,
    summing,
)
from tests.computations import Dataset, at_clients, total
from tests.in_process import first_assignment
from tffrun.engines.compiled import (
    batches,
    folding,
    placing,
    roofline,
    sizing,
    trip_counts,
)
from tffrun.engines.compiled.hlo import Array
from tffrun.engines.compiled.launcher import DeviceLauncher
from tffrun.engines.compiled.rehearsal import ClientKernels
from tffrun.engines.compiled.rules import control
from tffrun.execution.cards import H100
from tffrun.execution.devices import Device
from tffrun.plan.passes import Choice, Options

AUTO = Options(engine=Choice.AUTO)
VECTOR = Array("float32", (4,))


@pytest.fixture
def widths(monkeypatch):
    """The widths of the groups that have run a step, in order."""
    found, launch = [], DeviceLauncher.launch

    def noting(self, job, *arguments):
        if job.donated is not None:
            found.append(job.lanes.width)
        return launch(self, job, *arguments)

    monkeypatch.setattr(DeviceLauncher, "launch", noting)
    return found


def with_memory(monkeypatch, nbytes):
    gpus = placing.gpus
    monkeypatch.setattr(
        placing, "gpus", lambda *a: dataclasses.replace(gpus(*a), memory=nbytes)
    )


def tiny_model_with_activations(numbers):
    """It has no weights, and a step holds `numbers` floats for each row."""

    def step(x, _):
        hidden = tf.tanh(x @ tf.reshape(tf.range(4.0 * numbers), [4, numbers]) / 1e6)
        return tf.matmul(hidden, hidden, transpose_b=True) / numbers

    return summing(step)


def test_groups_are_sized_by_activations_and_not_by_the_model(monkeypatch, widths):
    with_memory(monkeypatch, 2**25)
    found = []
    for numbers in (10, 50_000):
        given = assigned(tiny_model_with_activations(numbers), clients([5] * 32))
        assert agree(given, new_worker(VECTORISED), tolerance=1e-3).compiled == 32
        found.append(widths[-1])

    # Two groups work at once, and a lane of the second holds 1 MB or more.
    assert found[0] == 32 and 2 <= found[1] <= 8


def test_groups_halve_if_memory_runs_out_all_the_same(monkeypatch, caplog):
    launch = DeviceLauncher.launch

    def crowded(self, job, *arguments):
        if job.lanes.width > 4:
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return launch(self, job, *arguments)

    monkeypatch.setattr(DeviceLauncher, "launch", crowded)
    given = assigned(summing(lambda x, _: x), clients([7] * 16))

    assert agree(given, new_worker(VECTORISED)).compiled == 16
    assert caplog.messages[-1] == "XLA_CPU:0 ran out of memory: now groups of 4."


def test_sizing_sees_the_step_within_a_loop_over_epochs(monkeypatch, widths):
    epoch = tiny_model_with_activations(50_000)

    def work(dataset):
        @tf.function(autograph=False)
        def epochs(dataset):
            return tf.while_loop(
                lambda n, _: n < 2,
                lambda n, so_far: (n + 1, so_far + epoch(dataset)),
                (0, tf.zeros(1)),
            )[1]

        return epochs(dataset)

    with_memory(monkeypatch, 2**25)
    given = assigned(work, clients([0, *[5] * 31]))  # The first tells nothing.

    assert agree(given, new_worker(VECTORISED), tolerance=1e-3).compiled == 32
    assert max(widths) <= 8


def test_sizing_ends_when_the_host_decides_on_another_epoch():
    epoch = summing(lambda x, _: x)

    @tf.function(autograph=False)
    def epochs(dataset):
        return tf.while_loop(
            lambda n, _: tf.not_equal(tf.as_string(n), "2"),
            lambda n, so_far: (n + 1, so_far + epoch(dataset)),
            (0, tf.zeros(1)),
        )[1]

    given = assigned(lambda dataset: epochs(dataset), clients())

    assert agree(given, new_worker(VECTORISED)).compiled == 3


def test_two_devices_take_a_group_each_and_fold_on_the_first(cluster, monkeypatch):
    both, used, launch = threading.Barrier(2), set(), DeviceLauncher.launch

    def meeting(self, job, *arguments):
        if self._device not in used:
            used.add(self._device)
            both.wait(60)
        return launch(self, job, *arguments)

    monkeypatch.setattr(DeviceLauncher, "launch", meeting)
    process = models.fed_avg()
    given = first_assignment(process.next, process.initialize(), models.clients())
    worker = new_worker(Device("XLA_CPU", 0), Device("XLA_CPU", 1))

    assert (agree(given, worker).compiled, len(used)) == (5, 2)


def test_idle_lane_takes_no_turn_of_a_loop_that_zeros_would_never_end(monkeypatch):
    monkeypatch.setattr(control, "MAX_TURNS", 2**31 - 1)  # It would take minutes.

    def doubled(size):
        return tf.while_loop(lambda a: a < 1000, lambda a: [2 * a], [size])[0]

    def step(x, _):
        size = tf.reduce_sum(x * x)
        return doubled(size), tf.cond(size < 0, lambda: doubled(-size), lambda: size)

    given = assigned(summing(step), clients((10, 5, 0)))

    assert agree(given, new_worker(VECTORISED), tolerance=1e-3).compiled == 3


def product(rows, columns):
    types = [Array("float32", (rows, columns)), Array("float32", (columns, columns))]
    return roofline.kernels_of(lowered(lambda x, w: x @ w, types))


def test_a_product_costs_its_operations_and_bytes():
    heaviest = max(product(10, 100))

    assert heaviest == (2 * 10 * 100 * 100, 4 * (1000 + 10_000 + 1000))


def test_a_large_model_takes_few_clients_at_a_time():
    small, large = (
        sizing.useful_width(ClientKernels(product(*shape), roofline.Kernels()), H100)
        for shape in [(10, 100), (512, 4096)]
    )

    assert (small, large) == (sizing.MAX_WIDTH, 1)


def test_auto_compiles_for_a_gpu_only_if_the_launches_saved_pay_for_it():
    few, many = (
        agree(assigned(total, [Dataset.range(n)] * 20), new_worker(VECTORISED), AUTO)
        for n in (2, 300)
    )

    assert (few.compiled, many.compiled) == (0, 20)
    assert "too little work" in few.why


def test_next_chunk_is_packed_and_sent_before_the_last_is_waited_for(monkeypatch):
    events = []

    def noting(name, method):
        def noted(self, *arguments, **keywords):
            before = len(self._flags)
            result = method(self, *arguments, **keywords)
            events.append((name, before, len(self._flags)))
            return result

        return noted

    for name in ("put", "wait"):
        method = getattr(DeviceLauncher, name)
        monkeypatch.setattr(DeviceLauncher, name, noting(name, method))
    steps = batches.steps_in_a_chunk(8)
    given = assigned(total, [Dataset.range(4 * steps), Dataset.range(3)])

    assert agree(given, new_worker(VECTORISED)).compiled == 2
    # A whole chunk's steps are still enqueued when each later chunk is sent.
    assert events.count(("put", steps, steps)) == 3
    assert events.count(("wait", 2 * steps, steps)) == 3


def folded(accumulate, zero, values):
    kind = tff.TensorType(np.float32, [2])
    step = tff.tensorflow.computation(accumulate, kind, kind)
    double = tff.tensorflow.computation(lambda x: 2 * x, kind)

    @tff.federated_computation(at_clients(kind))
    def program(each):
        doubled = tff.federated_map(double, each)
        return tff.federated_aggregate(doubled, np.float32(zero), step, step, double)

    return first_assignment(program, list(np.float32(values)))


@pytest.mark.parametrize(
    "accumulate, zero",
    [
        (lambda total, x: total + x * x, [1, 0]),
        (lambda total, x: tf.maximum(x, total), [-9, -9]),
        (lambda total, x: total * x, [1, 1]),
        (lambda total, x: total / 2 + x, [1, 0]),  # Its order matters.
    ],
)
def test_fold_leaves_idle_lanes_out_and_lets_a_nan_through(accumulate, zero):
    given = folded(accumulate, zero, [[-1, 2], [-2, np.nan], [-3, 1]])

    assert agree(given, new_worker(VECTORISED)).compiled == 3


def checked_sum(total, x):
    return tf.debugging.check_numerics(total + x, "Overflow")


@pytest.mark.parametrize(
    "accumulate, expected",
    [
        (lambda total, x: total + x * x, ["add"]),
        (lambda total, x: tf.minimum(x, total), ["minimum"]),
        (lambda total, x: total / 2 + x, None),
        (lambda total, x: total + total * x, None),
        (lambda total, x: total + total, None),
        (lambda total, x: x - total, None),
        (lambda total, x: x + x, None),
        (checked_sum, None),
    ],
)
def test_only_a_fold_that_is_a_plain_sum_is_done_at_once(accumulate, expected):
    module = lowered(accumulate, [VECTOR, VECTOR])

    assert folding.combiners(module, [0, folding.OWN]) == expected


def forth_and_back(x):
    count, x = tf.while_loop(lambda n, _: n < 7, lambda n, x: (n + 1, x * x), (2, x))
    return tf.while_loop(lambda n, _: n < count, lambda n, x: (n + 1, -x), (0, x))


def until_small(x, most):
    return tf.while_loop(
        lambda x: tf.reduce_max(x) > 1, lambda x: [x / 2], [x], maximum_iterations=most
    )


def nested(x):
    def inner(n, x):
        turns = tf.while_loop(lambda k, _: k < n, lambda k, x: (k + 1, -x), (0, x))
        return n + 1, turns[1]

    return tf.while_loop(lambda n, _: n < 3, inner, (0, x))


@pytest.mark.parametrize(
    "function, expected",
    [
        (forth_and_back, [{"turns": 5}, {"turns": 7}]),
        (lambda x: until_small(x, 9), [{"most_turns": 9}]),
        (lambda x: until_small(x, None), [{}]),
        (nested, [{"turns": 3}, {"most_turns": 2}]),
    ],
)
def test_loops_are_counted_beforehand_where_they_can_be(function, expected):
    module = trip_counts.with_trip_counts(lowered(function, [VECTOR]))
    step = summing(lambda x, _: function(tf.reduce_sum(x * x, 0) / 4))

    assert [i.options for i in module.walk() if i.opcode == "while"] == expected
    assert agree(assigned(step, clients()), new_worker(VECTORISED)).compiled == 3
