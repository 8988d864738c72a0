"""A large tensor's memory is used again, unless something else can see it."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tests.computations import at_clients
from tests.in_process import call
from tffrun.engines.cancellation import Cancellation
from tffrun.engines.tensorflow import donation, eager
from tffrun.graphs.ir.builder import Builder
from tffrun.graphs.rewrites import constants, donations

SIZE = 2**20


@pytest.mark.parametrize("is_held", [False, True])
def test_result_takes_the_memory_of_a_donation_that_nobody_holds(is_held):
    builder = Builder()
    inputs = [builder.argument(tf.float32), builder.argument(tf.float32)]
    graph = builder.finish([builder.op("Mul", inputs, T=tf.float32)])
    taking = eager.Function(
        donations.take_from_variables(graph, [0]), in_one_thread=True
    )
    given, two = tf.range(SIZE, dtype=tf.float32), tf.constant(2.0)
    (before,), address = call(graph, given, two), eager.to_array(given).ctypes.data
    offered, given = donation.offer(given), given if is_held else None

    (after,) = taking([offered.variable, two], Cancellation())

    np.testing.assert_array_equal(after, before)
    assert (eager.to_array(after).ctypes.data == address) is not is_held
    if is_held:
        np.testing.assert_array_equal(given, np.arange(SIZE))


def test_hidden_fill_gives_the_same():
    builder = Builder()
    inputs = [builder.constant([SIZE], tf.int32), builder.constant(3, tf.float32)]
    graph = builder.finish([builder.op("Fill", inputs, T=tf.float32)])

    hidden = constants.hide_large_fills(graph)

    assert hidden != graph
    np.testing.assert_array_equal(call(hidden), call(graph))


def test_large_values_come_back_right_and_share_no_memory(cluster):
    kind = tff.TensorType(np.float32, [SIZE])
    add = tff.tensorflow.computation(lambda a, b: a + b, kind, np.float32)

    @tff.federated_computation(
        tff.FederatedType(kind, tff.SERVER), at_clients(np.float32)
    )
    def round_(model, steps):
        shared = tff.federated_broadcast(model)
        moved = tff.federated_map(add, (shared, steps))
        mean = tff.federated_mean(moved)
        return mean, mean, tff.federated_mean(shared), tff.federated_sum(moved), model

    model = np.arange(SIZE, dtype=np.float32)

    for _ in range(2):  # A worker's cached broadcast must be as it was.
        results = round_(model, [0.0, 1.0, 2.0, 5.0])
        expected = model + 2, model + 2, model, 4 * model + 8, model
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, wanted)
            result[:] = -1
    np.testing.assert_array_equal(model, np.arange(SIZE))
