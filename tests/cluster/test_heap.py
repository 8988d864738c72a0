"""What oneDNN gets wrong in plain TensorFlow runs right on a worker.

The workers run under glibc's checker, which aborts on a write past an allocation.
"""

import ctypes.util

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tests.workers import Worker

CHECKED = {"LD_PRELOAD": "libc_malloc_debug.so.0", "MALLOC_CHECK_": "3"}

pytestmark = pytest.mark.skipif(
    not ctypes.util.find_library("c_malloc_debug"), reason="It needs glibc's checker."
)


@pytest.fixture(scope="module")
def address():
    flags = "--port=0", "--device=cpu", "--max_concurrent_computation_calls=4"
    worker = Worker(*flags, env=CHECKED)
    try:
        yield worker.address
    finally:
        worker.stop()


def on_both_paths(address, function, clients):
    """Yields each client's result beside its data, with and without rewrites."""
    member = tff.TensorType(np.float32, [None, *clients[0].shape[1:]])
    work = tff.tensorflow.computation(function, member)

    @tff.federated_computation(tff.FederatedType(member, tff.CLIENTS))
    def each(values):
        return tff.federated_map(work, values)

    for rewrites in (True, False):
        with tffrun.connect([address], rewrites=rewrites, timeout=3):
            yield from zip(each(clients), clients, strict=True)


def test_the_gradient_of_a_strided_1x1_filter_stays_in_its_memory(address):
    def gradient(images):
        weights = tf.ones([1, 1, 4, 16])
        with tf.GradientTape() as tape:
            tape.watch(weights)
            output = tf.nn.conv2d(images, weights, 2, "SAME")
        return tape.gradient(output, weights)[0, 0, :, 0]

    rng = np.random.default_rng(0)
    clients = [rng.random((n, 28, 28, 4), np.float32) for n in (12, 1, 9, 5)]

    for got, images in on_both_paths(address, gradient, clients):
        expected = images[:, ::2, ::2].sum((0, 1, 2), np.float64)
        np.testing.assert_allclose(got, expected, rtol=1e-4)


def test_uneven_clients_normalise_their_layers_side_by_side(address):
    steps = 60

    def normalize(rows):
        layer = tf.keras.layers.LayerNormalization(epsilon=1e-3)
        layer.build(rows.shape)

        def step(count, _):  # The shift, which changes nothing, keeps it in the loop.
            return count + 1, layer(rows + count / steps)

        return tf.while_loop(lambda count, _: count < steps, step, (0.0, rows))[1]

    rng = np.random.default_rng(0)
    clients = [rng.random((n, 2**13), np.float32) for n in range(20, 8, -1)]

    for got, rows in on_both_paths(address, normalize, clients):
        centred = rows - rows.mean(1, keepdims=True)
        expected = centred / np.sqrt(rows.var(1, keepdims=True) + 1e-3)
        np.testing.assert_allclose(got, expected, atol=1e-3)
