"""The rewrites that steer around oneDNN's faults change no answer."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tests.in_process import call, graph_of
from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder
from tffrun.graphs.ir.library import Library
from tffrun.graphs.rewrites.batch_norms import normalize_in_five_dimensions
from tffrun.graphs.rewrites.strided_filters import crop_unread_edges

IMAGES = tff.TensorType(np.float32, [None] * 4)
NHWC, NCHW = "NHWC", "NCHW"


def random(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def traced(function):
    return graph_of(tff.tensorflow.computation(lambda x: function(x), IMAGES))


def assert_same(rewrite, graph, images):
    before = nodes.copy(graph)

    rewritten = rewrite(graph)

    assert graph == before != rewritten
    got, expected = (call(each, tf.constant(images)) for each in (rewritten, graph))
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    return rewritten


def formats(graph):
    norms = (node for node in nodes.everywhere(graph) if "BatchNorm" in node.op)
    return {nodes.attribute(node, "data_format").s for node in norms}


def normalize(images, version="V3", data_format=NHWC, is_training=True):
    """Returns a batch norm's results, and its gradients."""
    scale, offset, mean, variance = np.abs(random(4, 3))
    options = {"scale": scale, "data_format": data_format, "is_training": is_training}
    forward = getattr(tf.raw_ops, f"FusedBatchNorm{version}")(
        x=images, offset=offset, mean=mean, variance=variance, epsilon=0.1, **options
    )
    options |= {f"reserve_space_{n}": each for n, each in enumerate(forward[3:], 1)}
    if not is_training:
        options |= {"reserve_space_1": mean, "reserve_space_2": variance}
    backward = getattr(tf.raw_ops, f"FusedBatchNormGrad{version}")(
        y_backprop=tf.sin(images), x=images, epsilon=0.1, **options
    )
    return *forward[:3], *backward[:3]


def filter_gradient(
    images, size=(1, 1), strides=(2, 2), padding="SAME", op="conv2d", channels=3
):
    # oneDNN has no float64, so the graph is safe to run before the rewrite too.
    images = tf.cast(images, tf.float64)
    weights = tf.constant(random(*size, channels, 2), tf.float64)
    with tf.GradientTape() as tape:
        tape.watch(weights)
        output = getattr(tf.nn, op)(images, weights, [1, *strides, 1], padding)
    return tf.cast(tape.gradient(output, weights, tf.sin(output)), tf.float32)


@pytest.mark.parametrize(
    ("version", "data_format", "is_training"),
    [
        *((version, NHWC, mode) for version in ("", "V2", "V3") for mode in (0, 1)),
        ("V3", NCHW, 1),  # As layer normalisation has it.
    ],
)
def test_batch_norm_gives_the_same_in_five_dimensions(
    version, data_format, is_training
):
    graph = traced(lambda x: normalize(x, version, data_format, bool(is_training)))

    graph = assert_same(normalize_in_five_dimensions, graph, random(2, 3, 5, 3))

    assert formats(graph) == {b"NDHWC" if data_format == NHWC else b"NCDHW"}


def images_seen_by_the_gradient(graph, images):
    (gradient,) = (node for node in graph.node if "BackpropFilter" in node.op)
    builder = Builder(Library(graph.library.function))
    for node in graph.node:
        if node.op != "_Retval" and node.name != nodes.EFFECTS:
            builder.add(node)
    return call(builder.finish([gradient.input[0]]), tf.constant(images))[0]


@pytest.mark.parametrize(
    ("shape", "options", "seen"),
    [
        ((2, 6, 8), {}, (2, 5, 8)),
        ((2, 6, 8), {"padding": "VALID"}, (2, 5, 8)),
        ((2, 6, 8), {"padding": [[0, 0]] * 4}, (2, 5, 8)),
        ((2, 6, 8), {"op": "depthwise_conv2d"}, (2, 5, 8)),
        ((2, 1, 9), {"strides": (1, 3)}, (2, 1, 8)),
        ((2, 6, 8), {"channels": 15}, (2, 5, 8)),
        ((2, 2, 2), {}, (2, 1, 2)),
        ((0, 6, 8), {}, (0, 5, 8)),
        ((2, 6, 8), {"channels": 16}, (2, 6, 8)),
        ((2, 7, 8), {}, (2, 7, 8)),
        ((2, 6, 8), {"size": (2, 2)}, (2, 6, 8)),
        ((2, 6, 8), {"size": (3, 1)}, (2, 6, 8)),
    ],
)
def test_only_an_edge_that_the_filter_never_reads_is_cropped(shape, options, seen):
    images = random(*shape, options.get("channels", 3))

    graph = assert_same(
        crop_unread_edges, traced(lambda x: filter_gradient(x, **options)), images
    )

    assert images_seen_by_the_gradient(graph, images).shape[:3] == seen


@pytest.mark.parametrize(
    "options", [{"strides": (1, 1)}, {"padding": [[0, 0], [1, 0], [0, 0], [0, 0]]}]
)
def test_a_convolution_without_strides_or_with_padding_is_left_alone(options):
    graph = traced(lambda x: filter_gradient(x, **options))

    assert crop_unread_edges(graph) == graph


def both(images):
    norms = normalize(images)
    return tf.reduce_sum(norms[0] * norms[3]) + tf.reduce_sum(filter_gradient(images))


def rewrite_both(graph):
    return crop_unread_edges(normalize_in_five_dimensions(graph))


def in_a_loop(images):
    def step(count, total):
        return count + 1, total + both(images + tf.cast(count, tf.float32))

    return tf.while_loop(lambda count, _: count < 2, step, (0, 0.0))[1]


def in_a_tensorflow_1_loop(images):
    tf.compat.v1.disable_control_flow_v2()
    try:
        return in_a_loop(images)
    finally:
        tf.compat.v1.enable_control_flow_v2()


def in_a_dataset(images):
    return tf.data.Dataset.from_tensors(images).map(both).reduce(0.0, tf.add)


def in_nested_calls(images):
    return tf.function(lambda x: tf.function(both)(x))(images)


def in_xla(images):
    return tf.function(both, jit_compile=True)(images)


@pytest.mark.parametrize(
    "function",
    [in_a_loop, in_a_tensorflow_1_loop, in_a_dataset, in_nested_calls, in_xla],
)
def test_the_rewrites_reach_every_function(function):
    graph = traced(function)

    rewritten = assert_same(rewrite_both, graph, random(2, 4, 4, 3))

    assert formats(rewritten) == {b"NDHWC"}
    for node in nodes.everywhere(rewritten):
        assert "BackpropFilter" not in node.op or node.input[0].startswith("Slice")
    before, after = (
        sorted(sorted(function.attr) for function in each.library.function)
        for each in (graph, rewritten)
    )
    assert after == before


def test_nodes_on_a_gpu_are_left_alone():
    graph = traced(both)
    for node in graph.node:
        node.device = "/device:GPU:0"

    assert rewrite_both(graph) == graph
