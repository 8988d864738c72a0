"""TFF's own learning algorithms, against TFF's own runtime."""

import functools

import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tests import models
from tests.models import Loop, assert_close


@pytest.fixture(scope="module")
def oracle(stock):
    """Gives a process's first state, and stock's three rounds from there."""

    @functools.cache
    def run(process):
        state = stock(process.initialize)
        return state, stock(models.train, process, state, models.clients())

    return run


@functools.cache
def evaluation(loop):
    return tff.learning.algorithms.build_fed_eval(
        models.model_fn("dense"), loop_implementation=loop
    )


@pytest.mark.parametrize("loop", Loop)
def test_fed_avg_gives_stock_weights_and_metrics(any_cluster, oracle, loop):
    process = models.fed_avg("dense", loop)
    state, expected = oracle(process)

    assert_close(models.train(process, state, models.clients()), expected)


@pytest.mark.parametrize("loop", Loop)
def test_evaluation_gives_stock_metrics(any_cluster, stock, loop):
    process = evaluation(loop)
    state = process.initialize()

    actual = process.next(state, models.clients()).metrics

    assert_close(actual, stock(process.next, state, models.clients()).metrics)


@pytest.mark.parametrize("kind", ["convolutional", "recurrent", "embedding"])
def test_other_models_give_stock_weights(any_cluster, oracle, kind):
    process = models.fed_avg(kind)
    state, expected = oracle(process)

    assert_close(models.train(process, state, models.clients()), expected)


def test_functional_model_with_momentum_gives_stock_weights(any_cluster, oracle):
    process = models.fed_avg(momentum=0.9, functional=True)
    state, expected = oracle(process)

    assert_close(models.train(process, state, models.clients()), expected)


@pytest.mark.parametrize("workers", ["addresses", "stand_in_address"])
def test_compiled_step_gives_stock_weights(request, oracle, workers):
    process = models.fed_avg("dense", Loop.DATASET_REDUCE)
    state, expected = oracle(process)

    with tffrun.connect(request.getfixturevalue(workers), xla=True) as cluster:
        assert_close(models.train(process, state, models.clients()), expected)
        assert cluster.timings()[-2].engine == "compiled"


def test_rewrites_change_no_bit_of_a_dense_model(start_worker):
    same_kernels = {"TF_ENABLE_ONEDNN_OPTS": "0"}  # Only the plain path would use it.
    address = start_worker("--device=cpu", env=same_kernels).address
    process = models.fed_avg("dense", Loop.DATASET_REDUCE)
    with tffrun.connect(address, rewrites=False):
        state = process.initialize()
        plain = models.train(process, state, models.clients())
    with tffrun.connect(address):
        assert_close(models.train(process, state, models.clients()), plain, 0)


def test_many_quick_clients_give_stock_weights_and_repeat_to_the_bit(addresses, stock):
    process, cohort = models.fed_avg(), models.clients([1, 5, 0, 3] * 12)
    state = stock(process.initialize)
    with tffrun.connect(addresses[:1]):
        first, again = (models.train(process, state, cohort) for _ in range(2))

    assert_close(first, stock(models.train, process, state, cohort))
    assert_close(again, first, 0)


def test_clients_are_spread_over_the_workers(cluster):
    process = models.fed_avg("dense", Loop.DATASET_REDUCE)
    before = [worker.finished_clients for worker in cluster.status()]

    process.next(process.initialize(), models.clients([8] * 8))

    for worker, earlier in zip(cluster.status(), before, strict=True):
        assert worker.finished_clients > earlier


def test_rebuilt_datasets_and_graphs_are_not_sent_again(addresses):
    def cohort():
        scale = lambda x, y: (x / 2, y)  # noqa: E731
        return [d.map(scale).shuffle(9) for d in models.clients([701, 702], 100)]

    process = models.fed_avg("dense", Loop.DATASET_REDUCE)
    with tffrun.connect(addresses[:1]) as cluster:
        state = process.next(process.initialize(), cohort()).state
        process.next(state, cohort())
        first, second = cluster.timings()[-2:]

    weights = sum(
        w.nbytes for w in tf.nest.flatten(state.global_model_weights.trainable)
    )
    assert first.bytes_sent > 1403 * 36 * 4
    assert weights / 2 < second.bytes_sent < weights + 2000
    assert weights < second.bytes_received < weights + 2000
    assert min(first.planning, first.sending, first.computing, first.merging) > 0
    assert min(first.worker_data, first.worker_compiling, first.worker_computing) > 0
    assert second.between > 0
