"""The life of a tuner process: join the chief, and run trials until there are none."""

import functools
import logging
import sys
import threading
import traceback
from collections.abc import Callable

import tensorflow as tf
from keras_tuner.engine.trial import Trial

import tffrun
from tffrun import errors
from tffrun.apps.tuning import chief_client, trial
from tffrun.apps.tuning.folder import SearchFolder
from tffrun.apps.tuning.search import Search
from tffrun.apps.tuning.tuner_processes import Supervisor


def work(
    search: Search,
    chief: tuple[str, int],
    timeout: float,
    connect: Callable[[], tffrun.Cluster],
    supervisor: Supervisor,
) -> None:
    _log_only_what_is_new()
    folder = SearchFolder(search.out)
    finished = functools.partial(folder.finished, search)
    if (line := chief_client.join(*chief, timeout, finished)) is None:
        return
    if folder.read(search) is None:
        raise errors.Error(
            f"The chief's search is not in {folder.path.absolute()}. Give every task "
            "the same flags, and an --out on a file system that they share."
        )

    def watch() -> None:
        """Ends the process with the search, even in the middle of a trial."""
        supervisor.exit_after(line.wait)

    threading.Thread(target=watch, daemon=True).start()
    cluster = connect()
    try:
        for given in line.trials():
            supervisor.ask_for_replacement_if_lost()
            attempt(search, given, cluster, line)
    except errors.Error:
        if not finished():  # The chief may leave before its last answer arrives.
            raise


def attempt(
    search: Search,
    given: Trial,
    cluster: tffrun.Cluster,
    line: chief_client.ChiefClient,
) -> None:
    """Runs a trial and reports on it. Raises if no other trial would fare better."""
    try:
        metrics = trial.run(search, given, cluster)
    except errors.Error as error:
        if _is_outage(error, cluster):
            line.give_back(given)
            raise
        line.fail(given, str(error))
    except Exception as error:
        folder = SearchFolder(search.out)
        with folder.writing():
            file = folder.traceback(given.trial_id)
            file.parent.mkdir(exist_ok=True)
            file.write_text(traceback.format_exc(), errors="backslashreplace")
        line.fail(given, f"{type(error).__name__}: {str(error)[:500]} (see {file})")
    else:
        line.complete(given, metrics)
    for keras in filter(None, map(sys.modules.get, ["keras", "tf_keras"])):
        keras.backend.clear_session()


def _is_outage(error: errors.Error, cluster: tffrun.Cluster) -> bool:
    """Whether the disk or a lost worker is at fault, and not the trial."""
    if isinstance(error, errors.ComputationError):
        return False
    unwritable = isinstance(error.__cause__, OSError | tf.errors.OpError)
    return unwritable or any(
        worker.error and worker.address in str(error) for worker in cluster.status()
    )


def _log_only_what_is_new() -> None:
    """The chief has said what there is to say about the data and the model."""
    logging.basicConfig(format="tffrun-tune: %(message)s", force=True)
    for package in ("tffrun.records", "tffrun.modeling", "tffrun.apps.training"):
        logging.getLogger(package).setLevel(logging.ERROR)
