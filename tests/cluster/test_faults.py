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
from tests.cluster.links import Ports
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
    links, gated, clean, caplog, no_racing
):
    victim = links.start("--max_concurrent_computation_calls=1")
    with links.connect([victim.address, links.addresses[0]]) as cluster:
        gated.hold(client=1)  # The first shard, clients 0 and 1, goes to the victim.
        running = gated.start(cluster)
        assert gated.wait_for(1) == [victim.process.pid]
        victim.process.kill()
        gated.release()

        assert running.result() == clean
        assert [len(gated.attempts(n)) for n in range(16)] == [2, 2] + [1] * 14
        (warning,) = lost(caplog)
        assert victim.address in warning

        again = links.start_again(victim)
        assert again.address == victim.address
        wait_until(
            lambda: gated.run() == clean and again.process.pid in gated.attempts(0)
        )


def test_frozen_worker_is_noticed_and_its_late_work_is_dropped(
    links, gated, clean, caplog, no_racing, age
):
    victim = links.start()
    with links.connect([victim.address, links.addresses[0]]) as cluster:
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
    links, gated, clean, caplog, no_racing, age, directions
):
    link = links.proxy(links.addresses[0])
    with links.connect([link.address, links.addresses[1]]) as cluster:
        link.hold(*directions)
        running = gated.start(cluster)
        gated.wait_for(LAST)
        silence(age, link.address, caplog)

        assert running.result() == clean
        assert f"{link.address}: silent" in lost(caplog)[0]


def test_reply_that_arrives_after_the_retry_began_counts_once(links, gated, clean):
    link = links.proxy(links.addresses[0])
    with links.connect([link.address, links.addresses[1]]) as cluster:
        gated.hold(client=1)
        running = gated.start(cluster)
        gated.wait_for(1)
        link.hold("replies")
        gated.wait_for(1, attempts=2)
        gated.release()
        link.release()

        assert running.result() == clean


def test_silent_worker_is_noticed_even_if_others_beat_it_to_its_shards(
    links, gated, clean, caplog, monkeypatch
):
    link, check = links.proxy(links.addresses[0]), Link.check
    monkeypatch.setattr(Link, "check", lambda self, to, _: check(self, to, 0.1))
    with links.connect([link.address, links.addresses[1]]):
        link.hold("requests", "replies")

        assert gated.run() == clean
        assert link.address in wait_until(lambda: lost(caplog))[0]


def test_only_worker_is_asked_again_after_a_lost_request(links, gated, caplog, age):
    link = links.proxy(links.addresses[0])
    with links.connect([link.address], heartbeat_timeout=5) as cluster:
        link.hold("requests")
        running = gated.start(cluster)
        silence(age, link.address, caplog)

        assert running.result()[2] == VALUES


def test_long_client_is_no_fault_but_is_named(links, gated, caplog, age):
    def is_named():
        age(links.addresses[0], "advanced")
        return any("client 5 " in warning for warning in warnings(caplog))

    with links.connect([links.addresses[0]]) as cluster:
        gated.hold(client=5)
        running = gated.start(cluster)
        gated.wait_for(5)
        wait_until(is_named)
        gated.release()

        assert running.result()[2] == VALUES
        assert f"Waiting for client 5 on {links.addresses[0]}" in warnings(caplog)[-1]
        assert not lost(caplog)
        assert len(gated.attempts(5)) == 1


def test_others_take_a_slow_workers_share(links, gated, clean, caplog):
    with links.connect(links.addresses) as cluster:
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


def test_with_every_worker_gone_the_error_says_what_was_seen(links, gated, monkeypatch):
    check = watchdog.Watchdog.check

    def check_an_hour_later(self, now):
        check(self, now)
        if all(links.gone in str(link.problem) for link in self._board.links):
            check(self, now + 3600)

    monkeypatch.setattr(watchdog.Watchdog, "check", check_an_hour_later)
    proxies = [links.proxy(address) for address in links.addresses]
    with links.connect([link.address for link in proxies]):
        for link in proxies:
            link.close()

        with pytest.raises(
            tffrun.Error, match="No worker came back within 60 s"
        ) as error:
            gated.run()

    for link in proxies:
        assert f"{link.address}: {links.gone}" in str(error.value)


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


def test_client_that_kills_a_site_is_named(sites, gated):
    worker = sites.start()
    with sites.connect([worker.address]) as cluster:
        gated.hold(client=9)
        running = gated.start(cluster)
        for attempt in (1, 2, 3):
            assert worker.process.pid in gated.wait_for(9, attempt)
            worker.process.kill()
            worker = sites.start_again(worker)

        with pytest.raises(tffrun.Error, match=r"client 9: 3 workers.* east-0\."):
            running.result()


def test_sigterm_lets_running_work_finish(links, gated, caplog):
    worker = links.start("--drain_seconds=100")
    with links.connect([worker.address]) as cluster:
        gated.hold(client=LAST)
        running = gated.start(cluster)
        gated.wait_for(LAST)
        worker.process.terminate()
        wait_until(lambda: "shutting down" in (cluster.status()[0].error or ""))
        if isinstance(links, Ports):
            assert worker.health() == "NOT_SERVING"
        gated.release()

        assert running.result()[2] == VALUES
        assert worker.process.wait() == 0
        assert not lost(caplog)


def test_ctrl_c_returns_and_cancels_the_workers_work(any_cluster, gated):
    interrupt_and_go_on(any_cluster, gated)


def test_ctrl_c_cancels_a_sites_work(sites, gated):
    with sites.connect(sites.addresses) as cluster:
        interrupt_and_go_on(cluster, gated)


def interrupt_and_go_on(cluster, gated):
    def interrupt():
        gated.wait_for(3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may ignore it.
    gated.hold(client=3)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        gated.run()

    wait_until(lambda: is_idle(cluster))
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


def test_killed_driver_leaves_no_work_on_a_site(sites, gated, tmp_path):
    address = f"127.0.0.1:{portpicker.pick_unused_port()}"
    script = f"""
import pathlib, tffrun
tffrun.listen({address!r}, workers=1)
from tests.cluster.gated import GatedRound
GatedRound(pathlib.Path({str(tmp_path)!r})).run()
"""
    sites.proxy("north").put_through(address)
    gated.hold(client=0)
    with subprocess.Popen([sys.executable, "-c", script]) as driver:
        try:
            gated.wait_for(0)
        finally:
            driver.kill()

    with sites.connect(["north"]) as cluster:
        wait_until(lambda: is_idle(cluster))


def test_client_that_does_not_fit_alone_gets_a_clear_error(links):
    @tff.tensorflow.computation(np.int64)
    def allocate(size):
        return tf.reduce_sum(tf.random.uniform([size])) >= 0

    with links.connect([links.addresses[0]]):
        with pytest.raises(tffrun.Error, match=r"client 1.*CPU:0 even alone.*OOM"):
            on_each_client(allocate)([1, 2**50])
        assert on_each_client(allocate)([1, 2]) == [True, True]


def test_draws_are_the_same_after_a_worker_is_killed(links, tmp_path):
    @tff.tensorflow.computation(INTEGERS, np.str_, np.str_)
    def noisy(shuffled, arrival, gate):
        drawn = shuffled.reduce(
            0.0, lambda sum_, x: sum_ / 2 + tf.nn.dropout(tf.cast(x, tf.float32), 0.5)
        )
        return tf.where(pass_gate(arrival, gate), drawn, np.nan)

    shuffled = tf.data.Dataset.range(99).shuffle(99)
    cohort = [(shuffled, f"{tmp_path}/{n}", f"{tmp_path}/open") for n in range(2)]
    victim = links.start()

    def kill_and_open():
        wait_until(lambda: all((tmp_path / str(n)).exists() for n in range(2)))
        victim.process.kill()
        (tmp_path / "open").touch()

    with links.connect([victim.address, links.addresses[0]], seed=1):
        threading.Thread(target=kill_and_open).start()
        disturbed = on_each_client(noisy)(cohort)
    with links.connect(links.addresses, seed=1):
        assert on_each_client(noisy)(cohort) == disturbed
    assert disturbed[0] != disturbed[1]


def test_heartbeats_go_on_while_a_client_computes(links, gated):
    link = links.proxy(links.addresses[0])
    with links.connect([link.address]) as cluster:
        gated.hold(client=0)
        running = gated.start(cluster)
        gated.wait_for(0)
        for _ in range(2):
            heard = len(link.from_worker)
            wait_until(lambda: len(link.from_worker) > heard)  # noqa: B023
        gated.release()

        assert running.result()[2] == VALUES
