"""Measures how a round's cost grows with clients, with cores and with workers.

Usage: python -m benchmarks.scale [clients] [cores] [workers] [bytes]

`cores` needs Linux, and Debian's dataset-fashion-mnist.
"""

import contextlib
import multiprocessing
import multiprocessing.connection
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import psutil
from absl import flags

import tffrun
from benchmarks import sizes
from benchmarks.fleet import fleet, megabytes
from benchmarks.speed import workloads
from tffrun import errors
from tffrun.commands import entry
from tffrun.driver.timing import Timing


def main() -> None:
    entry.run(_run, flags.FlagValues(), __doc__, takes_arguments=True)


def _run(arguments: list[str]) -> None:
    parts = {
        "clients": _many_clients,
        "cores": _more_cores,
        "workers": _many_workers,
        "bytes": _many_bytes,
    }
    if not set(arguments) <= set(parts):
        raise errors.Error(f"Name any of {', '.join(parts)}.")
    for name in arguments or parts:
        parts[name]()


def _warm(
    one_round: Callable[[], object], clock: Callable[[], float] = time.perf_counter
) -> float:
    """Returns the median seconds of five rounds, after two that fill the caches."""
    seconds = []
    for _ in range(7):
        start = clock()
        one_round()
        seconds.append(clock() - start)
    return statistics.median(seconds[2:])


def _in_turns(measure: Callable[[Any], float], cases: Sequence[Any]) -> list[float]:
    """Returns medians of five turns each, so that a busy host slows the cases alike."""
    return list(np.median([list(map(measure, cases)) for _ in range(5)], axis=0))


def _many_clients() -> None:
    """Logistic regression on clients of four examples."""
    with fleet(1, "--cache_megabytes=512") as (cluster, (worker,)):
        import tensorflow as tf

        from benchmarks.speed import tff_program

        process = tff_program.fed_avg(workloads.WORKLOADS["logreg"])
        state, random = process.initialize(), np.random.default_rng(0)
        clients = [
            tf.data.Dataset.from_tensor_slices(
                (random.random((4, 28, 28), "f4"), random.integers(0, 10, 4))
            ).batch(4)
            for _ in range(10_000)
        ]
        process.next(state, clients[:2])
        idle = megabytes(worker.process.pid)
        few, many = _in_turns(
            lambda cohort: _warm(lambda: process.next(state, cohort)),
            [clients[:1000], clients],
        )
        print(
            f"1,000 clients: {few:.2f} s. 10,000: {many:.2f} s, {many / few:.1f} times "
            f"that. The worker grew by {megabytes(worker.process.pid) - idle:.0f} MB, "
            f"and counts {cluster.status()[0].cache_bytes >> 20} of its 512 MB budget."
        )


def _more_cores() -> None:
    """Each worker is pinned to a core of its own. The driver shares them."""
    with contextlib.ExitStack() as stack:
        clusters = []
        for count in (1, 2):
            cluster, workers = stack.enter_context(
                fleet(count, "--max_concurrent_computation_calls=1")
            )
            clusters.append(cluster)
            for core, worker in enumerate(workers):
                for thread in psutil.Process(worker.process.pid).threads():
                    psutil.Process(thread.id).cpu_affinity([core])
        clusters.append(stack.enter_context(fleet(1))[0])  # What a second core gives.
        for name in ("2nn", "cnn"):
            one, two, both = _time_workload(name, clusters)
            print(
                f"{name}: one worker on one core {one:.3f} s, two on two {two:.3f} s "
                f"({one / two:.2f}x), one on both {both:.3f} s ({one / both:.2f}x)"
            )


def _time_workload(name: str, clusters: Sequence[tffrun.Cluster]) -> list[float]:
    import tensorflow_federated as tff

    from benchmarks.speed import fashion_mnist, tff_program

    workload = workloads.WORKLOADS[name]
    process = tff_program.fed_avg(workload)
    state = process.initialize()
    cohort = next(tff_program.same_cohorts(workload, fashion_mnist.read()))

    def turn(cluster: tffrun.Cluster) -> float:
        with tff.framework.get_context_stack().install(cluster.context):
            return _warm(lambda: process.next(state, cohort))

    return _in_turns(turn, clusters)


def _many_workers() -> None:
    """The driver's own CPU time, for the 2nn with four one-batch clients a worker."""
    ours, theirs = multiprocessing.Pipe()
    host = multiprocessing.get_context("spawn").Process(target=_host, args=[64, theirs])
    with contextlib.ExitStack() as stack:
        host.start()
        theirs.close()  # So that the host's death ends the wait for it.
        stack.callback(host.kill)
        addresses = ours.recv()
        for count in (8, 32, 64):
            with tffrun.connect(addresses[:count], heartbeat_timeout=600) as cluster:
                seconds = _drive(4 * count)
                timing = cluster.timings()[-1]
            print(
                f"{count} workers: {seconds:.3f} s of the driver's CPU a round, "
                f"{_traffic(timing, seconds)}"
            )


def _many_bytes() -> None:
    """The same for one worker, and a model so large that only its bytes count."""
    with fleet(1) as (cluster, _):
        average = sizes.averaging([250_000] * 64)
        weights = [np.full(250_000, 100 * layer, np.float32) for layer in range(64)]

        def one_round() -> None:
            weights[:] = average(weights, [1.0, 3.0])

        seconds = _warm(one_round, time.process_time)
        print(
            f"A large model: {seconds:.3f} s of the driver's CPU a round, "
            f"{_traffic(cluster.timings()[-1], seconds)}"
        )


def _traffic(timing: Timing, seconds: float) -> str:
    sent, received = timing.bytes_sent / 2**20, timing.bytes_received / 2**20
    each = 1000 * seconds / (sent + received)
    return f"{sent:.0f} MB out, {received:.0f} MB in, {each:.1f} ms a megabyte"


def _drive(clients: int) -> float:
    import tensorflow as tf

    from benchmarks.speed import tff_program

    process = tff_program.fed_avg(workloads.WORKLOADS["2nn"])
    state = process.initialize()
    batch = np.ones((1, 28, 28), "f4"), np.zeros(1, np.int64)
    cohort = [tf.data.Dataset.from_tensors(batch) for _ in range(clients)]

    def one_round() -> None:
        nonlocal state
        state = process.next(state, cohort).state

    return _warm(one_round, time.process_time)


def _host(count: int, pipe: multiprocessing.connection.Connection) -> None:
    """Serves many workers from one process. Each has its own port and cache."""
    from tffrun_worker import access, hardware, server

    devices = hardware.claim(hardware.Request("cpu", slots=1))
    from tffrun_worker import shard_service, worker

    workers = [worker.Worker(devices, 2**24, 2**30) for _ in range(count)]
    servers = []
    for each in workers:
        # TensorFlow's threads are sized for one set of slots, and a graph loads once.
        each.slots, each.open_shard = workers[0].slots, workers[0].open_shard
        servers.append(server.Server("127.0.0.1", 0, access.Access(), 2**22))
        servers[-1].serve(shard_service.methods(each))
    pipe.send([f"127.0.0.1:{each.port}" for each in servers])
    pipe.recv()


if __name__ == "__main__":
    main()
