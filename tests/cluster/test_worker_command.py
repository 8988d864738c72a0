"""`tffrun-worker` and `tffrun-status`, as an operator meets them."""

import json
import os
import signal
import subprocess
import sys
import urllib.request

import portpicker
import psutil
import pytest
import tensorflow as tf

import tffrun
from tests.cluster.gated import VALUES
from tests.workers import TOKEN, health, wait_until


def command(module, *flags, **env):
    return subprocess.run(
        [sys.executable, "-c", f"from {module} import main; main()", *flags],
        env={**os.environ, **env},
        capture_output=True,
        text=True,
        timeout=120,
    )


def worker_error(*flags, **env):
    result = command("tffrun_worker.command", *flags, **env)
    assert result.returncode != 0
    assert len(result.stderr.splitlines()) <= 2, result.stderr
    return result.stderr


def test_busy_port_is_named(addresses):
    port = addresses[0].split(":")[1]

    assert f"Port {port} is in use" in worker_error(f"--port={port}")


@pytest.mark.parametrize(
    "flag, reason",
    [
        ("--host=192.0.2.1", "not an address of this machine"),
        ("--device=tpu", "must be auto, cpu, gpu, gpu:N or xla_cpu"),
        ("--prot=1", "Did you mean: port"),
        ("--token_file=absent", "Cannot read absent"),
        ("--device=gpu", "no usable GPU"),
    ],
)
def test_bad_flag_gets_a_short_message(flag, reason):
    assert reason in worker_error("--port=0", flag, CUDA_VISIBLE_DEVICES="-1")


@pytest.mark.parametrize(
    "start, encoding, reason",
    [
        ("", "utf-8-sig", "not 'tpu'"),
        ("# Mine\r\n", "utf-8-sig", "not 'tpu'"),
        ("\r\n", "utf-8-sig", "not 'tpu'"),
        ("", "utf-16", "not UTF-8"),
    ],
)
def test_flag_file_from_windows_is_read_or_refused(tmp_path, start, encoding, reason):
    (tmp_path / "flags").write_bytes(f"{start}--device=tpu\r\n".encode(encoding))

    assert reason in worker_error(f"--flagfile={tmp_path / 'flags'}")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_worker_reports_its_start_and_ends_cleanly_on_a_signal(start_worker, number):
    port = portpicker.pick_unused_port()
    worker = start_worker(f"--port={port}", "--insecure", "--host=127.0.0.1")

    assert wait_until(lambda: health(f"127.0.0.1:{port}")) == "NOT_SERVING"
    assert worker.health() == "SERVING"
    worker.process.send_signal(number)
    assert worker.process.wait() == 0
    assert worker.log().count("\n") == 1  # The warning of --insecure.


def test_worker_serves_without_tff_and_exports_metrics(start_worker, gated):
    port = portpicker.pick_unused_port()
    worker = start_worker(
        f"--metrics_port={port}", env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    with tffrun.connect(worker.address):
        gated.run()

    page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://127.0.0.1:{port}/metrics"
    )
    assert f"tffrun_finished_clients_total {len(VALUES)}.0" in page.read().decode()
    assert "tensorflow.python" in worker.log()
    assert "tensorflow_federated" not in worker.log()


def test_tf_config_gives_worker_and_driver_all_they_need(
    start_worker, gated, monkeypatch
):
    host = (
        "[::1]"
        if any(a.address == "::1" for a in psutil.net_if_addrs()["lo"])
        else "localhost"
    )
    ports = [portpicker.pick_unused_port() for _ in range(3)]
    cluster = {"master": [f"localhost:{ports[0]}"], "worker": [f"{host}:{ports[1]}"]}
    task = {"type": "worker", "index": 0}
    worker = start_worker(
        env={"TF_CONFIG": json.dumps({"cluster": cluster, "task": task})}
    )
    assert worker.port == ports[1]

    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster}))
    with tffrun.connect():
        assert gated.run()[2] == VALUES

    cluster["worker"].append(f"127.0.0.1:{ports[2]}")
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster}))
    with pytest.raises(
        tffrun.Error, match=r"\(worker 1\): connection refused"
    ) as error:
        tffrun.connect(timeout=2)
    assert "worker 0" not in str(error.value)


def test_worker_refuses_to_be_the_chief():
    config = {
        "cluster": {"chief": ["localhost:1"]},
        "task": {"type": "chief", "index": 0},
    }

    assert "task is chief 0" in worker_error(TF_CONFIG=json.dumps(config))


def test_check_compares_the_device_with_the_cpu():
    result = command("tffrun_worker.command", "--check", "--device=xla_cpu")

    verdict, host, device, compiled = result.stdout.splitlines()
    assert (result.returncode, result.stderr) == (0, "")
    assert verdict.startswith("XLA_CPU:0: ok")
    assert "TensorListGetItem" in host
    assert "VarHandleOp" in device
    assert "compiled engine: ok" in compiled


def test_a_cpu_worker_has_jax_open_no_other_platform():
    result = command(
        "tffrun_worker.command", "--check", "--device=cpu", JAX_PLATFORMS="cuda"
    )

    assert (result.returncode, result.stderr) == (0, "")
    assert "compiled engine: ok" in result.stdout


def test_status_shows_workers_and_why_one_does_not_answer(addresses):
    closed = f"127.0.0.1:{portpicker.pick_unused_port()}"

    well = command(
        "tffrun.commands.status", "--json", TFFRUN_WORKERS=",".join(addresses)
    )
    unwell = command("tffrun.commands.status", f"--workers={addresses[0]},{closed}")

    assert well.returncode == 0
    assert [
        (w["address"], w["devices"], w["slots"]) for w in json.loads(well.stdout)
    ] == [(address, ["CPU:0"], 2) for address in addresses]
    assert unwell.returncode == 1
    _, first, second = unwell.stdout.splitlines()
    assert first.split()[:4] == [
        addresses[0],
        "CPU:0",
        tffrun.__version__,
        tf.__version__,
    ]
    assert second.split()[:3] == [closed, "connection", "refused:"]


@pytest.mark.parametrize(
    "workers, reason",
    [(None, "No workers are named"), ("gpu1", "has no port"), ("a:1, a:1", "twice")],
)
def test_bad_worker_list_is_refused_at_once(workers, reason):
    with pytest.raises(tffrun.Error, match=reason):
        tffrun.connect(workers)


def test_worker_says_when_a_driver_comes_and_goes(start_worker):
    worker = start_worker(env={"TFFRUN_TOKEN": TOKEN})

    with tffrun.connect(worker.address, token=TOKEN):
        (came,) = worker.log().splitlines()
    wait_until(lambda: "went" in worker.log())

    assert "The driver at 127.0.0.1:" in came
    assert worker.log().splitlines() == [came, came.replace("came", "went")]
