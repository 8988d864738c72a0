"""What crosses between the host and a GPU, and which GPU does the work."""

import sys

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tests import indexing, models
from tests.computations import INTEGERS, Dataset, integers, on_each_client
from tests.gates import count_files
from tests.gpu.mock_cuda import GpuWorker
from tests.workers import Worker

STEPS = 50
WEIGHTS = np.ones([64, 64], np.float32)
BATCH_BYTES = 4 * (6 * 6 * 4 + 8)

_WORKER_WITHOUT_CHECKS = """
import sys
from tffrun_worker import command, hardware

def claim(request, claim=hardware.claim):
    devices = claim(request)
    from tffrun.graphs.rewrites import index_checks

    index_checks.check_indices = lambda graph, device, kernels: graph
    return devices

hardware.claim = claim
sys.argv = sys.argv[3:]
command.main()
"""


@pytest.fixture(scope="module")
def unchecked_gpu_worker(mock_cuda):
    prefix = [sys.executable, "-c", _WORKER_WITHOUT_CHECKS]
    env = mock_cuda.environment()
    worker = Worker("--port=0", "--device=gpu", prefix=prefix, env=env)
    yield GpuWorker(worker, mock_cuda)
    worker.stop()


@pytest.mark.parametrize(
    "kind, rewrites, uploads, downloads",
    [
        ("dense", True, 7, 0),
        ("convolutional", True, 7, 0),
        ("recurrent", True, 7, 0),
        ("dropout", True, 7, 0),  # Its keys stay on the host.
        ("int64_embedding", True, 7, 0),
        ("int64_embedding", False, 10, 2),
        ("dense", False, 10, 2),  # A reduce's own state returns to the host.
    ],
)
def test_only_the_batch_and_scalars_cross_on_each_step(
    gpu_worker, kind, rewrites, uploads, downloads
):
    with tffrun.connect([gpu_worker.address], rewrites=rewrites):
        more = gpu_worker.measure_steps(models.fed_avg(kind), STEPS)

    assert more.kernels > 10 * STEPS
    assert more.uploads <= uploads * STEPS
    assert more.downloads <= downloads * STEPS
    assert 0 <= (more.uploaded + more.downloaded) / STEPS - BATCH_BYTES <= 64
    assert "out of range" not in gpu_worker.log()  # No client ran again on the CPU.


@pytest.mark.parametrize("rewrites", [True, False])
@pytest.mark.parametrize(
    "name, uploads",
    [
        ("GatherV2", 0),
        ("GatherV2 of int32", 0),
        ("GatherV2 on the last axis", 0),
        ("ResourceGather", 0),
        ("ResourceScatterAdd", 0),
        ("UnsortedSegmentSum", 0),
        ("ReverseSequence", 0),
        ("GatherNd", 1),  # Its limits are a vector.
        ("ScatterNd", 1),
        ("TensorScatterUpdate", 1),
    ],
)
def test_check_of_an_index_downloads_nothing_on_each_step(
    gpu_worker, unchecked_gpu_worker, name, uploads, rewrites
):
    @tff.tensorflow.computation(INTEGERS)
    def client(ids):
        variable = tf.Variable(indexing.TABLE)
        use = {
            "ResourceGather": variable.sparse_read,
            "ResourceScatterAdd": lambda i: variable.scatter_add(
                tf.IndexedSlices(indexing.ROW, i)
            ),
        }.get(name, indexing.USES[name][0])

        def step(total, index):
            return total + tf.reduce_sum(tf.cast(use(index), tf.float32))

        return ids.batch(1).reduce(0.0, step)

    def per_step(worker):
        with tffrun.connect([worker.address], rewrites=rewrites, engine="tensorflow"):
            _, (few,), (many,) = (
                worker.measure(on_each_client(client), [integers(*[0] * steps)])
                for steps in (2, 2, 2 + STEPS)
            )
        return many - few

    checked, unchecked = per_step(gpu_worker), per_step(unchecked_gpu_worker)

    assert checked.kernels >= unchecked.kernels + STEPS
    assert checked.downloads <= unchecked.downloads
    assert checked.uploads <= unchecked.uploads + uploads * STEPS
    assert "out of range" not in gpu_worker.log()


def train(weights, dataset, noise=lambda: 1.0):
    def step(count, _):
        weights.assign(tf.tanh(weights * noise()))
        return count + 1

    return dataset.reduce(0, step)


def once(weights):
    return train(weights, Dataset.range(STEPS))


def with_a_seeded_draw(weights):
    return train(weights, Dataset.range(STEPS), lambda: tf.random.uniform([], seed=1))


def nested(weights):
    inner = Dataset.range(STEPS // 2)
    return Dataset.range(2).reduce(0, lambda count, _: count + train(weights, inner))


def within_a_map(_):
    def prepare(_):
        return Dataset.range(STEPS).reduce(WEIGHTS, lambda x, _: tf.tanh(x))

    return Dataset.range(1).map(prepare).reduce(0, lambda n, x: n + tf.size(x))


def measure_two_at_once(worker, folder, work, rewrites):
    """Each of two clients waits until the other has begun, so they take a GPU each."""

    @tff.tensorflow.computation(np.str_)
    def client(name):
        weights = tf.Variable(WEIGHTS)

        @tf.function
        def meet_and_work(name):
            tf.io.write_file(name, "")
            everyone = tf.strings.regex_replace(name, ".$", "*")
            arrived = tf.constant(0)
            while arrived < 2:
                arrived = count_files(everyone)
            return work(weights)

        return meet_and_work(name)

    names = [str(folder / name) for name in "ab"]
    with tffrun.connect([worker.address], rewrites=rewrites):
        return worker.measure(on_each_client(client), names)


@pytest.mark.parametrize("rewrites", [True, False])
@pytest.mark.parametrize("work", [once, with_a_seeded_draw, nested])
def test_reduce_runs_on_its_clients_gpu_and_leaves_the_weights_there(
    two_gpu_worker, tmp_path, work, rewrites
):
    for counts in measure_two_at_once(two_gpu_worker, tmp_path, work, rewrites):
        assert counts.kernels >= STEPS
        assert counts.uploaded + counts.downloaded < 3 * WEIGHTS.nbytes
        assert counts.peer_copies == 0


def test_reduce_within_a_pipeline_stays_on_the_host(two_gpu_worker, tmp_path):
    for counts in measure_two_at_once(two_gpu_worker, tmp_path, within_a_map, True):
        assert counts.kernels < STEPS


def test_clients_on_a_gpu_share_one_stream(gpu_worker):
    process = models.fed_avg()
    with tffrun.connect([gpu_worker.address]) as cluster:
        process.next(process.initialize(), models.clients([40] * 8))
        (status,) = cluster.status()

    assert gpu_worker.counts().streams == 1
    assert (status.devices, status.slots) == (("GPU:0",), 2)


def test_status_lists_each_gpu_and_adds_up_their_slots(two_gpu_worker):
    with tffrun.connect([two_gpu_worker.address]) as cluster:
        (status,) = cluster.status()

    assert (status.devices, status.slots) == (("GPU:0", "GPU:1"), 2)


def test_graph_with_seeded_dropout_is_loaded_once(two_gpu_worker):
    """Each load uploads the graph's constants, so a later client would show it."""

    @tff.tensorflow.computation(tff.SequenceType(np.int64))
    def drop(steps):
        weights = tf.constant(np.arange(WEIGHTS.size, dtype="f4"))
        return steps.reduce(
            0.0, lambda s, _: s + tf.reduce_sum(tf.nn.dropout(weights, 0.5, seed=1))
        )

    cohort, one_round = [Dataset.range(2)] * 8, on_each_client(drop)
    with tffrun.connect([two_gpu_worker.address]):
        first, later = (
            sum(gpu.uploaded for gpu in two_gpu_worker.measure(one_round, cohort))
            for _ in range(2)
        )

    assert first >= WEIGHTS.nbytes
    assert later < 2 * WEIGHTS.nbytes  # The second GPU may only now get a client.
