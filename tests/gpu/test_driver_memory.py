"""A driver leaves the GPUs to workers, whatever the order of its script."""

import os
import subprocess
import sys

import pytest

from tests.gpu.mock_cuda import MEGABYTE, Counts

_BEFORE_CONNECTING = """
import tffrun
import sys
assert "tensorflow" not in sys.modules
import numpy as np, psutil, tensorflow as tf, tensorflow_federated as tff

datasets = [tf.data.Dataset.from_tensor_slices(tf.ones([4, 2]) * 2)]

@tff.tensorflow.computation(tff.SequenceType(tff.TensorType(np.float32, [2])))
def add_up(rows):
    return rows.reduce(tf.zeros([2]), tf.add)

at_clients = tff.FederatedType(add_up.type_signature.parameter, tff.CLIENTS)

@tff.federated_computation(at_clients)
def process(datasets):
    return tff.federated_sum(tff.federated_map(add_up, datasets))

with tffrun.local():
    process(datasets)
    print(*(child.pid for child in psutil.Process().children()))
"""


@pytest.fixture
def run(mock_cuda):
    """Runs a script, and returns its counts and the words that it printed."""

    def run(script):
        output = subprocess.check_output(
            [sys.executable, "-c", f"import os; print(os.getpid())\n{script}"],
            env=os.environ | mock_cuda.environment(),
            text=True,
        )
        pid, *words = output.split()
        return mock_cuda.counts(pid), words

    return run


def test_data_made_before_connecting_leaves_the_gpu_to_local_workers(run, mock_cuda):
    driver, (pid,) = run(_BEFORE_CONNECTING)

    worker = mock_cuda.counts(pid)
    assert driver == Counts()
    assert worker.kernels >= 4
    assert 0 < worker.allocated < 16 * MEGABYTE


def test_tensorflow_may_be_imported_first(run):
    driver, words = run(
        "import tensorflow as tf, tffrun; print(float(tf.ones([]) + 1))"
    )

    assert (driver, words) == (Counts(), ["2.0"])


def test_script_can_take_the_gpus_back(run):
    driver, _ = run(
        "import tffrun, tensorflow as tf\n"
        "tf.config.set_visible_devices(tf.config.list_physical_devices('GPU'), 'GPU')\n"
        "tf.ones([]) + 1"
    )

    assert driver.allocated > 14_000 * MEGABYTE
