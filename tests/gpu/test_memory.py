"""A GPU that runs out of memory. TensorFlow waits ten seconds before it says so."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tests.computations import at_clients, at_server
from tests.gates import pass_gate
from tests.gpu.mock_cuda import MEGABYTE

MEGABYTES = 128
LIMIT = MEGABYTES * MEGABYTE
VECTOR = tff.TensorType(np.float32, [None])


@pytest.fixture(scope="module")
def small(mock_cuda, start_lasting_worker):
    return start_lasting_worker(
        "--device=gpu", env=mock_cuda.environment(megabytes=MEGABYTES)
    )


def test_fewer_clients_are_under_way_when_the_fold_does_not_fit(small, tmp_path):
    size = LIMIT // 4 * 2 // 9  # Four fit: the totals, their sum and two outputs.

    @tff.tensorflow.computation(np.str_, np.str_)
    def spread(arrival, gate):
        return tf.fill([size], tf.cast(pass_gate(arrival, gate), tf.float32))

    @tff.federated_computation(at_clients((np.str_, np.str_)))
    def add_up(paths):
        return tff.federated_sum(tff.federated_map(spread, paths))

    # The first client waits for the fourth, so the outputs of those between pile up.
    paths = [(f"{tmp_path}/{n}", f"{tmp_path}/{n or 3}") for n in range(6)]
    with tffrun.connect(small.address):
        assert add_up(paths).shape == (size,)

    assert "GPU:0 ran out of memory: now 1 at once." in small.log()


def test_broadcast_that_does_not_fit_gets_a_clear_error(small):
    length = tff.tensorflow.computation(lambda v, _: tf.size(v), VECTOR, np.int32)

    @tff.federated_computation(at_server(VECTOR), at_clients(np.int32))
    def lengths(vector, clients):
        return tff.federated_map(length, (tff.federated_broadcast(vector), clients))

    with tffrun.connect(small.address):
        with pytest.raises(tffrun.Error, match="memory of GPU:0 even alone"):
            lengths(np.zeros(LIMIT // 4 + MEGABYTE, np.float32), [0])
        assert lengths(np.zeros(3, np.float32), [0]) == [3]
