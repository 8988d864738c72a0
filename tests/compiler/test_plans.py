"""How calls are layered into passes, and fused into one graph for each."""

import collections

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from tensorflow.core.framework.graph_pb2 import GraphDef

from tests import models
from tests.computations import INTEGERS, at_clients, total
from tests.in_process import call
from tffrun.compiler import structs
from tffrun.compiler.planner import Application, Computation, Planner
from tffrun.compiler.plans import ClientWork
from tffrun.graphs.ir import nodes

computation = tff.tensorflow.computation
square = computation(lambda x: tf.square(x), np.int64)
less = computation(lambda a, b: a - b, np.int64, np.int64)
read = computation(lambda d, x: total(d) + x, INTEGERS, np.int64)
pure = computation(lambda d: d.map(tf.abs), INTEGERS)
timed = computation(lambda d: d.take(tf.cast(tf.timestamp(), tf.int64)), INTEGERS)


def passes(function, *members, datasets_stay=False):
    if members:
        function = tff.federated_computation(function, *map(at_clients, members))
    signature = function.type_signature
    application = Application(
        Computation(tff.framework.serialize_computation(function)),
        signature,
        tuple(None for _ in structs.leaf_types(signature.parameter)),
    )
    plan = Planner().plan(application, datasets_stay=datasets_stay)
    return [phase for phase in plan.phases if isinstance(phase, ClientWork)]


def graph(routine):
    return GraphDef.FromString(routine.graph.data)


def ops(phase):
    work = graph(phase.pass_.work)
    return collections.Counter(node.op for node in nodes.everywhere(work))


def everyone_gets_the_sum(values):
    return tff.federated_broadcast(tff.federated_sum(values))


def test_fed_avg_is_one_pass_that_returns_nothing_of_any_client():
    (only,) = passes(models.fed_avg().next)

    assert not only.results
    assert [symbol.spec.is_dataset for symbol in only.own] == [True]


def test_aggregates_that_wait_for_nothing_share_a_pass():
    (only,) = passes(
        lambda x: (
            tff.federated_sum(x),
            tff.federated_sum(tff.federated_map(square, x)),
        ),
        np.int64,
    )

    assert len(only.totals) == 2


def test_call_waits_for_its_first_reader_so_that_its_output_does_not_travel():
    def centre(x):
        squares = tff.federated_map(square, x)
        return tff.federated_map(less, (squares, everyone_gets_the_sum(x)))

    first, second = passes(centre, np.int64)

    assert not first.results
    assert (ops(first)["Square"], ops(second)["Square"]) == (0, 1)


def test_value_that_two_passes_read_is_computed_in_the_first_alone():
    def centre(x):
        squares = tff.federated_map(square, x)
        return tff.federated_map(less, (squares, everyone_gets_the_sum(squares)))

    first, second = passes(centre, np.int64)

    assert first.results == second.own
    assert (ops(first)["Square"], ops(second)["Square"]) == (1, 0)


@pytest.mark.parametrize(
    "make, datasets_stay, returns",
    [(timed, False, True), (pure, True, False), (timed, True, True)],
)
def test_dataset_is_made_again_only_if_it_must_stay_and_would_be_the_same(
    make, datasets_stay, returns
):
    def twice(datasets, x):
        made = tff.federated_map(make, datasets)
        early = everyone_gets_the_sum(tff.federated_map(read, (made, x)))
        return tff.federated_map(read, (made, early))

    first, second = passes(twice, INTEGERS, np.int64, datasets_stay=datasets_stay)

    assert first.pass_.kept == ((0,) if returns else ())
    assert bool(ops(second).keys() & {"MapDataset", "TakeDataset"}) is not returns


def test_fused_graph_computes_a_shared_value_once_and_keeps_arguments_apart():
    def mixed(x, y):
        squares = tff.federated_map(square, x)
        return tff.federated_map(less, (squares, y)), tff.federated_map(
            less, (y, squares)
        )

    (only,) = passes(mixed, np.int64, np.int64)
    operands = only.pass_.work.select([tf.constant(n, tf.int64) for n in (3, 4)])

    assert ops(only)["Square"] == 1
    assert call(graph(only.pass_.work), *operands) == [5, -5]


@pytest.mark.parametrize(
    "make, op, copies", [(pure, "MapDataset", 2), (timed, "Timestamp", 1)]
)
def test_each_reader_gets_its_own_pipeline_unless_making_it_has_effects(
    make, op, copies
):
    def two_readers(datasets, x):
        made = tff.federated_map(make, datasets)
        return tff.federated_map(read, (made, tff.federated_map(read, (made, x))))

    (only,) = passes(two_readers, INTEGERS, np.int64, datasets_stay=True)

    assert ops(only)[op] == copies


@pytest.mark.parametrize("make, is_apart", [(pure, True), (timed, False)])
def test_dataset_that_is_only_built_is_no_part_of_the_work(make, is_apart):
    def build_and_read(datasets, x):
        made = tff.federated_map(pure, tff.federated_map(make, datasets))
        return tff.federated_map(read, (made, x))

    (only,) = passes(build_and_read, INTEGERS, np.int64)

    assert ("MapDataset" not in ops(only)) is is_apart


@pytest.mark.parametrize(
    "zero, is_sent",
    [(lambda: tf.constant(0.0, tf.float64), False), (tf.timestamp, True)],
)
def test_worker_makes_a_zero_itself_only_if_it_is_pure(zero, is_sent):
    add = computation(lambda a, b: a + b, np.float64, np.float64)
    report = computation(lambda a: a, np.float64)
    first = computation(lambda: zero())

    (only,) = passes(
        lambda x: tff.federated_aggregate(x, first(), add, add, report), np.float64
    )

    assert bool(only.shared) is is_sent
