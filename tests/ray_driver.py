"""The driver that test_ray.py runs in a network namespace. It prints what it saw."""

import concurrent.futures
import json
import tempfile
from pathlib import Path

import psutil
import ray
import tensorflow_federated as tff

import tffrun
from tests import gates
from tests.workers import is_running, wait_until


def worker_processes():
    return [
        child
        for child in psutil.Process().children(recursive=True)
        if is_running(child) and "tffrun_worker" in child.cmdline()
    ]


def run_with_a_death(cluster, choose_victim):
    """Kills a process once both workers are in the middle of a client."""

    def call(clients):
        with tff.framework.get_context_stack().install(cluster.context):
            return int(gates.sum_of_squares(clients))

    with (
        tempfile.TemporaryDirectory() as folder,
        concurrent.futures.ThreadPoolExecutor() as threads,
    ):
        gate = Path(folder, "gate")
        total = threads.submit(
            call, [(n, f"{folder}/{n}", str(gate)) for n in range(8)]
        )
        wait_until(
            lambda: total.done() or all(s.running_clients for s in cluster.status())
        )
        assert not total.done(), total.result()
        doomed = worker_processes()[0]
        choose_victim(doomed).kill()
        wait_until(lambda: not is_running(doomed))
        gate.touch()
        seen = {"total": total.result()}

        def all_take_clients():
            before = cluster.status()
            call([(n, f"{folder}/{n}", str(gate)) for n in range(8)])
            pairs = zip(before, cluster.status(), strict=True)
            return all(b.finished_clients > a.finished_clients for a, b in pairs)

        wait_until(lambda: not any(s.error for s in cluster.status()), timeout=120)
        wait_until(all_take_clients)
    return seen | {"workers": len(worker_processes())}


def main():
    ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=10**8)
    with tffrun.on_ray(workers=2, timeout=120) as cluster:
        seen = {
            "worker": run_with_a_death(cluster, lambda worker: worker),
            "actor": run_with_a_death(cluster, lambda worker: worker.parent()),
        }
        try:
            tffrun.connect(cluster.addresses).close()
        except tffrun.Error as error:
            seen["stranger"] = str(error)
        workers = worker_processes()
    seen["left"] = sum(map(is_running, psutil.wait_procs(workers, timeout=5)[1]))
    ray.shutdown()
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
