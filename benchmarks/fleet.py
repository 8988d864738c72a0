"""Local workers with flags of their own, whose processes a benchmark can watch."""

import contextlib
from collections.abc import Iterator, Sequence

import psutil

import tffrun
from tffrun.launch.process import WorkerProcess
from tffrun.transport import ports


@contextlib.contextmanager
def fleet(
    count: int, *flags: str
) -> Iterator[tuple[tffrun.Cluster, Sequence[WorkerProcess]]]:
    """Starts CPU workers, which restart if killed, as the default context."""
    with contextlib.ExitStack() as stack:
        folder, workers = stack.enter_context(ports.private_folder()), []
        for index in range(count):
            own = [
                f"--socket={folder}/{index}",
                "--device=cpu",
                f"--share={index}/{count}",
            ]
            workers.append(WorkerProcess([*own, *flags]))
            stack.callback(workers[-1].stop)
        addresses = [worker.address(timeout=120) for worker in workers]
        yield stack.enter_context(tffrun.connect(addresses)), workers


def megabytes(pid: int | None = None) -> float:
    """Returns the resident memory of a process, by default this one."""
    return psutil.Process(pid).memory_info().rss / 2**20
