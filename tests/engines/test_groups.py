"""Quick clients share a call, and nobody can tell from the results."""

import math

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tests import models
from tests.computations import (
    INTEGERS,
    Dataset,
    at_clients,
    integers,
    on_each_client,
    total,
)
from tests.in_process import FAST, first_assignment, run_shard
from tffrun.engines import shard_loop
from tffrun.engines.shard_loop import ClientFailed
from tffrun.engines.tensorflow.caller import Caller
from tffrun.plan.passes import Options

COHORT = 30


@pytest.fixture
def run(monkeypatch):
    """Returns the results in order, the totals, and how many calls were shared."""
    call_together, shared_calls = Caller.call_together, []

    def counting(*arguments):
        outputs = call_together(*arguments)
        shared_calls.append(outputs is not None)
        return outputs

    def run(assignment, quick_seconds=math.inf, options=FAST):
        monkeypatch.setattr(shard_loop, "QUICK_SECONDS", quick_seconds)
        monkeypatch.setattr(Caller, "call_together", counting)
        shared_calls.clear()
        output = run_shard(assignment, options=options, cache_bytes=2**20)
        return *output, sum(shared_calls)

    return run


def on_clients(function, values, kind=INTEGERS):
    return first_assignment(
        on_each_client(tff.tensorflow.computation(function, kind)), values
    )


def digits_of(numbers):
    """An aggregate that depends on the order, and refuses a negative number."""

    @tff.tensorflow.computation(np.str_, np.int32)
    def append(text, number):
        with tf.control_dependencies([tf.debugging.assert_non_negative(number)]):
            return text + tf.as_string(number)

    @tff.federated_computation(at_clients(np.int32))
    def join(values):
        merge = tff.tensorflow.computation(lambda a, b: a + b, np.str_, np.str_)
        report = tff.tensorflow.computation(lambda text: text, np.str_)
        return tff.federated_aggregate(values, "", append, merge, report)

    return first_assignment(join, numbers)


@pytest.mark.parametrize("kind", ["dense", "recurrent", "dropout"])
def test_fed_avg_is_the_same_to_the_bit(cluster, run, kind):
    process = models.fed_avg(kind, momentum=0.9)
    assignment = first_assignment(
        process.next, process.initialize(), models.clients(range(COHORT))
    )

    (_, alone, none), (_, grouped, some) = run(assignment, 0), run(assignment)

    assert none == 0 < some
    np.testing.assert_equal(grouped, alone)


def test_results_and_folds_keep_the_clients_order(run):
    results, _, calls = run(on_clients(total, [integers(n, 1) for n in range(COHORT)]))
    _, (text,), folds = run(digits_of(list(range(COHORT))))

    assert results == list(range(1, COHORT + 1))
    assert text == "".join(map(str, range(COHORT))).encode()
    assert calls and folds


def test_each_client_has_its_own_variables_and_random_numbers(run):
    def step(value):
        return tf.Variable(1).assign_add(value), tf.random.uniform([], dtype=tf.float64)

    results, _, calls = run(on_clients(step, [2] * COHORT, np.int32))

    assert calls
    assert results[::2] == [3] * COHORT
    assert len(set(map(float, results[1::2]))) == COHORT


def test_seeded_random_op_starts_over_for_each_client(run):
    def draw(limit):
        return tf.while_loop(
            lambda x: x < limit, lambda x: [x + tf.random.uniform([], seed=1)], [0.0]
        )

    results, _, calls = run(on_clients(draw, [2.0] * COHORT, np.float32))

    assert len(set(map(float, results))) == 1
    assert calls


def test_dataset_too_large_to_hold_runs_alone(run):
    datasets = [integers(1)] * 7 + [Dataset.range(20_000)] + [integers(1)] * 22

    results, _, _ = run(on_clients(total, datasets))

    assert results == [1] * 7 + [sum(range(20_000))] + [1] * 22


@pytest.mark.parametrize(
    "touch",
    [
        tf.io.read_file,
        tf.io.matching_files,
        tf.print,
        lambda p: tf.io.write_file(p, ""),
    ],
)
def test_client_that_reaches_outside_its_graph_runs_alone(run, tmp_path, touch):
    def reach(path):
        with tf.control_dependencies([touch(path)]):
            return tf.identity(path)

    (tmp_path / "file").touch()

    assert run(on_clients(reach, [str(tmp_path / "file")] * COHORT, np.str_))[2] == 0


def test_no_call_is_shared_without_rewrites(run):
    assert run(digits_of([1] * COHORT), options=Options(rewrites=False))[2] == 0


@pytest.mark.parametrize("culprit", [4, 9, 19])
def test_failure_names_its_own_client(run, culprit):
    numbers = [-1 if n == culprit else n for n in range(COHORT)]
    in_work = on_clients(lambda n: tf.range(n), numbers, np.int32)

    for assignment in (in_work, digits_of(numbers)):
        with pytest.raises(ClientFailed) as failure:
            run(assignment)
        assert failure.value.index == culprit
