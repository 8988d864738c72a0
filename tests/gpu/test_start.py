"""How a worker starts on GPUs, and what it says when CUDA fails."""

import os
import subprocess
import sys

import pytest

from tests.gpu.mock_cuda import DRIVER_MISMATCH, MEGABYTE, OUT_OF_MEMORY, Counts

_CLAIM = """
import os
from tffrun_worker import hardware
(device,) = hardware.claim(hardware.Request("auto", share=(1, 2)))

import tensorflow as tf
with tf.device(device.name):  # All but a little must fit.
    tf.raw_ops.Empty(shape=[(device.memory - 2**23) // 4], dtype=tf.float32)
print(os.getpid(), device.memory)
"""


def test_worker_knows_its_gpus_memory_and_opens_no_other(mock_cuda):
    output = subprocess.check_output(
        [sys.executable, "-c", _CLAIM],
        env=os.environ | mock_cuda.environment(gpus=2, megabytes=4000),
        text=True,
    )

    pid, memory = output.split()
    # TensorFlow keeps some back for CUDA's libraries.
    assert 2000 * MEGABYTE < int(memory) < 4000 * MEGABYTE
    assert mock_cuda.counts(pid, 1).allocated == pytest.approx(int(memory), rel=0.01)
    assert mock_cuda.counts(pid, 0) == Counts()


_DESCRIBE = """
from tffrun_worker import hardware
(device,) = hardware.claim(hardware.Request("gpu"))

import tensorflow as tf
from tffrun.execution import cards
with device.alone():
    speed = cards.speed(device.card)
is_rough = tf.config.experimental.tensor_float_32_execution_enabled()
print(bool(device.exclusion), is_rough)
print(int(speed.operations), int(speed.bytes))
"""


@pytest.mark.parametrize(
    "variables, expected, lanes",
    [
        ({}, "False True", 64),
        ({"MOCK_CUDA_MAJOR": "10", "NVIDIA_TF32_OVERRIDE": "0"}, "True False", 128),
    ],
)
def test_worker_reads_its_card_and_obeys_the_tensorfloat_variable(
    mock_cuda, variables, expected, lanes
):
    output = subprocess.check_output(
        [sys.executable, "-c", _DESCRIBE],
        env=os.environ | mock_cuda.environment() | variables,
        text=True,
    )

    # The mock has 80 multiprocessors, clocks of 1,024 kHz and a bus of 1,024 bits.
    rates = f"{2 * 80 * lanes * 1_024_000} {2 * 128 * 1_024_000}"
    assert output.splitlines() == [expected, rates]


@pytest.mark.parametrize(
    "fault, reason",
    [
        ({"init_error": DRIVER_MISMATCH}, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
        ({"context_error": OUT_OF_MEMORY}, "CUDA_ERROR_OUT_OF_MEMORY"),
    ],
    ids=["driver", "context"],
)
def test_cuda_error_ends_the_worker_with_its_name(mock_cuda, fault, reason):
    done = subprocess.run(
        [sys.executable, "-m", "tffrun_worker", "--device=gpu", "--check"],
        env=os.environ | mock_cuda.environment(**fault),
        capture_output=True,
        text=True,
    )

    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert reason in done.stderr.splitlines()[-1]
