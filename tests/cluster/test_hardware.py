"""How a worker picks and uses its devices."""

import os
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tests import models
from tests.computations import INTEGERS, on_each_client
from tests.in_process import first_assignment, work
from tffrun.engines.cache import Cache
from tffrun.engines.devices import Device
from tffrun.engines.shard_loop import ShardLoop
from tffrun.engines.slots import Slots
from tffrun.engines.tensorflow import eager, trace, xla
from tffrun.engines.tensorflow.broadcast import Broadcast
from tffrun.engines.tensorflow.caller import Caller
from tffrun.engines.tensorflow.executable import Executable
from tffrun.launch import startup
from tffrun.plan.passes import Options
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


def test_driver_hides_the_gpus_from_itself(config):
    startup.load_driver()

    config.set_visible_devices.assert_called_once_with([], "GPU")


@pytest.mark.parametrize("has_card", [True, False])
def test_auto_warns_only_of_a_card_that_it_cannot_use(
    config, monkeypatch, caplog, has_card
):
    config.list_physical_devices.return_value = []
    monkeypatch.setattr(hardware, "has_nvidia_card", lambda: has_card)
    monkeypatch.setattr(hardware, "_has_driver", lambda: has_card)

    assert list(map(str, hardware.claim(hardware.Request("auto")))) == ["CPU:0"]
    assert ("idle GPU" in caplog.text and "CUDA" in caplog.text) is has_card


def test_clients_spread_over_logical_devices_and_give_the_same_sums(cluster):
    process = models.fed_avg()
    assignment = first_assignment(
        process.next, process.initialize(), models.clients([8] * 6)
    )

    def totals(devices):
        run = ShardLoop(
            Caller(Cache(2**24)),
            Slots(devices),
            assignment.pass_,
            Options(),
            Broadcast(assignment.shared),
        )
        run.add(assignment.clients)
        run.wait(len(assignment.clients), timeout=120)
        return run.totals()

    with trace.placed_nodes() as placed:
        spread = totals([Device("CPU", 1), Device("CPU", 2)])

    assert {node.device[-5:] for node in placed if "MatMul" in node.op} == {
        "CPU:1",
        "CPU:2",
    }
    models.assert_close(spread, totals([Device()]))


def test_xla_compiles_only_so_many_batch_shapes(monkeypatch):
    monkeypatch.setattr(xla, "MAX_SHAPES", 2)
    datasets = [tf.data.Dataset.range(n).batch(n) for n in (1, 2, 3, 2)]

    @tff.tensorflow.computation(tff.SequenceType(tff.TensorType(np.int64, [None])))
    def add_up(batches):
        return batches.reduce(np.int64(0), lambda s, batch: s + tf.reduce_sum(batch))

    assignment, caller = (
        first_assignment(on_each_client(add_up), datasets),
        Caller(Cache(2**24)),
    )

    with mock.patch.object(
        Executable, "load", autospec=True, side_effect=Executable.load
    ) as load:
        sums = [
            work(assignment, caller, options=Options(xla=True), client=i)
            for i in range(4)
        ]

    forms = [
        call.args[1].name for call in load.call_args_list if call.args[0].batchable
    ]
    assert sums == [[0], [1], [3], [1]]
    assert forms == ["COMPILED", "COMPILED", "BATCHES", "COMPILED"]


@pytest.mark.parametrize(
    "step",
    [
        lambda x: tf.strings.to_number(tf.strings.as_string(x), tf.int64),
        lambda x: x + tf.random.uniform([], 0, 1, tf.int64),
    ],
)
def test_step_that_xla_cannot_take_runs_plainly_with_one_warning(caplog, step):
    add_up = tff.tensorflow.computation(
        lambda d: d.reduce(np.int64(0), lambda s, x: s + step(x)), INTEGERS
    )
    assignment = first_assignment(on_each_client(add_up), [tf.data.Dataset.range(5)])
    caller = Caller(Cache(2**24))

    assert [work(assignment, caller, options=Options(xla=True)) for _ in range(2)] == [
        [10]
    ] * 2
    assert caplog.text.count("runs without XLA") == 1
