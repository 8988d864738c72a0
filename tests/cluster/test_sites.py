"""Workers that dial out do what those with a port do."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import portpicker
import psutil
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from benchmarks import sizes
from tests.cluster.gated import VALUES
from tests.computations import on_each_client
from tests.workers import wait_until
from tffrun.launch import connect


def run(name, *flags):
    script = f"from tffrun.commands.{name} import main; main()"
    command = [sys.executable, "-c", script, *flags]
    return subprocess.run(command, capture_output=True, text=True)


def test_site_opens_no_port_and_gives_the_same_bits(sites, addresses, gated):
    with tffrun.connect(addresses):
        expected = gated.run()

    with sites.connect(["north", "south"]) as cluster:
        assert gated.run() == expected
        assert [worker.address for worker in cluster.status()] == ["north", "south"]
        worker = sites.proxy("north").worker
        sockets = psutil.Process(worker.process.pid).net_connections("all")

    assert worker.ready_line.startswith("tffrun-worker ready to dial 127.0.0.1:")
    assert {each.status for each in sockets if each.laddr} == {"ESTABLISHED"}


def test_values_of_many_chunks_go_both_ways(sites):
    weights = [np.arange(size, dtype=np.float32) for size in (6_000_000, 10)]
    average = sizes.averaging(list(map(len, weights)))

    with sites.connect(["north"]):
        means = average(weights, [1.0, 3.0])

    for mean, given in zip(means, weights, strict=True):
        np.testing.assert_array_equal(mean, given + 2)


def test_failure_names_the_site(sites):
    divide = tff.tensorflow.computation(lambda x: tf.math.floordiv(6, x), np.int32)

    with sites.connect(["south"]):
        with pytest.raises(tffrun.Error, match="at client 1, on the worker south: "):
            on_each_client(divide)([1, 0])
        assert on_each_client(divide)([2, 3]) == [3, 2]


def test_refusal_reaches_a_driver_that_is_still_writing(sites, caplog):
    worker = sites.start("--max_held_megabytes=8")
    total = tff.tensorflow.computation(
        lambda x: tf.reduce_sum(x), tff.TensorType(np.float32, [None])
    )

    @tff.federated_computation(
        tff.FederatedType(total.type_signature.parameter, tff.SERVER)
    )
    def everywhere(x):
        return tff.federated_map(total, tff.federated_broadcast(x))

    with sites.connect([worker.address], default_num_clients=1):
        assert everywhere(np.ones(100, np.float32)) == [100]
        with pytest.raises(tffrun.Error, match=r"east-0 refused .*--max_held"):
            everywhere(np.ones(4_000_000, np.float32))

    assert "Lost" not in caplog.text


def test_other_processes_reach_sites_through_the_driver(sites, gated):
    with sites.connect(["north", "south"]) as cluster:
        expected = gated.run()

        with connect.invitation(cluster) as (join, _), join() as guest:
            folder = Path(guest.addresses[0].removeprefix("unix:")).parent
            assert folder.stat().st_mode & 0o777 == 0o700
            assert gated.run() == expected
            assert expected[2] == VALUES
            sites.proxy("south").close()
            wait_until(lambda: "not dialled again" in str(guest.status()[1].error))


def test_status_command_listens(sites):
    address = f"127.0.0.1:{portpicker.pick_unused_port()}"
    sites.proxy("north").put_through(address)
    sites.callback(sites.proxy("north").close)

    seen = run(
        "status", f"--listen={address}", "--wait_for=1", "--json", "--timeout=60"
    )

    assert [(w["address"], w["slots"]) for w in json.loads(seen.stdout)] == [
        ("north", 2)
    ]
    assert seen.stderr.endswith("-c: north dialled from 127.0.0.1: 1 of 1.\n")


@pytest.mark.parametrize(
    "flags, reason",
    [
        (["--wait_for=2"], "--wait_for needs --listen"),
        (["--listen=127.0.0.1:1", "--workers=127.0.0.1:1"], "only one of --listen"),
    ],
)
def test_drivers_flags_that_do_not_go_together_are_named(flags, reason):
    assert reason in run("status", *flags).stderr


@pytest.mark.parametrize(
    "flags, reason",
    [
        (["--name=north"], "--name is for a worker that dials out"),
        (["--connect=127.0.0.1:1", "--port=0"], "opens no port"),
        (["--connect=localhost"], "has no port"),
    ],
)
def test_workers_flags_that_do_not_go_together_are_named(start_worker, flags, reason):
    worker = start_worker(*flags)

    assert worker.process.wait() == 1
    assert reason in worker.log()
