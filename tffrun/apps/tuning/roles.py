"""Plays this process's part in a search: the chief, a host of tuners, or both."""

import contextlib
import dataclasses
import functools
import importlib.util
import ipaddress
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

import tffrun
from tffrun import errors
from tffrun.apps.training import population
from tffrun.apps.tuning import result
from tffrun.apps.tuning.folder import Record, SearchFolder
from tffrun.apps.tuning.search import Search
from tffrun.launch import connect, progress, startup, tf_config

if TYPE_CHECKING:
    from tffrun.apps.tuning.ledger import Ledger
    from tffrun.apps.tuning.tuner_processes import Supervisor, TunerProcesses


@dataclasses.dataclass(frozen=True)
class Pool:
    """The workers. Each tuner calls `connect`, with `environment` added to its own."""

    connect: Callable[[], tffrun.Cluster]
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)

    @classmethod
    @contextlib.contextmanager
    def of(cls, cluster: tffrun.Cluster) -> Iterator["Pool"]:
        """Takes a cluster that this process keeps open."""
        refuse_quorum(cluster.settings.quorum)
        with connect.invitation(cluster) as invitation:
            yield cls(*invitation)


OpenPool = Callable[[], contextlib.AbstractContextManager[Pool]]

_TICK_SECONDS = 0.2

_log = logging.getLogger(__name__)


def play(search: Search, open_pool: OpenPool, timeout: float) -> result.Result:
    """Returns when the search has finished.

    Args:
        open_pool: Called where tuners run, once the search has been checked.
        timeout: Seconds for which a chief and tuners in TF_CONFIG wait for each other.
    """
    if not all(map(importlib.util.find_spec, ["keras_tuner", "cloudpickle"])):
        raise errors.Error("A search needs KerasTuner: pip install 'tffrun[tune]'.")
    config = tf_config.from_environment() or tf_config.TfConfig(())
    task, chief = config.task, config.chief
    tuners = [each for each in config.tasks if each.job == "tuner"]
    if task and task != chief and task not in tuners:
        raise errors.Error(
            f"TF_CONFIG says this is {task.name}, but a search runs as the chief or "
            "as a tuner. The worker job runs tffrun-worker."
        )

    if not tuners:
        record = _lead_own_tuners(search, open_pool, timeout)
    elif chief is None:
        raise errors.Error("TF_CONFIG has a tuner job, so it needs a chief job too.")
    elif task and task in tuners:
        share = len(range(task.index, search.parallel_trials, len(tuners))) or 1
        record = _follow(search, chief, share, open_pool, timeout)
    else:
        record = _lead_other_tasks(search, chief, timeout)
    return result.of(search, record)


def refuse_quorum(quorum: int | None) -> None:
    if quorum:
        raise errors.Error(
            "A search takes no --quorum, as trials on other sites cannot be compared."
        )


def listening_host(chief: tf_config.Task) -> str:
    """Behind NAT, the address that others know a host by cannot be bound on it."""
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(chief.host).is_loopback:
            return chief.host
    return "127.0.0.1" if chief.host == "localhost" else "::"


def await_tuners(ledger: "Ledger", timeout: float) -> None:
    """Returns when the search has finished, unless no tuner attends for too long."""
    attended = time.monotonic()
    while not ledger.wait(_TICK_SECONDS):
        if ledger.attended:
            attended = time.monotonic()
        elif time.monotonic() - attended > timeout:
            raise errors.Error(
                f"The chief has had no tuner for {timeout:g} s. Start it and the "
                "tuners again to resume, or raise --timeout."
            )


def _lead_own_tuners(search: Search, open_pool: OpenPool, timeout: float) -> Record:
    with _ledger(search) as ledger:
        if ledger.record.finished:
            return ledger.record
        from tffrun.apps.tuning import chief

        size = min(search.parallel_trials, search.limit or search.parallel_trials)
        with (
            open_pool() as pool,
            chief.serving(ledger, "127.0.0.1", 0) as port,
            _tuners(search, ("127.0.0.1", port), size, pool, timeout) as tuners,
            contextlib.closing(ledger),  # First, or dismissed tuners count as lost.
        ):
            while not ledger.wait(_TICK_SECONDS):
                try:
                    tuners.tend(0)
                except errors.Error:
                    if not ledger.wait(0):  # The chief's own failure says more.
                        raise
        return ledger.record


def _lead_other_tasks(search: Search, task: tf_config.Task, timeout: float) -> Record:
    with _ledger(search) as ledger:
        from tffrun.apps.tuning import chief

        host = listening_host(task)
        with chief.serving(ledger, host, task.port):
            if host == "::":
                _log.warning(
                    "The oracle listens on port %d of every interface, and has no "
                    "authentication. Keep that port to a network that you trust.",
                    task.port,
                )
            await_tuners(ledger, timeout)
        return ledger.record


def _follow(
    search: Search,
    chief: tf_config.Task,
    size: int,
    open_pool: OpenPool,
    timeout: float,
) -> Record:
    folder = SearchFolder(search.out)
    if record := folder.finished(search):
        return record
    with (
        open_pool() as pool,
        _tuners(search, (chief.host, chief.port), size, pool, timeout) as tuners,
    ):
        while tuners.tend(None):
            pass
    if (record := folder.read(search)) is None:
        raise errors.Error(f"The search has gone from {folder.path}.")
    return record


@contextlib.contextmanager
def _ledger(search: Search) -> Iterator["Ledger"]:
    """Looks at the folder and the data before it loads TensorFlow, to fail at once."""
    folder = SearchFolder(search.out)
    folder.read(search)
    settings = folder.as_begun(search.settings(search.first_values()))
    with progress.reporting("Reading the data"):
        source = None if settings.data == "workers" else population.read(settings)
    startup.load_driver()
    from tffrun.apps.tuning import ledger, oracles, preflight

    space, digests = preflight.check(search, source)
    if "seed" in space:
        _log.warning(
            "A searched seed is ranked as if it were a setting, so the luckiest wins. "
            "To score each setting by its mean over seeds, use --seeds=1,2,3 instead."
        )
    del source  # Each tuner reads its own.
    with folder.claim(search, digests) as record:
        yield ledger.Ledger(search, oracles.create(search, space), folder, record)


def _tuners(
    search: Search, chief: tuple[str, int], size: int, pool: Pool, timeout: float
) -> "TunerProcesses":
    from tffrun.apps.tuning.tuner_processes import TunerProcesses

    work = functools.partial(_tune, search, chief, timeout, pool.connect)
    return TunerProcesses(work, size, pool.environment)


def _tune(
    search: Search,
    chief: tuple[str, int],
    timeout: float,
    connect: Callable[[], tffrun.Cluster],
    supervisor: "Supervisor",
) -> None:
    startup.load_driver()
    from tffrun.apps.tuning import tuner

    tuner.work(search, chief, timeout, connect, supervisor)
