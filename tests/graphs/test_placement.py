"""Placement: run on the stand-in device, and audited against the GPU kernel list."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from tensorflow.python.framework import kernels

import tffrun
from tests import models
from tests.computations import INTEGERS, integers, on_each_client
from tests.in_process import call, first_assignment, work
from tests.models import Loop
from tffrun.engines.tensorflow import broadcast, trace
from tffrun.execution.devices import Device
from tffrun.execution.executable import Executable
from tffrun.graphs import importing
from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.library import Library, to_graph
from tffrun.graphs.pipeline import Form, Target
from tffrun.graphs.rewrites import host_steps, inlining, placement
from tffrun.graphs.rewrites.kernels import Kernels
from tffrun.plan.clients import Shared
from tffrun.plan.passes import Options

STAND_IN = Device("XLA_CPU")
GPU = Device("GPU")


@pytest.fixture
def assignment_of(cluster):
    return lambda process: first_assignment(
        process.next, process.initialize(), models.clients([8])
    )


def is_dataset_op(node):
    return any(word in node.op for word in ("Dataset", "Iterator", "Optional"))


@pytest.mark.parametrize("loop", Loop)
def test_fed_avg_fails_on_a_device_without_pinning(assignment_of, monkeypatch, loop):
    def all_on_device(graph, device, _):
        graph = nodes.copy(graph)
        for node in nodes.everywhere(graph):
            if node.op in ("Identity", "While") or node.op in nodes.CALLS:
                node.device = device
        return graph

    assignment = assignment_of(models.fed_avg("dense", loop))
    monkeypatch.setattr(placement, "place", all_on_device)

    with pytest.raises(tffrun.Error, match="No unary variant device copy function"):
        work(assignment, device=STAND_IN, options=Options(rewrites=False))


@pytest.mark.parametrize("loop", Loop)
@pytest.mark.parametrize("kind", ["dense", "convolutional"])
def test_maths_runs_on_the_device_and_datasets_on_the_host(assignment_of, kind, loop):
    assignment = assignment_of(models.fed_avg(kind, loop))

    with trace.placed_nodes() as placed:
        outputs = work(assignment, device=STAND_IN)

    on_device = [node for node in placed if STAND_IN.name in node.device]
    on_host = [node for node in placed if nodes.HOST in node.device]
    # The device shows its maths as compiled clusters.
    assert {"_XlaRun", "VarHandleOp"} <= {node.op for node in on_device}
    assert not [
        n.op
        for n in on_host
        if any(w in n.op for w in ("MatMul", "Conv2D", "Variable", "VarHandle"))
    ]
    reads = "TensorListGetItem" if loop is Loop.DATASET_REDUCE else "MakeIterator"
    assert reads in {node.op for node in on_host}
    assert not any(map(is_dataset_op, on_device))
    models.assert_close(outputs, work(assignment))


@pytest.mark.parametrize(
    "options", [{}, {"momentum": 0.9}, {"momentum": 0.9, "functional": True}]
)
def test_only_batches_and_scalars_cross_on_each_step(assignment_of, options):
    assignment = assignment_of(models.fed_avg(**options))
    shared = Shared(assignment.shared)
    broadcast.on(STAND_IN, shared)

    with trace.placed_nodes() as placed:
        work(assignment, device=STAND_IN, shared=shared)

    # A constant is sent as the token of a control edge.
    controls = {n.name for n in placed if n.op == "Const"}
    data = [
        node.attr["tensor_name"].s.decode()
        for node in placed
        if node.op in ("_Send", "_HostSend")
        and node.attr["T"].type == tf.float32
        and node.input[0] not in controls
    ]
    assert len(data) == 1, data
    assert "TensorListGetItem" in data[0]


def strings_and_tables():
    @tff.tensorflow.computation(tff.SequenceType(tff.TensorType(np.str_, [None])))
    def score(batches):
        pairs = tf.lookup.KeyValueTensorInitializer(["a"], np.array([1]))
        table = tf.lookup.StaticHashTable(pairs, 0)
        weights, steps = tf.Variable(tf.ones([2, 2])), tf.Variable(0)

        def step(text, words):
            rows = tf.one_hot(table.lookup(tf.strings.lower(words)), 2)
            weights.assign_add(tf.transpose(rows) @ rows)
            steps.assign_add(1)
            return text + words[0]

        return tf.function(lambda: (batches.reduce("", step), weights + 0, steps + 0))()

    return on_each_client(score), [tf.data.Dataset.from_tensors(["a", "B"])]


def nested_loops():
    @tff.tensorflow.computation(INTEGERS)
    @tf.function
    def epochs(dataset):
        matrix = tf.eye(2)
        for epoch in tf.range(3, dtype=tf.int64):
            if epoch > 0:
                matrix = dataset.skip(epoch).reduce(
                    matrix, lambda m, _: dataset.reduce(m, lambda n, _: n @ n)
                )
        return matrix

    return on_each_client(epochs), [integers(1, 2, 3)]


def scopes(graph, library=None):
    """Yields a graph, and the bodies of its loops and branches."""
    library = library or Library(graph.library.function)
    yield graph
    for node in graph.node:
        if node.op in nodes.LOOPS | nodes.BRANCHES:
            for callee in nodes.functions_of(node):
                yield from scopes(to_graph(library[callee.name]), library)


def has_gpu_kernel(node):
    def allows(constraint):
        value = node.attr[constraint.name]
        dtypes = value.list.type or [value.type]
        return all(dtype in constraint.allowed_values.list.type for dtype in dtypes)

    return any(
        kernel.device_type in ("GPU", "DEFAULT") and all(map(allows, kernel.constraint))
        for kernel in kernels.get_registered_kernels_for_op(node.op).kernel
    )


def audit(assignment, heavy_ops):
    program = Executable(assignment.pass_.work.graph, Target(GPU.name, GPU.type, True))
    for form in [Form.DATASETS, Form.BATCHES][: 1 + bool(program.draft.batchable)]:
        seen = set()
        for scope in scopes(program.final_graph(form)):
            by_name = {node.name: node for node in scope.node}
            for node in scope.node:
                on_gpu = node.device == GPU.name
                assert not on_gpu or has_gpu_kernel(node), node
                if "Dataset" in node.op or "Iterator" in node.op:
                    assert node.device == nodes.HOST, node
                    assert_handles_stay_on_host(node, by_name)
                if "TensorList" in node.op and holds_int32(node):
                    assert node.device == nodes.HOST, node
                elif node.op in heavy_ops:
                    assert on_gpu, node
                    seen.add(node.op)
        assert seen == heavy_ops


def holds_int32(node):
    return "element_dtype" in node.attr and node.attr["element_dtype"].type == tf.int32


def assert_handles_stay_on_host(node, by_name):
    """Follows each dataset or iterator that `node` reads back through its scope."""
    for name, port in map(nodes.split, nodes.data_inputs(node)):
        source = by_name[name]
        if nodes.outputs(source)[port].dtype in (tf.variant, tf.resource):
            assert source.device in ("", nodes.HOST), source
            if source.op == "Identity":
                assert_handles_stay_on_host(source, by_name)


needs_cuda_build = pytest.mark.skipif(
    not tf.test.is_built_with_cuda(), reason="This TensorFlow lists no GPU kernels."
)


@needs_cuda_build
@pytest.mark.parametrize(
    "kind, loop, heavy_ops",
    [
        ("dense", Loop.DATASET_REDUCE, {"MatMul", "AssignVariableOp"}),
        ("dense", Loop.DATASET_ITERATOR, {"MatMul", "AssignVariableOp"}),
        (
            "convolutional",
            Loop.DATASET_REDUCE,
            {"Conv2D", "Conv2DBackpropFilter", "MaxPool"},
        ),
        ("recurrent", Loop.DATASET_REDUCE, {"MatMul", "Tanh", "TensorListPushBack"}),
        ("embedding", Loop.DATASET_REDUCE, {"ResourceGather", "MatMul"}),
    ],
)
def test_gpu_placement_of_models_is_sound(assignment_of, kind, loop, heavy_ops):
    audit(assignment_of(models.fed_avg(kind, loop)), heavy_ops)


@pytest.mark.parametrize("program", [strings_and_tables, nested_loops])
def test_awkward_graph_is_sound_for_a_gpu_and_runs_on_the_stand_in(program):
    assignment = first_assignment(*program())

    if tf.test.is_built_with_cuda():
        audit(assignment, {"MatMul"})
    for got, wanted in zip(
        work(assignment, device=STAND_IN), work(assignment), strict=True
    ):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("loop", Loop)
def test_maths_reaches_the_device_without_rewrites(assignment_of, loop):
    assignment = assignment_of(models.fed_avg("dense", loop))
    plain = Options(rewrites=False)

    with trace.placed_nodes() as placed:
        outputs = work(assignment, device=STAND_IN, options=plain)

    variables = {node.device[-9:] for node in placed if node.op == "VarHandleOp"}
    assert variables == {"XLA_CPU:0"}
    models.assert_close(outputs, work(assignment))


def closed(function, *specs):
    return inlining.inline_calls(
        importing.close_function(tf.function(function), *specs)
    )


@needs_cuda_build
def test_value_that_a_pinned_node_reads_stays_on_the_host_through_loops():
    def epochs(key, weights):
        for _ in tf.range(2):
            for _ in tf.range(3):
                seed = tf.bitwise.invert(key)
                weights = tf.tanh(weights + tf.random.stateless_normal([2], seed))
        return weights

    graph = closed(epochs, tf.TensorSpec([2], tf.int64), tf.TensorSpec([2]))
    for node in nodes.everywhere(graph):
        if node.op == "Invert":
            node.device = nodes.HOST

    placed = list(nodes.everywhere(placement.place(graph, GPU.name, Kernels("GPU"))))

    def homes(dtype, *ops):
        return {n.device for n in placed if n.op in ops and n.attr["T"].type == dtype}

    assert homes(tf.int64, "Identity", "Invert") == {nodes.HOST}
    assert homes(tf.float32, "Identity", "Tanh") == {GPU.name}


def test_pinning_a_step_changes_no_result_and_no_other_node():
    def total(count):
        sums = tf.data.Dataset.range(count).map(
            lambda n: tf.data.Dataset.range(n).reduce(np.int64(0), lambda s, x: s + x)
        )
        return -tf.data.Dataset.get_single_element(sums.skip(count - 1))

    graph = closed(total, tf.TensorSpec([], tf.int64))

    pinned = host_steps.pin_unplaced_steps(graph)

    devices = {n.op: n.device for n in nodes.everywhere(pinned)}
    assert (devices["AddV2"], devices["Neg"]) == (nodes.HOST, "")
    count = tf.constant(5, tf.int64)
    assert call(pinned, count) == call(graph, count) == [-6]
