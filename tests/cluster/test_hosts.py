"""A driver and two workers on three hosts, which are network namespaces."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests import network
from tests.workers import TOKEN, wait_until

HOSTS = {"driver": "10.77.0.1", "first": "10.77.0.2", "second": "10.77.0.3"}


@pytest.fixture(scope="module")
def on():
    with network.hosts(HOSTS) as prefix:
        yield prefix


def command(on, name):
    script = f"from tffrun.commands.{name} import main; main()"
    return [*on("driver"), sys.executable, "-c", script]


def drive(on, name, *flags, **env):
    return subprocess.run(
        [*command(on, name), *flags],
        env={**os.environ, **env},
        capture_output=True,
        text=True,
    )


def tf_config(kind, index):
    cluster = {
        "chief": [f"{HOSTS['driver']}:2222"],
        "worker": [f"{HOSTS['first']}:2222", f"{HOSTS['second']}:2223"],
    }
    return json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})


def test_three_hosts_train_with_nothing_but_tf_config_and_a_token(
    on, start_worker, tmp_path
):
    for index, host in enumerate(["first", "second"]):
        start_worker(
            prefix=on(host),
            env={"TF_CONFIG": tf_config("worker", index), "TFFRUN_TOKEN": TOKEN},
        )
    env = {"TF_CONFIG": tf_config("chief", 0), "TFFRUN_TOKEN": TOKEN}

    trained = drive(on, "train", "--rounds=10", f"--out={tmp_path}/run", **env)

    assert trained.returncode == 0, trained.stderr
    with open(tmp_path / "run/metrics.csv") as file:
        assert float(list(csv.DictReader(file))[-1]["eval_accuracy"]) > 0.7
    workers = json.loads(drive(on, "status", "--json", **env).stdout)
    assert [worker["finished_clients"] > 0 for worker in workers] == [True, True]


def test_strangers_are_refused_unless_the_worker_is_opened(on, start_worker):
    workers = [
        start_worker(*flags, prefix=on("first"))
        for flags in ([], ["--insecure"], ["--insecure", "--host=127.0.0.1"])
    ]
    addresses = [f"{HOSTS['first']}:{worker.port}" for worker in workers]

    seen = drive(
        on,
        "status",
        "--json",
        f"--workers={','.join(addresses)},nowhere.invalid:1",
        "--timeout=30",
    )

    closed, opened, narrowed, unknown = (w["error"] for w in json.loads(seen.stdout))
    assert "serves only its own host" in closed
    assert "set TFFRUN_TOKEN" in closed
    assert opened is None
    assert "connection refused" in narrowed
    assert unknown == "name not found"


def test_worker_with_the_wrong_index_says_which_it_seems_to_be(on, start_worker):
    worker = start_worker(
        prefix=on("second"), env={"TF_CONFIG": tf_config("worker", 0)}
    )

    assert worker.port == 2222
    assert "seems to be worker 1" in worker.log()


@pytest.fixture
def firewalls(on):
    with network.firewalls(on, ["first", "second"]):
        yield


def test_sites_behind_firewalls_train_and_are_found_by_a_resumed_run(
    on, firewalls, start_worker, tmp_path
):
    env, address = {"TFFRUN_TOKEN": TOKEN}, f"{HOSTS['driver']}:9000"
    random, sites = np.random.default_rng(0), []
    for host in ("first", "second"):
        x, table = random.normal(size=200), tmp_path / f"{host}.csv"
        ward = [f"{host}-{row % 2}" for row in range(200)]
        pd.DataFrame({"ward": ward, "x": x, "label": 1 * (x > 0)}).to_csv(
            table, index=False
        )
        flags = f"--connect={address}", f"--name={host}", f"--data={table}"
        sites.append(
            start_worker(*flags, "--client_column=ward", prefix=on(host), env=env)
        )
    listening = start_worker(prefix=on("first"), env=env)
    flags = ["--data=workers", f"--listen={address}", "--wait_for=2", "--model=logreg"]
    flags += ["--checkpoint_every=1", f"--out={tmp_path}/run"]
    metrics = tmp_path / "run/metrics.csv"

    def rounds_done():
        return len(metrics.read_text().splitlines()) - 1 if metrics.exists() else 0

    blocked = f"--workers={HOSTS['first']}:{listening.port}"
    assert "firewall" in drive(on, "status", blocked, "--timeout=1", **env).stdout
    endless = [*command(on, "train"), *flags, "--rounds=100000"]
    with subprocess.Popen(endless, env=os.environ | env) as driver:
        try:
            wait_until(lambda: driver.poll() or rounds_done() >= 3, timeout=200)
        finally:
            driver.kill()
    last = rounds_done() + 10
    resumed = drive(on, "train", *flags, f"--rounds={last}", **env)

    assert resumed.returncode == 0, resumed.stderr
    assert "resum" in (resumed.stdout + resumed.stderr).lower()
    history = pd.read_csv(metrics)
    assert list(history["round"])[-last:] == list(range(1, last + 1))
    assert history["train_accuracy"].iloc[-1] > 0.9
    for site in sites:
        assert site.log().count(f"The driver at {address} came") == 2
        assert not listens(site.process.pid)
    assert listens(listening.process.pid)


def listens(pid):
    """Whether it has a listening TCP socket, in whichever namespace it is."""
    own = {file.readlink().name for file in Path(f"/proc/{pid}/fd").iterdir()}
    tables = (Path(f"/proc/{pid}/net/{name}").read_text() for name in ("tcp", "tcp6"))
    rows = (line.split() for table in tables for line in table.splitlines()[1:])
    return any(row[3] == "0A" and f"socket:[{row[9]}]" in own for row in rows)


def test_listener_without_credentials_takes_only_its_own_host(on, start_worker):
    address = f"{HOSTS['driver']}:9001"
    wary = start_worker(f"--connect={address}", prefix=on("first"))
    far = start_worker(f"--connect={address}", "--insecure", prefix=on("first"))
    near = start_worker("--connect=localhost:9001", "--name=near", prefix=on("driver"))
    assert far.ready_line and near.ready_line

    seen = drive(on, "status", "--listen=0.0.0.0:9001", "--wait_for=2", "--timeout=8")

    assert "1 of 2 workers dialled 0.0.0.0:9001 in 8 s: near." in seen.stderr
    assert f"Turned away {HOSTS['first']}: The driver has no token" in seen.stderr
    assert "takes only workers on its own host" in far.log()
    assert wary.process.wait() == 1
    assert "dials only its own host" in wary.log()
