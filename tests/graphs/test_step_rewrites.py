"""The rewrites that speed up a training step on a CPU change no answer."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tests.in_process import call, graph_of
from tffrun.graphs import pipeline
from tffrun.graphs.ir import nodes
from tffrun.graphs.pipeline import Form, Target

nn = tf.nn
IMAGES = tff.TensorType(np.float32, [None, 6, 6, 4])


def random(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def before_and_after(function):
    graph = graph_of(tff.tensorflow.computation(lambda x: function(x), IMAGES))
    draft = pipeline.begin(graph, Target(rewrites=True))
    return graph, pipeline.finish(draft, Form.DATASETS)


def rewritten_ops(function, images):
    """Asserts that the rewrites change no result, and returns the ops that run."""
    graph, fast = before_and_after(function)
    got, expected = (call(each, tf.constant(images)) for each in (fast, graph))
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    return [node.op for node in nodes.everywhere(fast)]


def gradients_in_a_loop(network):
    """TensorFlow would give a loop's body none of oneDNN's kernels by itself."""

    def step(x):
        inputs = [x, tf.constant(random(3, 3, 4, 4)), tf.constant(random(4))]
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            output = network(*inputs)
            total = tf.reduce_sum(tf.sin(output))
        slopes = tape.gradient(total, inputs, unconnected_gradients="zero")
        return tf.concat([tf.reshape(each, [-1]) for each in (output, *slopes)], 0)

    def function(x):
        return tf.while_loop(
            lambda n, _: n < 1,
            lambda n, _: (n + 1, step(x)),
            (0, tf.zeros([0])),
            shape_invariants=(tf.TensorShape([]), tf.TensorShape([None])),
        )[1]

    return tf.function(function, autograph=False)


def layer(x, w, b, padding="SAME"):
    return nn.bias_add(nn.conv2d(x, w, 1, padding), b)


def read_twice(x, w, b):
    before = layer(x, w, b)
    return nn.max_pool2d(nn.relu(before), 2, 2, "VALID") + before[:, ::2, ::2]


def in_three_dimensions(x, w, _):
    volume = nn.conv3d(x[:, None], w[None], [1] * 5, "SAME")
    return nn.max_pool3d(volume, 2, 2, "SAME") + nn.avg_pool3d(volume, 2, 2, "SAME")


NETWORKS = {
    "pooled": lambda *a: nn.max_pool2d(nn.relu(layer(*a)), 2, 2, "VALID"),
    "overlapping": lambda *a: nn.max_pool2d(nn.relu(layer(*a, "VALID")), 3, 2, "SAME"),
    "no relu": lambda *a: nn.avg_pool2d(layer(*a), 2, 2, "SAME"),
    "read twice": read_twice,
    "grouped": lambda x, w, _: nn.depthwise_conv2d(x, w, [1, 2, 2, 1], "SAME"),
    "3d": in_three_dimensions,
    "dense": lambda x, w, b: tf.reshape(x, [-1, 36]) @ tf.reshape(w, [36, 4]) + b,
}


@pytest.mark.parametrize("rows", [3, 1])
@pytest.mark.parametrize("name", NETWORKS)
def test_onednns_kernels_give_the_same_outputs_and_gradients(name, rows):
    ops = rewritten_ops(gradients_in_a_loop(NETWORKS[name]), random(rows, 6, 6, 4))

    heavy = [op for op in ops if any(k in op for k in ("Conv", "Pool", "MatMul"))]
    assert heavy and all(op.startswith("_Mkl") for op in heavy)
    assert (name == "pooled") <= ("_MklNativeFusedConv2D" in ops)


@pytest.mark.parametrize("name", NETWORKS)
def test_an_empty_batch_has_gradients_of_zero(name):
    _, fast = before_and_after(gradients_in_a_loop(NETWORKS[name]))

    (found,) = call(fast, tf.zeros([0, 6, 6, 4]))

    np.testing.assert_array_equal(found, np.zeros(3 * 3 * 4 * 4 + 4))


def test_a_nan_passes_through_a_convolutions_relu():
    _, fast = before_and_after(gradients_in_a_loop(lambda *a: nn.relu(layer(*a))))

    (found,) = call(fast, tf.fill([1, 6, 6, 4], np.nan))

    assert np.isnan(found[: 6 * 6 * 4]).all()


def test_explicit_padding_is_left_to_tensorflow():
    def network(x, w, b):
        return layer(x, w, b, [[0, 0], [2, 1], [0, 1], [0, 0]])

    ops = rewritten_ops(gradients_in_a_loop(network), random(2, 6, 6, 4))

    assert "Conv2D" in ops and not any(op.startswith("_Mkl") for op in ops)


def descending(update):
    def function(images):
        weight = tf.Variable(tf.ones([6, 4]))

        def step(rate, image):
            update(weight, rate, image)
            return rate / 2

        @tf.function(autograph=False)
        def train(images):
            before = weight.read_value()
            tf.data.Dataset.from_tensor_slices(images[:, 0]).reduce(0.5, step)
            return before, weight.read_value()

        return train(images)

    return function


def written_between(weight, rate, x):
    old = weight.read_value()
    weight.assign_add(x)
    weight.assign(old - rate * x)


@pytest.mark.parametrize(
    "update, is_fused",
    [
        (lambda w, rate, x: w.assign(w - rate * (x * w)), True),
        (lambda w, rate, x: w.assign(w - tf.sin(x[0]) * 0.1), True),  # It broadcasts.
        (lambda w, rate, x: w.assign(w - x * x), False),
        (lambda w, rate, x: w.assign(x - rate * w), False),
        (written_between, False),
    ],
)
def test_plain_step_of_sgd_is_one_op(update, is_fused):
    ops = rewritten_ops(descending(update), random(3, 6, 6, 4))

    assert ("ResourceApplyGradientDescent" in ops) == is_fused
