"""How a worker picks and uses its devices."""

import os
from unittest import mock

import pytest
import tensorflow as tf

import tffrun
from tests import models
from tests.in_process import first_assignment, run_shard
from tffrun.engines import host
from tffrun.engines.tensorflow import trace
from tffrun.execution import cards, eager
from tffrun.execution.devices import Device
from tffrun.launch import startup
from tffrun_worker import hardware


@pytest.mark.parametrize(
    "visible, expected", [(None, "1"), ("4,6,7", "6"), ("GPU-a, GPU-b", "GPU-b")]
)
def test_gpu_number_counts_within_the_visible_devices(visible, expected):
    current = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}

    changes = hardware.environment(hardware.Request("gpu", 1), current)

    assert changes == {"CUDA_VISIBLE_DEVICES": expected}


@pytest.mark.parametrize("visible", ["3", "", "-1"])
def test_gpu_number_past_the_visible_devices_is_an_error(visible):
    with pytest.raises(tffrun.Error, match="gpu:1 counts within CUDA_VISIBLE_DEVICES"):
        hardware.environment(
            hardware.Request("gpu", 1), {"CUDA_VISIBLE_DEVICES": visible}
        )


@pytest.fixture
def config(monkeypatch):
    """Stands in for TensorFlow's device settings, on a host with three GPUs."""
    fake = mock.MagicMock()
    fake.list_physical_devices.return_value = ["a", "b", "c"]
    monkeypatch.setattr(tf, "config", fake)
    monkeypatch.setattr(eager, "set_threads", fake.set_threads)
    monkeypatch.setattr(hardware, "_memory_limits", dict)
    monkeypatch.setattr(hardware, "_cuda_error", lambda: None)
    monkeypatch.setattr(cards, "capability", lambda _: (9, 0))
    with mock.patch.dict(os.environ):
        yield fake


def test_worker_takes_every_gpu_with_memory_growth(config):
    devices = hardware.claim(hardware.Request("auto"))

    assert list(map(str, devices)) == ["GPU:0", "GPU:1", "GPU:2"]
    growth = config.experimental.set_memory_growth.call_args_list
    assert growth == [mock.call(gpu, True) for gpu in "abc"]


def test_local_workers_take_a_gpu_each_in_turn(config):
    for index in range(4):
        assert len(hardware.claim(hardware.Request("auto", share=(index, 4)))) == 1

    assert config.set_visible_devices.call_args_list == [
        mock.call([gpu], "GPU") for gpu in "abca"
    ]


@pytest.mark.parametrize("error", [None, RuntimeError("after being initialized")])
def test_driver_warns_only_if_it_is_too_late_to_hide_the_gpus(config, capfd, error):
    config.set_visible_devices.side_effect = error

    startup.load_driver()

    assert ("Import tffrun before" in capfd.readouterr().err) is bool(error)


def test_workers_on_a_host_share_the_cores_that_it_allows(config, monkeypatch):
    config.list_physical_devices.return_value = []
    monkeypatch.setattr(host, "cores", lambda: 36)

    (device,) = hardware.claim(hardware.Request("cpu", share=(0, 2), threads=3))

    assert (device.slots, device.memory) == (6, None)


@pytest.mark.parametrize(
    "has_header, expected", [(True, "CUDA 12.5."), (False, "CUDA.")]
)
def test_tensorflow_that_names_no_cuda_version_is_explained(
    config, monkeypatch, tmp_path, has_header, expected
):
    monkeypatch.setattr(hardware, "has_nvidia_card", lambda: True)
    monkeypatch.setattr(hardware, "_has_driver", lambda: True)
    monkeypatch.setattr(tf.test, "is_built_with_cuda", lambda: True)
    monkeypatch.setattr(tf.sysconfig, "get_build_info", dict)
    monkeypatch.setattr(tf.sysconfig, "get_include", lambda: str(tmp_path))
    if has_header:
        (folder := tmp_path / "third_party/gpus/cuda").mkdir(parents=True)
        (folder / "cuda_config.h").write_text('#define TF_CUDA_VERSION "12.5"\n')

    assert f"cannot load {expected} Install" in hardware.why_no_gpu()


@pytest.mark.parametrize("has_card", [True, False])
def test_auto_warns_only_of_a_card_that_it_cannot_use(
    config, monkeypatch, caplog, has_card
):
    config.list_physical_devices.return_value = []
    monkeypatch.setattr(hardware, "has_nvidia_card", lambda: has_card)
    monkeypatch.setattr(hardware, "_has_driver", lambda: has_card)

    assert list(map(str, hardware.claim(hardware.Request("auto")))) == ["CPU:0"]
    assert ("idle GPU" in caplog.text and "CUDA" in caplog.text) is has_card


def test_auto_warns_of_a_driver_that_does_not_start(config, monkeypatch, caplog):
    config.list_physical_devices.return_value = []
    monkeypatch.setattr(hardware, "has_nvidia_card", lambda: False)
    monkeypatch.setattr(hardware, "_cuda_error", lambda: "CUDA_ERROR_UNKNOWN")

    assert list(map(str, hardware.claim(hardware.Request("auto")))) == ["CPU:0"]
    assert "cuInit gives CUDA_ERROR_UNKNOWN" in caplog.text


def test_clients_spread_over_logical_devices_and_give_the_same_sums(cluster):
    process = models.fed_avg()
    assignment = first_assignment(
        process.next, process.initialize(), models.clients([8] * 6)
    )

    def totals(devices):
        return run_shard(assignment, devices)[1]

    with trace.placed_nodes() as placed:
        spread = totals([Device("CPU", 1), Device("CPU", 2)])

    assert {node.device[-5:] for node in placed if "MatMul" in node.op} == {
        "CPU:1",
        "CPU:2",
    }
    models.assert_close(spread, totals([Device()]))
