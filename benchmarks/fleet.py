"""Local workers with flags of their own, whose processes a benchmark can watch."""

import contextlib
import secrets
from collections.abc import Iterator, Sequence

import psutil

import tffrun
from tffrun.launch.process import WorkerProcess


@contextlib.contextmanager
def fleet(
    count: int, *flags: str
) -> Iterator[tuple[tffrun.Cluster, Sequence[WorkerProcess]]]:
    """Starts CPU workers, which restart if killed, as the default context."""
    token = secrets.token_urlsafe()
    with contextlib.ExitStack() as stack:
        workers = []
        for index in range(count):
            own = ["--host=127.0.0.1", "--device=cpu", f"--share={index}/{count}"]
            workers.append(WorkerProcess([*own, *flags], token))
            stack.callback(workers[-1].stop)
        addresses = [f"127.0.0.1:{worker.port(timeout=120)}" for worker in workers]
        yield stack.enter_context(tffrun.connect(addresses, token=token)), workers


def megabytes(pid: int | None = None) -> float:
    """Returns the resident memory of a process, by default this one."""
    return psutil.Process(pid).memory_info().rss / 2**20
