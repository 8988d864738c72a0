"""Real processes on the mock CUDA driver. The values that they compute mean nothing."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf

from tests.gpu.mock_cuda import GpuWorker, MockCuda

_FIND_TENSORFLOW = "import importlib.util as u; print(u.find_spec('tensorflow').origin)"


@pytest.fixture(scope="session")
def mock_cuda_for(tmp_path_factory):
    """Builds the mock for the TensorFlow of a Python, once."""
    if sys.platform != "linux" or not tf.test.is_built_with_cuda():
        pytest.skip("The mock CUDA driver needs TensorFlow's CUDA build, for Linux.")
    if not (shutil.which("gcc") and shutil.which("nm")):
        pytest.skip("The mock CUDA driver is built with gcc and nm.")

    @functools.cache
    def build(python):
        origin = subprocess.check_output([python, "-c", _FIND_TENSORFLOW], text=True)
        return MockCuda.build(Path(origin).parent, tmp_path_factory.mktemp("cuda"))

    return build


@pytest.fixture(scope="session")
def mock_cuda(mock_cuda_for):
    if not tf.__version__.startswith("2.14."):
        pytest.skip("Later TensorFlows start on the mock, but cannot run an op on it.")
    return mock_cuda_for(sys.executable)


@pytest.fixture(params=["own_tensorflow", "other_tensorflow"])
def any_python(request):
    if request.param == "own_tensorflow":
        return sys.executable
    return request.getfixturevalue("other_python")


def _starter(mock, start):
    def start_on_mock(*flags, **hardware):
        worker = start("--device=gpu", *flags, env=mock.environment(**hardware))
        return GpuWorker(worker, mock)

    return start_on_mock


@pytest.fixture
def start_gpu_worker(mock_cuda, start_worker):
    """Starts workers that end with the test. Keywords go to `MockCuda.environment`."""
    return _starter(mock_cuda, start_worker)


@pytest.fixture(scope="session")
def gpu_worker(mock_cuda, start_lasting_worker):
    """A worker with two GPUs that tests share. A lone client runs on the first."""
    return _starter(mock_cuda, start_lasting_worker)(gpus=2)
