"""A driver and two workers on three hosts, which are network namespaces."""

import csv
import json
import os
import shutil
import subprocess
import sys

import pytest

HOSTS = {"driver": "10.77.0.1", "first": "10.77.0.2", "second": "10.77.0.3"}


@pytest.fixture(scope="module")
def on():
    """Gives the prefix that runs a command on a host. They reach only each other."""
    names = {host: f"tffrun-{os.getpid()}-{host}" for host in HOSTS}

    def ip(*words):
        subprocess.run(["ip", *words], check=True, capture_output=True)

    if (
        not shutil.which("ip")
        or subprocess.run(
            ["ip", "netns", "add", names["driver"]], capture_output=True
        ).returncode
    ):
        pytest.skip("Network namespaces cannot be made here.")
    try:
        hub = "-n", names["driver"]
        ip(*hub, "link", "add", "net", "type", "bridge")
        for host in ("first", "second"):
            ip("netns", "add", names[host])
            ip(
                *hub,
                "link",
                "add",
                host,
                "type",
                "veth",
                "peer",
                "net",
                "netns",
                names[host],
            )
            ip(*hub, "link", "set", host, "master", "net", "up")
        for host, address in HOSTS.items():
            ip("-n", names[host], "address", "add", f"{address}/24", "dev", "net")
            for device in ("lo", "net"):
                ip("-n", names[host], "link", "set", device, "up")
        yield lambda host: ["ip", "netns", "exec", names[host]]
    finally:
        for name in names.values():
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def drive(on, name, *flags, **env):
    command = [sys.executable, "-c", f"from tffrun.commands.{name} import main; main()"]
    return subprocess.run(
        [*on("driver"), *command, *flags],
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


@pytest.mark.slow
def test_three_hosts_train_with_nothing_but_tf_config_and_a_token(
    on, start_worker, tmp_path
):
    for index, host in enumerate(["first", "second"]):
        start_worker(
            prefix=on(host),
            env={"TF_CONFIG": tf_config("worker", index), "TFFRUN_TOKEN": "t"},
        )
    env = {"TF_CONFIG": tf_config("chief", 0), "TFFRUN_TOKEN": "t"}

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
