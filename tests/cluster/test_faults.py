"""Each client counts once, the answer is a clean run's, and no fault goes unnoticed."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import portpicker
import psutil
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tests.cluster.gated import VALUES, GatedRound
from tests.computations import INTEGERS, on_each_client
from tests.gates import pass_gate
from tests.workers import is_running, wait_until
from tffrun.driver.scheduling import board, watchdog
from tffrun.transport.links import Link

LAST = len(VALUES) - 1


@pytest.fixture(scope="module")
def clean(addresses, tmp_path_factory):
    """The answer on two workers, when nothing goes wrong."""
    with tffrun.connect(addresses):
        answer = GatedRound(tmp_path_factory.mktemp("clean")).run()
    assert answer[1:] == (sum(range(len(VALUES))), VALUES)
    return answer


@pytest.fixture
def no_racing(monkeypatch):
    """A held client would be tried on an idle worker too, which blurs who ran what."""
    monkeypatch.setattr(board, "STRAGGLER_SECONDS", 1e9)


@pytest.fixture
def age(monkeypatch):
    """Makes the attempts at one address an hour older, so no test waits for time."""
    attempts, begin = [], board.Board.begin

    def record(self, task, attempt):
        attempts.append(attempt)
        begin(self, task, attempt)

    def age(address, field):
        def at_address():
            return [a for a in attempts if a.link.endpoint.address == address]

        for attempt in wait_until(at_address):
            setattr(attempt, field, getattr(attempt, field) - 3600)

    monkeypatch.setattr(board.Board, "begin", record)
    return age


def silence(age, address, caplog):
    """A heartbeat that is already on its way may undo the first try."""
    wait_until(lambda: age(address, "heard") or lost(caplog))


def warnings(caplog):
    return [r.getMessage() for r in caplog.records if r.levelname == "WARNING"]


def lost(caplog):
    return [message for message in warnings(caplog) if message.startswith("Lost")]


def is_idle(cluster):
    return not any(w.running_shards or w.running_clients for w in cluster.status())


def test_killed_worker_costs_only_its_unfinished_shard_and_is_used_when_back(
    addresses, start_worker, gated, clean, caplog, no_racing
):
    victim = start_worker("--max_concurrent_computation_calls=1")
    with tffrun.connect([victim.address, addresses[0]]) as cluster:
        gated.hold(client=1)  # The first shard, clients 0 and 1, goes to the victim.
        running = gated.start(cluster)
        assert gated.wait_for(1) == [victim.process.pid]
        victim.process.kill()
        gated.release()

        assert running.result() == clean
        assert [len(gated.attempts(n)) for n in range(16)] == [2, 2] + [1] * 14
        (warning,) = lost(caplog)
        assert victim.address in warning

        again = start_worker(f"--port={victim.port}")
        assert again.address == victim.address
        wait_until(
            lambda: gated.run() == clean and again.process.pid in gated.attempts(0)
        )


def test_frozen_worker_is_noticed_and_its_late_work_is_dropped(
    addresses, start_worker, gated, clean, caplog, no_racing, age
):
    victim = start_worker()
    with tffrun.connect([victim.address, addresses[0]]) as cluster:
        gated.hold(client=1)
        running = gated.start(cluster)
        gated.wait_for(1)
        victim.process.send_signal(signal.SIGSTOP)
        silence(age, victim.address, caplog)
        gated.wait_for(1, attempts=2)
        victim.process.send_signal(signal.SIGCONT)
        gated.release()

        assert running.result() == clean
        assert f"{victim.address}: silent for 20 s" in lost(caplog)[0]


@pytest.mark.parametrize(
    "directions", [["requests"], ["replies"], ["requests", "replies"]]
)
def test_lost_requests_and_replies_are_made_up_for(
    addresses, proxy, gated, clean, caplog, no_racing, age, directions
):
    link = proxy(addresses[0])
    with tffrun.connect([link.address, addresses[1]]) as cluster:
        link.hold(*directions)
        running = gated.start(cluster)
        gated.wait_for(LAST)
        silence(age, link.address, caplog)

        assert running.result() == clean
        assert f"{link.address}: silent" in lost(caplog)[0]


def test_reply_that_arrives_after_the_retry_began_counts_once(
    addresses, proxy, gated, clean
):
    link = proxy(addresses[0])
    with tffrun.connect([link.address, addresses[1]]) as cluster:
        gated.hold(client=1)
        running = gated.start(cluster)
        gated.wait_for(1)
        link.hold("replies")
        gated.wait_for(1, attempts=2)
        gated.release()
        link.release()

        assert running.result() == clean


def test_silent_worker_is_noticed_even_if_others_beat_it_to_its_shards(
    addresses, proxy, gated, clean, caplog, monkeypatch
):
    link, check = proxy(addresses[0]), Link.check
    monkeypatch.setattr(Link, "check", lambda self, to, _: check(self, to, 0.1))
    with tffrun.connect([link.address, addresses[1]]):
        link.hold("requests", "replies")

        assert gated.run() == clean
        assert link.address in wait_until(lambda: lost(caplog))[0]


def test_only_worker_is_asked_again_after_a_lost_request(
    addresses, proxy, gated, caplog, age
):
    link = proxy(addresses[0])
    with tffrun.connect(link.address) as cluster:
        link.hold("requests")
        running = gated.start(cluster)
        silence(age, link.address, caplog)

        assert running.result()[2] == VALUES


def test_long_client_is_no_fault_but_is_named(addresses, gated, caplog, age):
    def is_named():
        age(addresses[0], "advanced")
        return any("client 5 " in warning for warning in warnings(caplog))

    with tffrun.connect(addresses[0]) as cluster:
        gated.hold(client=5)
        running = gated.start(cluster)
        gated.wait_for(5)
        wait_until(is_named)
        gated.release()

        assert running.result()[2] == VALUES
        assert f"Waiting for client 5 on {addresses[0]}" in warnings(caplog)[-1]
        assert not lost(caplog)
        assert len(gated.attempts(5)) == 1


def test_others_take_a_slow_workers_share(cluster, gated, clean, caplog):
    gated.run()
    (slow,) = gated.attempts(0)
    gated.hold(pid=slow)

    assert gated.run() == clean
    assert not lost(caplog)
    wait_until(lambda: is_idle(cluster))


def test_worker_that_comes_up_after_the_driver_is_waited_for(start_worker, gated):
    port = portpicker.pick_unused_port()
    start_worker(f"--port={port}")

    with tffrun.connect(f"127.0.0.1:{port}"):
        assert gated.run()[2] == VALUES


def test_with_every_worker_gone_the_error_says_what_was_seen(
    addresses, proxy, gated, monkeypatch
):
    check = watchdog.Watchdog.check

    def check_an_hour_later(self, now):
        check(self, now)
        if all("refused" in str(link.problem) for link in self._board.links):
            check(self, now + 3600)

    monkeypatch.setattr(watchdog.Watchdog, "check", check_an_hour_later)
    links = [proxy(address) for address in addresses]
    with tffrun.connect([link.address for link in links]):
        for link in links:
            link.close()

        with pytest.raises(
            tffrun.Error, match="No worker came back within 60 s"
        ) as error:
            gated.run()

    for link in links:
        assert f"{link.address}: connection refused" in str(error.value)


def test_client_that_kills_workers_is_named_and_local_workers_come_back(gated):
    with tffrun.local(device="cpu") as cluster:
        gated.hold(client=9)
        running, killed = gated.start(cluster), set()
        for attempt in (1, 2, 3):
            (pid,) = set(gated.wait_for(9, attempt)) - killed
            os.kill(pid, signal.SIGKILL)
            killed.add(pid)

        with pytest.raises(tffrun.Error, match="Gave up on client 9: 3 workers"):
            running.result()
        gated.release()
        assert gated.run()[2] == VALUES
        assert len(gated.attempts(9)) == 4


def test_sigterm_lets_running_work_finish(start_worker, gated, caplog):
    worker = start_worker("--drain_seconds=100")
    with tffrun.connect(worker.address) as cluster:
        gated.hold(client=LAST)
        running = gated.start(cluster)
        gated.wait_for(LAST)
        worker.process.terminate()
        wait_until(lambda: "shutting down" in (cluster.status()[0].error or ""))
        assert worker.health() == "NOT_SERVING"
        gated.release()

        assert running.result()[2] == VALUES
        assert worker.process.wait() == 0
        assert not lost(caplog)


def test_ctrl_c_returns_and_cancels_the_workers_work(any_cluster, gated):
    def interrupt():
        gated.wait_for(3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may ignore it.
    gated.hold(client=3)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        gated.run()

    wait_until(lambda: is_idle(any_cluster))
    gated.release()
    assert gated.run()[2] == VALUES


def test_killed_driver_leaves_no_work_and_no_local_workers(cluster, gated, tmp_path):
    script = f"""
import pathlib, tffrun
own = tffrun.local(device="cpu")
tffrun.connect({cluster.addresses[0]!r})
from tests.cluster.gated import GatedRound
GatedRound(pathlib.Path({str(tmp_path)!r})).run()
"""
    gated.hold(client=0)
    with subprocess.Popen([sys.executable, "-c", script]) as driver:
        try:
            gated.wait_for(0)
            (child,) = psutil.Process(driver.pid).children()
            assert not is_idle(cluster)
        finally:
            driver.kill()

    wait_until(lambda: is_idle(cluster) and not is_running(child))


def test_client_that_does_not_fit_alone_gets_a_clear_error(addresses):
    @tff.tensorflow.computation(np.int64)
    def allocate(size):
        return tf.reduce_sum(tf.random.uniform([size])) >= 0

    with tffrun.connect(addresses[0]):
        with pytest.raises(tffrun.Error, match=r"client 1.*CPU:0 even alone.*OOM"):
            on_each_client(allocate)([1, 2**50])
        assert on_each_client(allocate)([1, 2]) == [True, True]


def test_draws_are_the_same_after_a_worker_is_killed(addresses, start_worker, tmp_path):
    @tff.tensorflow.computation(INTEGERS, np.str_, np.str_)
    def noisy(shuffled, arrival, gate):
        drawn = shuffled.reduce(
            0.0, lambda sum_, x: sum_ / 2 + tf.nn.dropout(tf.cast(x, tf.float32), 0.5)
        )
        return tf.where(pass_gate(arrival, gate), drawn, np.nan)

    shuffled = tf.data.Dataset.range(99).shuffle(99)
    cohort = [(shuffled, f"{tmp_path}/{n}", f"{tmp_path}/open") for n in range(2)]
    victim = start_worker()

    def kill_and_open():
        wait_until(lambda: all((tmp_path / str(n)).exists() for n in range(2)))
        victim.process.kill()
        (tmp_path / "open").touch()

    with tffrun.connect([victim.address, addresses[0]], seed=1):
        threading.Thread(target=kill_and_open).start()
        disturbed = on_each_client(noisy)(cohort)
    with tffrun.connect(addresses, seed=1):
        assert on_each_client(noisy)(cohort) == disturbed
    assert disturbed[0] != disturbed[1]


def test_heartbeats_go_on_while_a_client_computes(addresses, gated, proxy):
    link = proxy(addresses[0])
    with tffrun.connect(link.address) as cluster:
        gated.hold(client=0)
        running = gated.start(cluster)
        gated.wait_for(0)
        for _ in range(2):
            heard = len(link.from_worker)
            wait_until(lambda: len(link.from_worker) > heard)  # noqa: B023
        gated.release()

        assert running.result()[2] == VALUES
