"""An index out of range raises on the stand-in device just as it does on the CPU."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from tensorflow.python.framework import kernels

import tffrun
from tests import models
from tests.computations import (
    INTEGERS,
    Dataset,
    at_clients,
    integers,
    on_each_client,
)
from tests.in_process import call, first_assignment, graph_of, run_shard, work
from tests.indexing import ROW, TABLE, USES, ZERO, pair, raw
from tffrun.engines.shard_loop import ClientFailed
from tffrun.execution.devices import HOST, Device
from tffrun.graphs import pipeline
from tffrun.graphs.ir import nodes
from tffrun.graphs.rewrites import index_checks, index_limits, inlining
from tffrun.graphs.rewrites.kernels import Kernels
from tffrun.plan.passes import Options

STAND_IN = Device("XLA_CPU")
GPU = Device("GPU")
RERUN = "Asking the CPU"


def on_one_index(use):
    return tff.tensorflow.computation(use, tff.TensorType(np.int64, [1]))


def assignment_of(computation, value):
    return first_assignment(on_each_client(computation), [value])


def complaint(assignment, **where):
    """Returns the line with TensorFlow's error, without where in the graph it was."""
    with pytest.raises(tffrun.Error) as raised:
        work(assignment, **where)
    return str(raised.value).rpartition("(0) INVALID_ARGUMENT: ")[2].splitlines()[0]


def assert_same_error(assignment, rewrites=True):
    options = Options(rewrites=rewrites)
    expected = complaint(assignment, device=HOST, options=options)
    assert complaint(assignment, device=STAND_IN, options=options) == expected


def assert_same_result_at_once(assignment, caplog, rewrites=True):
    caplog.clear()
    options = Options(rewrites=rewrites)
    actual = work(assignment, device=STAND_IN, options=options)
    for got, wanted in zip(actual, work(assignment, options=options), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)
    assert RERUN not in caplog.text


def final_graph(computation, device, rewrites=True):
    target = pipeline.Target(device.name, device.type, rewrites)
    draft = pipeline.begin(graph_of(computation), target)
    return pipeline.finish(draft, pipeline.Form.DATASETS)


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("rewrites", [True, False])
def test_op_takes_the_same_indices_as_on_the_cpu(name, rewrites, caplog):
    use, last = USES[name]
    computation = on_one_index(use)

    def with_index(index):
        return assignment_of(computation, np.int64([index]))

    assert_same_result_at_once(with_index(0), caplog, rewrites)
    assert_same_result_at_once(with_index(last or 7), caplog, rewrites)
    if last:
        assert_same_error(with_index(last + 1), rewrites)
    if name == "UnsortedSegmentSum":
        assert_same_result_at_once(with_index(-1), caplog, rewrites)
    else:
        assert_same_error(with_index(-1), rewrites)


@pytest.mark.parametrize("name", USES)
def test_flag_is_set_just_where_the_cpus_kernel_raises(name):
    """The stand-in lacks some of a GPU's kernels, so this runs the checks alone."""
    graph = inlining.inline_calls(graph_of(on_one_index(USES[name][0])))
    checks = index_checks.check_indices(graph, HOST.name, Kernels("CPU"))
    updates = [f"^{n.name}" for n in checks.node if n.op == "AssignAddVariableOp"]
    kept = [n for n in checks.node if n.op != "_Retval" and n.name != nodes.EFFECTS]
    checks = tf.compat.v1.GraphDef(node=kept)
    checks.node.add(name=nodes.EFFECTS, op="NoOp", input=updates)

    for index in range(-1, 7):
        flag, indices = tf.Variable(0.0), tf.constant([index], tf.int64)
        call(checks, indices, flag.handle)
        raises = pytest.raises(tf.errors.InvalidArgumentError)
        with raises if flag.numpy() else contextlib.nullcontext():
            call(graph, indices)


@pytest.mark.parametrize("name", USES)
def test_each_op_is_checked_on_a_gpu_with_kernels_that_it_has(name):
    graph = final_graph(on_one_index(USES[name][0]), GPU)

    assert index_checks.takes_flag(graph)
    on_gpu = [node for node in graph.node if node.device == GPU.name]
    assert all(map(Kernels(GPU.type).can_run, on_gpu))


def test_every_rule_names_inputs_and_attributes_that_its_op_has():
    ops = {k.op for k in kernels.get_all_registered_kernels().kernel}
    for op in ops:
        for rule in index_limits.rules_for(tf.compat.v1.NodeDef(op=op)):
            definition = nodes.op_def(op)
            known = {each.name for each in (*definition.input_arg, *definition.attr)}
            used = [rule.indices, *(vars(rule.limit).values() if rule.limit else ())]
            assert {each for each in used if isinstance(each, str)} <= known, op


def look_up(index):
    return tf.reduce_sum(tf.gather(TABLE, index))


def in_a_reduce(ids):
    return ids.reduce(0.0, lambda total, index: total + look_up(index))


@tf.function
def in_a_for_loop(ids):
    total = 0.0
    for index in iter(ids):
        total += look_up(index)
    return total


def in_a_branch_of_a_reduce(ids):
    def step(total, index):
        return tf.cond(index > 0, lambda: total + look_up(index), lambda: total)

    return ids.reduce(0.0, step)


def in_a_case(ids):
    branches = [lambda: 0.0, lambda: in_a_reduce(ids)]
    return tf.switch_case(ids.reduce(0, lambda *_: 1), branches)


def in_nested_reduces(ids):
    return Dataset.range(2).reduce(0.0, lambda total, _: total + in_a_reduce(ids))


def in_a_call_with_seeded_draws(ids):
    @tf.function
    def noisy(index):
        return look_up(index) + tf.floor(tf.random.uniform([], seed=1))

    return ids.reduce(0.0, lambda total, index: total + (noisy(index) + noisy(index)))


def largest(ids):
    return ids.reduce(np.int64(0), tf.maximum)


def in_a_loops_condition(ids):
    index = largest(ids)
    return tf.while_loop(lambda x: x < look_up(index), lambda x: [x + 9], [0.0])[0]


def in_tensorflow_1s_loops(ids):
    def repeat(step, first):
        last = tf.while_loop(lambda x: x < 99.0, lambda x: [step(x)], [first])
        return tf.nest.flatten(last)[0]

    def step(x):
        return tf.cond(x > 0, lambda: x + look_up(index), lambda: x + 1)

    index = largest(ids)
    tf.compat.v1.disable_control_flow_v2()
    try:
        total = repeat(lambda x: repeat(step, x), 0.0)
        return total + look_up(tf.cast(total < 0, tf.int64))
    finally:
        tf.compat.v1.enable_control_flow_v2()


@pytest.mark.parametrize("rewrites", [True, False])
@pytest.mark.parametrize(
    "program",
    [
        in_a_reduce,
        in_a_for_loop,
        in_a_branch_of_a_reduce,
        in_a_case,
        in_nested_reduces,
        in_a_call_with_seeded_draws,
        in_a_loops_condition,
        in_tensorflow_1s_loops,
    ],
)
def test_one_bad_step_among_good_ones_raises(program, rewrites, caplog):
    computation = tff.tensorflow.computation(program, INTEGERS)

    assert_same_error(assignment_of(computation, integers(1, 3, 2)), rewrites)
    for good in (integers(1, 0, 2), integers()):
        assert_same_result_at_once(assignment_of(computation, good), caplog, rewrites)


LEGAL = {
    "one_hot": lambda i: tf.one_hot(i, 3),
    "in_top_k": lambda i: tf.math.in_top_k(i, TABLE[:1], 1) & (i < 0),
    "branch_not_taken": lambda i: tf.cond(i[0] < 3, lambda: look_up(i), lambda: 0.0),
    "no_ids": lambda i: tf.gather(TABLE, i[:0]),
    "no_coordinates": lambda i: tf.gather_nd(TABLE, pair(i)[:0]),
    "no_labels": lambda i: tf.nn.sparse_softmax_cross_entropy_with_logits(
        i[:0], TABLE[:0]
    ),
    "ignored": lambda i: raw.ScatterNd(
        indices=[i], updates=ROW, shape=np.int64([3, 4]), bad_indices_policy="IGNORE"
    ),
}


@pytest.mark.parametrize("rewrites", [True, False])
@pytest.mark.parametrize("name", LEGAL)
def test_what_the_cpu_allows_stays_on_the_device(name, rewrites, caplog):
    assignment = assignment_of(on_one_index(LEGAL[name]), np.int64([9]))

    assert_same_result_at_once(assignment, caplog, rewrites)


def test_index_is_blamed_and_not_an_assertion_that_fails_because_of_it():
    def use(index):
        total = look_up(index)
        with tf.control_dependencies([tf.debugging.assert_less(total, 7.0)]):
            return tf.identity(total)

    computation = on_one_index(use)

    assert_same_error(assignment_of(computation, np.int64([3])))
    in_range = assignment_of(computation, np.int64([2]))
    assert "assertion failed" in complaint(in_range, device=STAND_IN)


def test_cpus_result_counts_where_it_takes_an_index_that_the_check_refused(caplog):
    """With `batch_dims`, a variable's CPU kernel reads on into the next row."""

    def use(index):
        indices = [index, ZERO, ZERO]
        return raw.ResourceGather(
            resource=tf.Variable(TABLE).handle,
            indices=indices,
            dtype="float32",
            batch_dims=1,
        )

    (found,) = work(assignment_of(on_one_index(use), np.int64([5])), device=STAND_IN)

    assert found.tolist() == [[5], [4], [8]]
    assert RERUN in caplog.text


@pytest.mark.parametrize("rewrites", [True, False])
def test_bad_index_in_an_aggregate_names_its_client(rewrites):
    @tff.tensorflow.computation(np.float32, np.int64)
    def accumulate(total, index):
        return total + look_up(index)

    add = tff.tensorflow.computation(lambda a, b: a + b, np.float32, np.float32)
    report = tff.tensorflow.computation(lambda total: total, np.float32)

    @tff.federated_computation(at_clients(np.int64))
    def aggregate(ids):
        return tff.federated_aggregate(ids, np.float32(0), accumulate, add, report)

    assignment = first_assignment(aggregate, [0, 2, 3, 1])
    with pytest.raises(ClientFailed, match=r"3 is not in \[0, 3\)") as raised:
        run_shard(assignment, [STAND_IN], Options(rewrites=rewrites))

    assert raised.value.index == 2


def test_graph_with_nothing_to_check_on_its_device_is_unchanged(monkeypatch):
    def in_a_map(ids):
        return ids.map(look_up).reduce(0.0, lambda total, x: total + tf.tanh(x))

    def of_strings(ids):
        return tf.gather(["a", "b"], largest(ids))

    cases = [(in_a_reduce, HOST), (in_a_map, STAND_IN), (of_strings, STAND_IN)]
    cases = [(tff.tensorflow.computation(f, INTEGERS), device) for f, device in cases]
    checked = [final_graph(*case) for case in cases]
    monkeypatch.setattr(index_checks, "check_indices", lambda graph, *_: graph)

    assert checked == [final_graph(*case) for case in cases]


@pytest.mark.parametrize("rewrites", [True, False])
@pytest.mark.parametrize(
    "feature, label, message",
    [
        (0, 3, r"label value of 3 which is outside the valid range of \[0, 3\)"),
        (8, 0, r"= 16 is not in \[0, 16\)"),
    ],
    ids=["label", "embedding_id"],
)
def test_fed_avg_names_the_client_with_a_value_out_of_range(
    stand_in_address, feature, label, message, rewrites
):
    process = models.fed_avg("int64_embedding")
    first, good = models.clients([8, 4])
    batch = np.full([1, 6, 6], feature, "f4"), np.int64([label])
    bad = good.concatenate(Dataset.from_tensors(batch)).concatenate(good)

    with tffrun.connect(stand_in_address, engine="tensorflow", rewrites=rewrites):
        state = process.initialize()
        with pytest.raises(tffrun.Error, match=f"(?is)client 1.*{message}"):
            process.next(state, [first, bad, good])
        process.next(state, [first, good])
