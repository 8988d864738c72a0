import asyncio
import concurrent.futures
import gc
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import psutil
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from jupyter_client.manager import run_kernel

import tffrun
from tests import gates
from tests.workers import is_running, wait_until

REPOSITORY = Path(__file__).parents[1]
COMMANDS = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"][
    "scripts"
]


@tff.federated_computation(tff.FederatedType(np.int32, tff.CLIENTS))
def total(numbers):
    return tff.federated_sum(numbers)


def current():
    return tff.framework.get_context_stack().current


def finished_clients(cluster):
    return sum(worker.finished_clients for worker in cluster.status())


def workers_of(pid):
    return {
        child
        for child in psutil.Process(pid).children()
        if is_running(child) and f"--parent={pid}" in child.cmdline()
    }


def test_closing_restores_the_earlier_default(addresses):
    before = current()
    with tffrun.connect(addresses) as outer:
        with tffrun.connect(addresses) as inner:
            assert current() is inner.context
        assert current() is outer.context
    assert current() is before


def test_closing_out_of_order_never_restores_a_closed_cluster(addresses):
    before = current()
    first, second, third = (tffrun.connect(addresses) for _ in range(3))
    second.close()
    assert current() is third.context
    third.close()
    assert current() is first.context
    assert total([1, 2]) == 3
    third.close()
    assert current() is first.context
    first.close()
    assert current() is before


def test_closing_leaves_a_default_that_the_user_has_set_since(addresses):
    before = current()
    with tffrun.connect(addresses) as cluster:
        own = tff.framework.SyncExecutionContext(cluster.executor_factory)
        tff.framework.set_default_context(own)
    assert current() is own
    tff.framework.set_default_context(before)


def test_a_closed_cluster_says_so(cluster):
    cluster.close()
    stack = tff.framework.get_context_stack()
    with stack.install(cluster.context), pytest.raises(tffrun.Error, match="is closed"):
        total([1, 2])
    assert repr(cluster) == "<closed tffrun.Cluster>"


def test_closing_ends_a_call_that_another_thread_is_making(cluster, tmp_path):
    arrival, gate = tmp_path / "arrival", tmp_path / "gate"

    def call():
        with tff.framework.get_context_stack().install(cluster.context):
            return gates.sum_of_squares([(2, str(arrival), str(gate))])

    with concurrent.futures.ThreadPoolExecutor() as threads:
        running = threads.submit(call)
        wait_until(arrival.exists)
        cluster.close()
        try:
            with pytest.raises(tffrun.Error, match="closed"):
                running.result(timeout=30)
        finally:
            gate.touch()


def test_a_context_keeps_working_once_its_cluster_object_is_dropped(addresses):
    before = current()
    tffrun.connect(addresses)
    gc.collect()
    assert total([1, 2]) == 3
    tff.framework.set_default_context(before)


def test_a_cluster_shows_itself_as_a_table(cluster, addresses):
    header, *rows = (line.split() for line in repr(cluster).splitlines())
    assert header[:2] == ["worker", "devices"]
    assert [row[:2] for row in rows] == [[address, "CPU:0"] for address in addresses]
    for address in addresses:
        assert f"<tr><td>{address}</td><td>CPU:0</td>" in cluster._repr_html_()


def test_a_call_works_inside_a_running_event_loop(cluster):
    async def call():
        return total([1, 2])

    assert asyncio.run(call()) == 3


def test_the_async_context_runs_computations_at_the_same_time(cluster, tmp_path):
    first, second = str(tmp_path / "first"), str(tmp_path / "second")

    async def each_waits_for_the_other():
        with tff.framework.get_context_stack().install(cluster.async_context):
            return await asyncio.gather(
                gates.sum_of_squares([(2, first, second)]),
                gates.sum_of_squares([(3, second, first)]),
            )

    assert asyncio.run(each_waits_for_the_other()) == [4, 9]


@pytest.mark.parametrize(
    "compiler", [None, tff.backends.native.desugar_and_transform_to_native]
)
def test_the_executor_factory_serves_a_context_of_the_users_own(cluster, compiler):
    context = tff.framework.SyncExecutionContext(cluster.executor_factory, compiler)
    before = finished_clients(cluster)
    with tff.framework.get_context_stack().install(context):
        assert total([1, 2, 3]) == 6
    assert finished_clients(cluster) == before + 3


def test_connect_takes_the_workers_of_a_slurm_job(addresses, monkeypatch):
    # Slurm's resolver gives each host's first task the same port.
    port = int(addresses[0].rpartition(":")[2])
    job = {
        "SLURM_PROCID": "0",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
    }
    for name, value in job.items():
        monkeypatch.setenv(name, value)
    resolver = tf.distribute.cluster_resolver.SlurmClusterResolver(
        {"chief": 1, "worker": 1}, port, gpus_per_node=1, auto_set_gpu=False
    )
    with tffrun.connect(resolver) as cluster:
        assert cluster.addresses == [f"127.0.0.2:{port}"]
        assert total([1, 2]) == 3


@pytest.fixture(scope="module")
def set_up_twice():
    """Returns the workers that each of two set-ups left, and what the second served."""
    before = current()
    gc.disable()  # Workers must not have to wait for a collection.
    try:
        cluster = tffrun.local(device="cpu")
        total([1, 2])
        seen = {"first": workers_of(os.getpid())}
        cluster = tffrun.local(device="cpu")
        seen["second"] = workers_of(os.getpid())
    finally:
        gc.enable()
    with cluster, tffrun.connect(cluster.addresses):
        seen["total"] = total([1, 2])
    return seen | {"closed": workers_of(os.getpid()), "restored": current() is before}


def test_setting_up_again_leaves_no_stray_workers(set_up_twice):
    assert len(set_up_twice["first"]) == len(set_up_twice["second"]) == 1
    assert set_up_twice["first"] != set_up_twice["second"]
    assert not set_up_twice["closed"]
    assert set_up_twice["restored"]


def test_connecting_to_our_own_local_workers_needs_no_token(set_up_twice):
    assert set_up_twice["total"] == 3


def test_running_a_notebook_cell_again_ends_the_workers_it_displayed(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    set_up = "import tffrun\ncluster = tffrun.local(device='cpu')\ncluster"

    def run(code, **metadata):
        content = {"code": code, "silent": False, "store_history": True}
        request = kernel.session.msg("execute_request", content, metadata=metadata)
        kernel.shell_channel.send(request)
        while (reply := kernel.get_shell_msg(120))["msg_type"] != "execute_reply":
            pass
        assert reply["content"]["status"] == "ok", reply["content"]
        return workers_of(kernel.parent.provisioner.pid)

    with run_kernel() as kernel:
        # A cell is known by its text or, where the front end sends one, by its id.
        (replaced,) = run(set_up)
        (by_text,) = run(set_up)
        (edited,) = run(set_up, cellId="other") - {by_text}
        (by_id,) = run(f"{set_up}  # Edited.", cellId="other") - {by_text}
        assert len({replaced, by_text, edited, by_id}) == 4
        assert is_running(by_text)
    wait_until(lambda: not is_running(by_text) and not is_running(by_id))


DRIVER = """
import json, sys

import tffrun

address, activation, arrival, gate, ending = sys.argv[1:]
cluster = tffrun.connect(address)

import numpy as np, tensorflow as tf, tensorflow_federated as tff
from tests import gates

@tf.function
def model(x):
    return getattr(tf.nn, activation)(x)

@tff.tensorflow.computation(np.float32, np.str_, np.str_)
def work(x, arrival, gate):
    met = gates.pass_gate(arrival, gate)
    return model(tf.where(met, x, np.nan))

client = np.float32, np.str_, np.str_

@tff.federated_computation(tff.FederatedType(client, tff.CLIENTS))
def run(clients):
    return tff.federated_map(work, clients)

print(json.dumps([float(run([(x, arrival, gate)])[0]) for x in (-1.0, 2.0)]))
if ending == "close":
    cluster.close()
"""


@pytest.fixture(scope="module")
def two_drivers(addresses, tmp_path_factory):
    """The outputs of two scripts whose functions differ but have the same names."""
    folder = tmp_path_factory.mktemp("drivers")
    (folder / "driver.py").write_text(DRIVER)
    drivers = [
        subprocess.Popen(
            [sys.executable, "driver.py", addresses[0], *arguments.split()],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(REPOSITORY)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for arguments in [
            f"relu {folder}/a {folder}/b close",
            f"tanh {folder}/b {folder}/a leave",
        ]
    ]
    return [driver.communicate() for driver in drivers]


def test_two_drivers_share_a_worker_at_once_with_different_models(two_drivers):
    (relu, _), (tanh, _) = two_drivers
    assert json.loads(relu) == [0, 2]
    assert json.loads(tanh) == pytest.approx(np.tanh([-1, 2]))


def test_a_script_ends_in_silence_whether_or_not_it_closes(two_drivers):
    assert [stderr for _, stderr in two_drivers] == ["", ""]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_loads_no_tensorflow(command):
    done = subprocess.run(
        [Path(sys.executable).with_name(command), "--help"],
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr.splitlines()[-1]
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "tffrun" in imported
    assert "tensorflow" not in imported
