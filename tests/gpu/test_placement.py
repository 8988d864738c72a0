"""No dataset is copied to a GPU, and the maths is on it.

TensorFlow refuses to copy a dataset's variant to a GPU, so a round that ends has
copied none. The last two tests take tffrun's placement away, and each half then fails.
"""

import sys

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tests import models
from tests.computations import INTEGERS, integers, on_each_client
from tests.gpu.mock_cuda import GpuWorker
from tests.models import Loop

STEPS = 20
# Two dense layers: two outputs, two kernels' gradients, and the gradient between them.
PRODUCTS_PER_STEP = 5

_WORKER_WITH_ANOTHER_PLACEMENT = """
import sys
from tffrun_worker import command, hardware

def claim(request, claim=hardware.claim):
    devices = claim(request)
    from tffrun.graphs.ir import nodes
    from tffrun.graphs.rewrites import placement

    def left_to_tensorflow(graph, device, kernels):
        return graph

    def wherever_there_is_a_kernel(graph, device, kernels):
        graph = nodes.copy(graph)
        for node in nodes.everywhere(graph):
            if node.op in ("_Arg", "_Retval") or placement.is_dataset_op(node.op):
                continue
            if kernels.can_run(node):
                node.device = device
        return graph

    placement.place = {placement}
    return devices

hardware.claim = claim
sys.argv = sys.argv[3:]
command.main()
"""


@pytest.mark.parametrize("rewrites", [True, False])
@pytest.mark.parametrize("loop", Loop)
def test_every_product_of_fed_avg_is_on_the_gpu(gpu_worker, loop, rewrites):
    with tffrun.connect(gpu_worker.address, rewrites=rewrites):
        counts = gpu_worker.measure_steps(models.fed_avg("dense", loop), STEPS)

    assert counts.products == PRODUCTS_PER_STEP * STEPS


def two_convolutions():
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [
            layers.InputLayer((6, 6)),
            layers.Reshape((6, 6, 1)),
            layers.Conv2D(4, 3, activation="relu"),
            layers.Conv2D(4, 3, strides=2),
            layers.Flatten(),
            layers.Dense(3),
        ]
    )
    return tff.learning.models.from_keras_model(model, models.loss(), models.BATCH)


@pytest.mark.parametrize("rewrites", [True, False])
def test_convolutions_and_both_their_gradients_are_on_the_gpu(gpu_worker, rewrites):
    process = tff.learning.algorithms.build_weighted_fed_avg(
        two_convolutions, tff.learning.optimizers.build_sgdm(0.1)
    )
    with tffrun.connect(gpu_worker.address, rewrites=rewrites):
        counts = gpu_worker.measure_steps(process, STEPS)

    assert counts.convolutions == counts.filter_gradients == 2 * STEPS
    assert counts.input_gradients == STEPS  # The images need no gradient.


def through_a_call(dataset, _):
    return tf.function(lambda dataset: dataset.skip(2))(dataset)


def through_a_branch(dataset, count):
    return tf.cond(count > 0, lambda: dataset.skip(2), lambda: dataset)


def through_a_loop(dataset, count):
    _, rest = tf.while_loop(
        lambda done, _: done < count,
        lambda done, rest: (done + 1, rest.skip(1)),
        (0, dataset),
    )
    return rest


@pytest.mark.parametrize("rewrites", [True, False])
@pytest.mark.parametrize("skip", [through_a_call, through_a_branch, through_a_loop])
def test_dataset_stays_on_the_host_beside_maths_on_the_gpu(gpu_worker, skip, rewrites):
    # The mock's kernels compute nothing, but TensorFlow does int32 sums on the host.
    @tff.tensorflow.computation(INTEGERS, np.int32)
    def client(dataset, count):
        def step(weights, value):
            return tf.matmul(weights, weights) + tf.cast(value, tf.float32)

        rest = skip(dataset, count)
        return rest, rest.reduce(np.ones([8, 8], np.float32), step)

    before = gpu_worker.counts()
    with tffrun.connect(gpu_worker.address, rewrites=rewrites):
        ((rest, _),) = on_each_client(client)([(integers(3, 1, 4, 1, 5), 2)])

    assert list(rest) == [4, 1, 5]
    assert (gpu_worker.counts() - before).products == 3


@pytest.fixture
def start_with_placement(mock_cuda, start_worker):
    def start(placement):
        script = _WORKER_WITH_ANOTHER_PLACEMENT.format(placement=placement)
        worker = start_worker(
            "--device=gpu",
            prefix=[sys.executable, "-c", script],
            env=mock_cuda.environment(),
        )
        return GpuWorker(worker, mock_cuda)

    return start


def test_placing_by_kernels_alone_copies_a_dataset_and_fails(start_with_placement):
    worker = start_with_placement("wherever_there_is_a_kernel")
    refusal = "No unary variant device copy function.*DatasetVariantWrapper"

    with tffrun.connect(worker.address, rewrites=False):
        for loop in Loop:
            with pytest.raises(tffrun.Error, match=refusal):
                worker.measure_steps(models.fed_avg("dense", loop), STEPS)


def test_tensorflows_own_placement_leaves_the_maths_on_the_host(start_with_placement):
    worker = start_with_placement("left_to_tensorflow")

    with tffrun.connect(worker.address):
        for loop in Loop:
            counts = worker.measure_steps(models.fed_avg("dense", loop), STEPS)
            assert counts.products == counts.kernels == 0
