"""Chiefs and tuners that are late, killed or frozen. Nothing here trains."""

import concurrent.futures
import contextlib
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

import tffrun
from tests.workers import is_running, wait_until
from tffrun.apps.tuning import chief_client, roles
from tffrun.apps.tuning.tuner_processes import TunerProcesses
from tffrun.launch import tf_config

RELAY = """
import select, socket, sys
server = socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1], flush=True)
near, far = server.accept()[0], socket.create_connection(("127.0.0.1", sys.argv[1]))
while True:
    for end in select.select([near, far], [], [])[0]:
        (far if end is near else near).sendall(end.recv(65536) or sys.exit())
"""

PARENT = """
import os, threading
from tffrun.apps.tuning.tuner_processes import TunerProcesses
def work(supervisor):
    print(os.getpid(), os.environ["SECRET"], flush=True)
    threading.Event().wait()
with TunerProcesses(work, 1, {"SECRET": "s3cret"}) as tuners:
    tuners.tend(None)
"""


@contextlib.contextmanager
def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_late_chief_is_waited_for_by_its_name(lead, make_search, free_port):
    attempts = threading.Semaphore(0)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        joining = threads.submit(
            chief_client.join, "localhost", free_port, 60, attempts.release
        )
        assert attempts.acquire(timeout=30) and attempts.acquire(timeout=30)
        with lead(make_search(), free_port), joining.result() as line:
            assert "client_lr" in next(line.trials()).hyperparameters


def test_a_tuner_stops_waiting_at_the_timeout_or_the_search_s_end(free_port):
    with pytest.raises(tffrun.Error, match="Waited 0 s for the chief"):
        chief_client.join("127.0.0.1", free_port, 0, lambda: False)
    assert chief_client.join("127.0.0.1", free_port, 0, lambda: True) is None


def test_silence_is_noticed_on_both_sides(lead, make_search):
    with (
        lead(make_search(), heartbeat_timeout=2) as chief,
        python(RELAY, chief.port) as relay,
        chief_client.ChiefClient(
            f"127.0.0.1:{int(relay.stdout.readline())}", 2
        ) as line,
    ):
        trial = next(line.trials())
        relay.send_signal(signal.SIGSTOP)
        with pytest.raises(tffrun.Error, match="Lost the chief"):
            line.wait()
        with pytest.raises(tffrun.Error, match="has had no tuner"):
            roles.await_tuners(chief.ledger, 0)
        with chief.join() as other:
            assert next(other.trials()).trial_id == trial.trial_id


@pytest.mark.parametrize(
    ("known_as", "bound"),
    [
        ("chief.example", "::"),
        ("203.0.113.7", "::"),
        ("localhost", "127.0.0.1"),
        ("127.0.0.2", "127.0.0.2"),
    ],
)
def test_the_chief_takes_the_wildcard_unless_it_is_known_by_loopback(known_as, bound):
    assert roles.listening_host(tf_config.Task("master", 0, known_as, 1)) == bound


def test_tuners_end_with_a_killed_parent():
    with python(PARENT) as parent:
        pid, secret = parent.stdout.readline().split()
        child = psutil.Process(int(pid))
        assert secret == "s3cret"
        assert secret not in " ".join(child.cmdline())
        parent.kill()
        assert "A tuner stops" in parent.stderr.read()
        wait_until(lambda: not is_running(child))


def tend_to_the_end(work):
    with TunerProcesses(work, 1, {}) as tuners:
        while tuners.tend(None):
            pass


def test_a_tuner_that_dies_in_a_trial_is_replaced(tmp_path):
    def work(supervisor):
        (tmp_path / str(os.getpid())).touch()
        supervisor.ask_for_replacement_if_lost()
        if len(list(tmp_path.iterdir())) < 3:
            os.kill(os.getpid(), signal.SIGKILL)

    tend_to_the_end(work)
    assert len(list(tmp_path.iterdir())) == 3


def test_a_tuner_that_cannot_begin_ends_the_search():
    def refuse(_):
        raise tffrun.Error("No workers.")

    with pytest.raises(tffrun.Error, match=r"^No workers\.$"):
        tend_to_the_end(refuse)
    with pytest.raises(tffrun.Error, match="code 3 before its first trial"):
        tend_to_the_end(lambda _: os._exit(3))
