"""Real processes on the mock CUDA driver. The values that they compute mean nothing."""

import shutil
import sys
from pathlib import Path

import pytest
import tensorflow as tf

from tests.gpu.mock_cuda import GpuWorker, MockCuda


@pytest.fixture(scope="session")
def mock_cuda(tmp_path_factory):
    if sys.platform != "linux" or not tf.test.is_built_with_cuda():
        pytest.skip("The mock CUDA driver needs TensorFlow's CUDA build, for Linux.")
    if not (shutil.which("gcc") and shutil.which("nm")):
        pytest.skip("The mock CUDA driver is built with gcc and nm.")
    return MockCuda.build(Path(tf.__file__).parent, tmp_path_factory.mktemp("cuda"))


@pytest.fixture(scope="session")
def gpu_worker(mock_cuda, start_shared_worker):
    """A worker with one GPU, which tests share."""
    worker = start_shared_worker("--device=gpu", env=mock_cuda.environment())
    return GpuWorker(worker, mock_cuda)


@pytest.fixture(scope="session")
def two_gpu_worker(mock_cuda, start_shared_worker):
    """Another with two GPUs. A lone client may run on either.

    Each has one slot, so that two clients that run at once never share a GPU.
    """
    flags = "--device=gpu", "--max_concurrent_computation_calls=1"
    worker = start_shared_worker(*flags, env=mock_cuda.environment(gpus=2))
    return GpuWorker(worker, mock_cuda)
