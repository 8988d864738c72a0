"""Each rewrite does what it says to a graph, and the graph gives the same after."""

import collections

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tests.computations import INTEGERS, Dataset, integers, total
from tests.in_process import call, graph_of
from tffrun.execution import eager
from tffrun.execution.cancellation import Cancellation
from tffrun.graphs.ir import nodes
from tffrun.graphs.rewrites import (
    batches,
    branches,
    constants,
    control_flow,
    dataset_functions,
    identities,
    inlining,
    loop_state,
    loops,
    overwrites,
)
from tffrun.graphs.rewrites.batch_reader import batch_reader

variant = tf.data.experimental.to_variant


def ops(graph):
    return collections.Counter(node.op for node in nodes.everywhere(graph))


def flat(function, *types):
    return inlining.inline_calls(graph_of(tff.tensorflow.computation(function, *types)))


def digits(dataset):
    """Reads a dataset as a number's digits, through a variable and nested calls."""
    number = tf.Variable(np.int64(7))

    @tf.function
    def append(digit):
        number.assign(number * 10 + digit)

    @tf.function
    def run():
        number.assign(0)
        count = dataset.reduce(0, lambda n, digit: (append(digit), n + 1)[1])
        return number.read_value(), count

    return run()


@pytest.mark.parametrize("last", range(4))
@pytest.mark.parametrize("mode", [control_flow.lowered, control_flow.functional])
def test_each_rewrite_keeps_effects_in_order_and_leaves_its_input_alone(mode, last):
    steps = [
        inlining.inline_calls,
        loops.reduce_to_loops,
        mode,
        identities.bypass_identities,
    ]
    graph = graph_of(tff.tensorflow.computation(digits, INTEGERS))
    for rewrite in steps[:last]:
        graph = rewrite(graph)
    before = nodes.copy(graph)

    rewritten = steps[last](graph)

    assert graph == before != rewritten
    for data, expected in [(integers(3, 1, 4), [314, 3]), (integers(), [0, 0])]:
        assert call(graph, variant(data)) == call(rewritten, variant(data)) == expected


def test_reduce_and_calls_become_one_loop():
    found = ops(loops.reduce_to_loops(flat(digits, INTEGERS)))

    assert found["While"] == 1
    assert found["ReduceDataset"] == found["StatefulPartitionedCall"] == 0


def test_reduce_with_a_seeded_random_op_stays():
    graph = flat(
        lambda d: d.reduce(0.0, lambda s, _: s + tf.random.normal([], seed=1)), INTEGERS
    )

    assert ops(loops.reduce_to_loops(graph))["ReduceDataset"] == 1


def test_identities_go_but_their_waits_stay():
    graph = loops.reduce_to_loops(flat(digits, INTEGERS))

    rewritten = identities.bypass_identities(graph)

    assert ops(rewritten)["Identity"] < ops(graph)["Identity"] / 2
    assert call(rewritten, variant(integers(3, 1, 4))) == [314, 3]


def sort_out(x):
    """Nested branches, with effects, and results that differ in shape."""
    tally = tf.Variable(1)

    @tf.function
    def run():
        tally.assign(2)
        if x > 0:
            tally.assign(tally * 10)
            if x > 5:
                tally.assign_add(3)
            result = tf.range(x), tf.constant("up")
        else:
            tally.assign_sub(x)
            result = tf.constant([[4]]), tf.constant("down")
        return tally * 1, tf.reduce_sum(result[0]), result[1]

    return run()


@pytest.mark.parametrize(
    ("x", "expected"),
    [(7, [23, 21, b"up"]), (3, [20, 3, b"up"]), (-1, [3, 4, b"down"])],
)
def test_branches_become_loops_that_run_only_the_one_chosen(x, expected):
    graph = flat(sort_out, np.int32)

    rewritten = control_flow.functional(branches.branches_to_loops(graph))

    assert (ops(graph)["If"], ops(rewritten)["If"]) == (2, 0)
    assert call(graph, tf.constant(x)) == call(rewritten, tf.constant(x)) == expected


@pytest.mark.parametrize("condition", [0, 2, "", "text", [], [0.0], [False, False]])
def test_branch_as_a_loop_reads_any_condition_as_a_branch_does(condition):
    condition = tf.constant(condition)

    def choose(value):
        yes, no = (
            tf.function(lambda n=n: tf.constant(n)).get_concrete_function()
            for n in (1, 0)
        )
        for function in (yes, no):
            function.add_to_graph()
        return tf.raw_ops.StatelessIf(
            cond=value, input=[], Tout=[tf.int32], then_branch=yes, else_branch=no
        )[0] + tf.zeros([], tf.int32)

    graph = flat(
        choose, tff.types.tensorflow_to_type(tf.TensorSpec.from_tensor(condition))
    )

    rewritten = branches.branches_to_loops(graph)

    assert not ops(rewritten)["StatelessIf"]
    assert call(rewritten, condition) == call(graph, condition)


def test_overwritten_initial_value_is_never_computed():
    def overwritten(value):
        weight = tf.Variable(tf.random.stateless_normal([], [1, 2]))
        return tf.function(lambda: weight.assign(value).assign_add(1.0) * 1)()

    graph = flat(overwritten, np.float32)
    rewritten = overwrites.drop_overwritten_assignments(graph)

    assert ops(graph)["StatelessRandomNormalV2"] == 1
    assert ops(rewritten)["StatelessRandomNormalV2"] == 0
    assert call(graph, tf.constant(2.0)) == call(rewritten, tf.constant(2.0)) == [3]


@pytest.mark.parametrize("use", ["read first", "assigned in a branch"])
def test_initial_value_that_may_be_read_stays(use):
    def maybe_overwritten(value):
        weight = tf.Variable(5.0)

        @tf.function
        def run():
            if use == "read first":
                weight.assign(weight + value)
            elif value > 0:
                weight.assign(value)
            return weight.read_value()

        return run()

    graph = overwrites.drop_overwritten_assignments(flat(maybe_overwritten, np.float32))

    assert call(graph, tf.constant(0.0)) == [5]


def test_unread_loop_state_goes_from_a_recurrent_gradient():
    def slope(inputs):
        layer = tf.keras.layers.LSTM(
            2, kernel_initializer="ones", recurrent_initializer="ones"
        )
        layer(inputs)

        @tf.function
        def run():
            with tf.GradientTape() as tape:
                output = layer(inputs)
            return tape.gradient(output, layer.trainable_variables)

        return run()

    graph = identities.bypass_identities(
        flat(slope, tff.TensorType(np.float32, [1, 5, 1]))
    )
    rewritten = loop_state.drop_unread_loop_state(graph)

    inputs = tf.reshape(tf.range(5.0) / 9, [1, 5, 1])
    assert ops(rewritten)["TensorListPushBack"] < ops(graph)["TensorListPushBack"]
    for after, before in zip(call(rewritten, inputs), call(graph, inputs), strict=True):
        assert before.any()
        np.testing.assert_array_equal(after, before)


def test_loop_state_that_only_an_effect_reads_stays():
    def count(limit):
        tally = tf.Variable(0)

        def step(i, double):
            tally.assign_add(double)
            return i + 1, double * 2

        @tf.function
        def run():
            tf.while_loop(lambda i, _: i < limit, step, [0, 1])
            return tally.read_value()

        return run()

    graph = identities.bypass_identities(flat(count, np.int32))

    assert call(loop_state.drop_unread_loop_state(graph), tf.constant(4)) == [15]


def test_large_uniform_constant_is_made_on_demand():
    graph = flat(lambda x: x + tf.constant(2.0, shape=[1024, 1024]), np.float32)

    rewritten = constants.fill_on_demand(graph)

    assert (ops(graph)["Fill"], ops(rewritten)["Fill"]) == (0, 1)
    for each in (graph, rewritten):
        np.testing.assert_array_equal(
            *call(each, tf.constant(1.0)), np.full([1024] * 2, 3)
        )


def test_pipeline_loaded_for_the_host_gives_the_same_elements():
    def pipeline(dataset):
        halve = lambda x: tf.cond(tf.equal(x % 2, 0), lambda: x // 2, lambda: x)  # noqa: E731
        return digits(
            dataset.map(halve).filter(lambda x: x > 1).flat_map(Dataset.range)
        )

    graph = flat(pipeline, INTEGERS)
    rewritten = dataset_functions.load_for_host_only(graph)

    data = variant(integers(4, 1, 3))
    assert rewritten != graph
    assert call(rewritten, data) == call(graph, data) == [1012, 5]


def test_ready_batches_give_what_the_dataset_gives():
    graph = flat(digits, INTEGERS)
    (dtypes,) = batches.batchable(graph).values()

    reader = batch_reader(dtypes)
    limit = tf.constant(10**6, tf.int64)
    _, *ready = eager.Function(reader)([variant(integers(2, 7)), limit], Cancellation())

    rewritten = batches.take_batches(graph)
    assert not any("Iterator" in op or "Dataset" in op for op in ops(rewritten))
    assert call(rewritten, *ready) == [27, 2]


@pytest.mark.parametrize(
    "function", [lambda d: total(d) + total(d), lambda d: total(d.take(2)), lambda d: d]
)
def test_dataset_that_is_not_read_once_to_its_end_is_not_batchable(function):
    assert batches.batchable(flat(function, INTEGERS)) == {}
