"""A large tensor's memory is used again, unless something else can see it."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tests.computations import at_clients
from tests.in_process import call
from tffrun.execution import donation, eager
from tffrun.execution.cancellation import Cancellation
from tffrun.graphs.ir.builder import Builder
from tffrun.graphs.rewrites import constants, divisors, donations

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


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.float64, np.float16])
@pytest.mark.parametrize("is_held", [False, True])
def test_what_was_received_is_copied_only_if_it_must_be(dtype, is_held):
    expected = (np.arange(SIZE) % 1000).astype(dtype).reshape(4, -1)
    room = donation.allocate(expected.nbytes)
    room[:] = expected.tobytes()
    arrays = [np.frombuffer(room, dtype).reshape(4, -1)]
    address, held = arrays[0].ctypes.data, arrays[0][1] if is_held else None
    del room

    result = donation.copy(arrays.pop())

    np.testing.assert_array_equal(result, expected, strict=True)
    if expected.itemsize == 4:
        assert (result.ctypes.data == address) is not is_held
    assert not np.shares_memory(result, held)


@pytest.mark.parametrize("part", [np.transpose, np.flip, lambda whole: whole[1:]])
def test_part_of_a_tensors_memory_is_not_taken_for_the_whole(part):
    whole = donation.as_array(tf.reshape(tf.range(SIZE), [1024, -1]))

    np.testing.assert_array_equal(donation.copy(part(whole)), part(whole))


@pytest.mark.parametrize("shape", [(), (37,), (5, 37), (2, 1, 37)])
def test_dividing_before_broadcasting_gives_the_same(shape):
    builder, kind = Builder(), tf.float32
    inputs = [builder.constant(7, kind), builder.constant([5, 37], tf.int32)]
    spread = builder.op("BroadcastTo", inputs, T=kind)
    divided = builder.op("RealDiv", [builder.argument(kind), spread], T=kind)
    graph = builder.finish([divided])
    given = tf.constant(np.random.default_rng(0).random(shape), kind)

    rewritten = divisors.broadcast_after_dividing(graph)

    assert not any(spread in node.input for node in rewritten.node)
    np.testing.assert_array_equal(call(rewritten, given), call(graph, given))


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
