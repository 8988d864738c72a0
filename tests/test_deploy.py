import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import textwrap
from pathlib import Path, PurePosixPath

import psutil
import pytest
import yaml

REPOSITORY = Path(__file__).parents[1]
DEPLOY = REPOSITORY / "workers" / "deploy"
PROGRAMS = Path(sys.executable).parent
FLAG = re.compile(r"(?<![\w-])--([a-z][\w-]*)")


def read(name):
    return (DEPLOY / name).read_text().replace("\\\n", " ")


def manifests(name):
    return list(yaml.safe_load_all(read(f"kubernetes/{name}")))


def worker_pod(*, tls):
    _, stateful_set = manifests("workers.yaml")
    for change in manifests("tls-patch.yaml")[0] if tls else []:
        *keys, end = change["path"].split("/")[1:]
        assert (change["op"], end) == ("add", "-")
        target = stateful_set
        for key in keys:
            target = target[int(key) if key.isdigit() else key]
        target.append(change["value"])
    return stateful_set["spec"]["template"]["spec"]


def worker_flags(pod):
    (container,) = pod["containers"]
    return dict(arg.removeprefix("--").split("=") for arg in container["args"])


def secret_behind(pod, path):
    """Returns the name of the secret, and the key in it, that a file comes from."""
    path = PurePosixPath(path)
    mounts = {m["mountPath"]: m["name"] for m in pod["containers"][0]["volumeMounts"]}
    secrets = {volume["name"]: volume["secret"] for volume in pod["volumes"]}
    return secrets[mounts[str(path.parent)]]["secretName"], path.name


@pytest.fixture(scope="module")
def listed_flags():
    usage = subprocess.check_output([PROGRAMS / "tffrun-worker", "--help"], text=True)
    return set(re.findall(r"^  --(\w+)", usage, re.MULTILINE))


@pytest.mark.parametrize(
    ("name", "passages"),
    [
        ("tffrun-worker.service", r"^(?:ExecStart|Environment)=.*"),
        ("tffrun-site.service", r"^ExecStart=.*"),
        ("Dockerfile", r"^ENTRYPOINT .*"),
        ("kubernetes/workers.yaml", r"- --.*"),
        ("kubernetes/tls-patch.yaml", r"value: --.*"),
        ("tffrun.sbatch", r"\$\{WORKER_\w+:-(.*)"),
    ],
)
def test_the_worker_has_every_flag_that_it_is_passed(listed_flags, name, passages):
    passed = FLAG.findall(" ".join(re.findall(passages, read(name), re.MULTILINE)))

    assert passed
    assert set(passed) <= listed_flags


def test_a_stopping_worker_has_time_to_drain():
    pod = worker_pod(tls=False)
    unit = dict(re.findall(r"(\w+)=(\d+)\b", read("tffrun-worker.service")))

    assert int(unit["drain_seconds"]) < int(unit["TimeoutStopSec"])
    assert (
        int(worker_flags(pod)["drain_seconds"]) < pod["terminationGracePeriodSeconds"]
    )


def test_the_image_is_built_from_files_that_exist():
    copies = re.findall(r"^COPY (?!--from)(.*)", read("Dockerfile"), re.MULTILINE)
    sources = [source for copy in copies for source in shlex.split(copy)[:-1]]

    assert "pyproject.toml" in sources
    assert [source for source in sources if not (REPOSITORY / source).exists()] == []


def test_the_headless_service_leads_to_the_workers():
    service, stateful_set = manifests("workers.yaml")
    labels = stateful_set["spec"]["template"]["metadata"]["labels"]

    assert service["spec"]["clusterIP"] == "None"
    assert service["metadata"]["name"] == stateful_set["spec"]["serviceName"]
    assert service["spec"]["selector"].items() <= labels.items()
    assert stateful_set["spec"]["selector"]["matchLabels"].items() <= labels.items()


def test_the_declared_ports_are_those_that_the_worker_opens():
    service, stateful_set = manifests("workers.yaml")
    pod = worker_pod(tls=False)
    flags = worker_flags(pod)
    declared = {
        p["name"]: str(p["containerPort"]) for p in pod["containers"][0]["ports"]
    }
    annotations = stateful_set["spec"]["template"]["metadata"]["annotations"]

    assert declared["grpc"] == flags["port"] == str(service["spec"]["ports"][0]["port"])
    assert declared["health"] == flags["health_port"]
    assert declared["metrics"] == flags["metrics_port"]
    assert annotations["prometheus.io/port"] == flags["metrics_port"]


@pytest.mark.parametrize("probe", ["startupProbe", "readinessProbe", "livenessProbe"])
def test_probes_use_the_port_that_has_no_tls(probe):
    pod = worker_pod(tls=True)
    flags = worker_flags(pod)
    probed = str(pod["containers"][0][probe]["grpc"]["port"])

    assert probed == flags["health_port"] != flags["port"]


def test_the_certificate_comes_from_a_kubernetes_tls_secret():
    pod = worker_pod(tls=True)
    flags = worker_flags(pod)

    assert secret_behind(pod, flags["tls_cert"]) == ("tffrun-tls", "tls.crt")
    assert secret_behind(pod, flags["tls_key"]) == ("tffrun-tls", "tls.key")


def test_the_driver_job_names_every_worker_and_shares_their_token():
    (job,) = manifests("driver.yaml")
    (driver,) = job["spec"]["template"]["spec"]["containers"]
    environment = {variable["name"]: variable for variable in driver["env"]}
    _, workers = manifests("workers.yaml")
    pod = worker_pod(tls=False)
    flags = worker_flags(pod)
    name, service = workers["metadata"]["name"], workers["spec"]["serviceName"]

    assert environment["TFFRUN_WORKERS"]["value"].split(",") == [
        f"{name}-{index}.{service}:{flags['port']}"
        for index in range(workers["spec"]["replicas"])
    ]
    token = environment["TFFRUN_TOKEN"]["valueFrom"]["secretKeyRef"]
    assert (token["name"], token["key"]) == secret_behind(pod, flags["token_file"])


NODES = ["127.0.0.2", "127.0.0.3"]
STAND_INS = {
    "scontrol": """
        [[ $1 == show && $2 == hostnames ]] && tr , '\\n' <<<"$3"
    """,
    # The nodes are loopback addresses, so each task listens on its own alone.
    "srun": """
        while [[ $1 == --* ]]; do shift; done
        trap 'kill $(jobs -p); wait' TERM
        for node in ${SLURM_JOB_NODELIST//,/ }; do
          "${@/#--host=*/--host=$node}" &
          echo $! >>tasks
        done
        wait
    """,
}


@pytest.fixture
def sbatch(tmp_path):
    """Runs the Slurm script as the first node of a job would."""
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text("#!/bin/bash" + textwrap.dedent(body))
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {
        "PATH": os.pathsep.join([str(tmp_path), str(PROGRAMS), os.environ["PATH"]]),
        "SLURM_JOB_ID": str(job_id_with_a_free_port()),
        "SLURM_JOB_NODELIST": ",".join(NODES),
        "SLURM_JOB_NUM_NODES": str(len(NODES)),
        "WORKER_FLAGS": "--device=cpu --drain_seconds=0",
    }

    def run(*command):
        return subprocess.run(
            [DEPLOY / "tffrun.sbatch", *command],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        )

    return run


def job_id_with_a_free_port():
    for job_id in range(os.getpid(), os.getpid() + 100):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind((NODES[0], 20000 + job_id % 10000))
            return job_id
    pytest.fail("No port is free.")


def test_a_slurm_job_runs_a_tff_script_on_its_nodes_and_then_ends_them(
    sbatch, tmp_path
):
    (tmp_path / "script.py").write_text(
        textwrap.dedent("""
            import json, os, sys
            import numpy as np
            import tensorflow_federated as tff
            import tffrun

            @tff.federated_computation(tff.FederatedType(np.int32, tff.CLIENTS))
            def total(values):
                return tff.federated_sum(values)

            with tffrun.connect():
                answer = int(total([int(number) for number in sys.argv[1:]]))
            print(json.dumps([answer, os.environ["TFFRUN_WORKERS"]]))
            sys.exit(7)
        """)
    )

    job = sbatch("python", "script.py", "1", "20", "300")

    assert job.returncode == 7, job.stderr
    answer, workers = json.loads(re.search(r"^\[.*", job.stdout, re.MULTILINE)[0])
    ready = re.findall(r"tffrun-worker ready on (\S+)", job.stdout)
    assert answer == 321
    assert workers.split(",") == sorted(ready)
    assert [address.split(":")[0] for address in sorted(ready)] == NODES
    tasks = map(int, (tmp_path / "tasks").read_text().split())
    assert not any(map(psutil.pid_exists, tasks))


def test_a_slurm_job_without_a_command_starts_no_worker(sbatch, tmp_path):
    job = sbatch()

    assert (job.returncode, job.stderr[:6]) == (2, "Usage:")
    assert not (tmp_path / "tasks").exists()
