"""A worker that is merely full gets less at a time, and is never lost."""

import concurrent.futures
import dataclasses

import grpc
import numpy as np
import portpicker
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tests.computations import INTEGERS, at_clients
from tests.gates import pass_gate
from tests.workers import wait_until
from tffrun.driver.scheduling import watchdog
from tffrun.transport import channels, network, relay, service
from tffrun.transport.credentials import Credentials

ROWS = 600_000  # Of 8 bytes, so two clients do not fit in 8 MB.


@tff.tensorflow.computation(INTEGERS, np.str_)
def last(dataset, folder):
    passed = pass_gate(folder + "/arrived", folder + "/open")
    return tf.where(passed, dataset.batch(ROWS).get_single_element()[-1], -1)


@tff.federated_computation(at_clients(INTEGERS), np.str_)
def lasts(datasets, folder):
    return tff.federated_map(last, (datasets, tff.federated_value(folder, tff.CLIENTS)))


def client(number, rows=ROWS):
    return tf.data.Dataset.from_tensor_slices(np.full(rows, number, np.int64))


@pytest.fixture(scope="module")
def small(start_lasting_worker):
    return start_lasting_worker("--max_held_megabytes=8").address


@pytest.mark.parametrize("aliases", [1, 2])
def test_clients_that_each_fit_run_in_turn(small, tmp_path, caplog, aliases):
    """With an alias, the worker is also sent several shards at once."""
    (tmp_path / "open").touch()
    sizes = [10, ROWS, ROWS, 10, ROWS, ROWS // 2, ROWS]
    cohort = [client(number, rows) for number, rows in enumerate(sizes)]

    with tffrun.connect([small, small.replace("127.0.0.1", "localhost")][:aliases]):
        assert lasts(cohort, str(tmp_path)) == list(range(len(sizes)))

    assert not caplog.messages


def test_driver_waits_past_its_timeout_for_another_to_leave_room(
    small, tmp_path, caplog, monkeypatch
):
    def call(cluster, number):
        with tff.framework.get_context_stack().install(cluster.context):
            return lasts([client(number)], str(tmp_path))

    with (
        tffrun.connect(small) as first,
        tffrun.connect(small) as second,
        concurrent.futures.ThreadPoolExecutor() as threads,
    ):
        holding = threads.submit(call, first, 1)
        wait_until((tmp_path / "arrived").exists)
        monkeypatch.setattr(watchdog, "STALL_SECONDS", 0.01)
        create = watchdog.Watchdog.__init__
        monkeypatch.setattr(
            watchdog.Watchdog,
            "__init__",
            lambda s, b, p: create(s, b, dataclasses.replace(p, timeout=0)),
        )
        waiting = threads.submit(call, second, 2)
        wait_until(lambda: caplog.text.count(f"Waiting for room on {small}") > 2)
        (tmp_path / "open").touch()

        assert (holding.result(), waiting.result()) == ([1], [2])
    assert "max_held_megabytes=8" in caplog.text
    assert "Lost" not in caplog.text


@pytest.mark.parametrize("route", ["port", "relay"])
def test_refusal_that_comes_while_the_driver_writes_keeps_its_reason(request, route):
    if route == "port":
        address = request.getfixturevalue("addresses")[0]
    else:
        cluster = request.getfixturevalue("sites").connect(["north"])
        request.addfinalizer(cluster.close)
        address = f"127.0.0.1:{portpicker.pick_unused_port()}"
        network.start(relay.start(cluster.endpoints[0].site, address)).result()

    async def refusal():
        channel = channels.PortChannel(address, Credentials())
        stream = await channel.open(service.RUN)
        for _ in range(20):  # The worker refuses the first, as too long a message.
            await stream.write(b"\xff" * 1000_000)
        with pytest.raises(grpc.RpcError) as error:
            await stream.read()
        await channel.close()
        return error.value.code()

    codes = {network.start(refusal()).result() for _ in range(20)}

    assert codes == {grpc.StatusCode.INVALID_ARGUMENT}
