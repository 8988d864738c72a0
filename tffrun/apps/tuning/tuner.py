"""The life of a tuner process: join the chief, and run trials until there are none."""

import contextlib
import dataclasses
import functools
import logging
import math
import shutil
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

import tensorflow as tf
from keras_tuner.engine.trial import Trial

import tffrun
from tffrun import errors
from tffrun.apps.training import job
from tffrun.apps.training.monitoring import Monitor
from tffrun.apps.tuning import chief_client, hypermodels, seeds
from tffrun.apps.tuning.folder import SearchFolder
from tffrun.apps.tuning.search import PARENT, Search
from tffrun.apps.tuning.tuner_processes import Supervisor
from tffrun.runs import atomic


def work(
    search: Search,
    chief: tuple[str, int],
    timeout: float,
    connect: Callable[[], tffrun.Cluster],
    supervisor: Supervisor,
) -> None:
    logging.basicConfig(format="tffrun-tune: %(message)s", force=True)
    # The chief has said what there is to say about the data and the model.
    for package in ("tffrun.records", "tffrun.modeling", "tffrun.apps.training"):
        logging.getLogger(package).setLevel(logging.ERROR)

    folder = SearchFolder(search.out)
    finished = functools.partial(folder.finished, search)
    if (line := chief_client.join(*chief, timeout, finished)) is None:
        return
    if folder.read(search) is None:
        raise errors.Error(
            f"The chief's search is not in {folder.path.absolute()}. Give every task "
            "the same flags, and an --out on a file system that they share."
        )
    # This ends the process with the search, even in the middle of a trial.
    threading.Thread(
        target=supervisor.exit_after, args=[line.wait], daemon=True
    ).start()
    cluster = connect()
    try:
        for trial in line.trials():
            supervisor.ask_for_replacement_if_lost()
            attempt(search, trial, cluster, line)
    except errors.Error:
        if not finished():  # The chief may leave before its last answer arrives.
            raise


def attempt(
    search: Search,
    trial: Trial,
    cluster: tffrun.Cluster,
    line: chief_client.ChiefClient,
) -> None:
    """Runs a trial and reports on it. Raises if no other trial would fare better."""
    try:
        metrics = run_trial(search, trial, cluster)
    except errors.Error as error:
        if _is_outage(error, cluster):
            line.give_back(trial)
            raise
        line.fail(trial, str(error))
    except Exception as error:
        folder = SearchFolder(search.out)
        with folder.writing():
            file = folder.traceback(trial.trial_id)
            file.parent.mkdir(exist_ok=True)
            file.write_text(traceback.format_exc(), errors="backslashreplace")
        line.fail(trial, f"{type(error).__name__}: {str(error)[:500]} (see {file})")
    else:
        line.complete(trial, metrics)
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


def run_trial(
    search: Search, trial: Trial, cluster: tffrun.Cluster
) -> dict[str, float]:
    """Trains on from the trial's checkpoints. Returns its last or best metrics."""
    trial.hyperparameters.ensure_active_values()
    if search.hypermodel is not None:
        hypermodels.declare(search, trial.hyperparameters)  # It may vary settings too.
    if not search.seeds:
        return _train(search, trial, None, cluster)
    runs = []
    for seed in search.seeds:
        try:
            runs.append(_train(search, trial, seed, cluster))
        except errors.Error as error:
            # It stays the same error, since its kind says who is at fault.
            error.args = (f"With seed {seed}: {error}",)
            raise
    metrics = {}
    for name, spread in seeds.pooled(runs).items():
        metrics[name] = spread.mean
        if spread.deviation is not None:
            metrics[seeds.deviation_of(name)] = spread.deviation
    return metrics


def _train(
    search: Search, trial: Trial, seed: int | None, cluster: tffrun.Cluster
) -> dict[str, float]:
    folder, hp = SearchFolder(search.out), trial.hyperparameters
    out = folder.run(trial.trial_id, seed)
    with folder.writing():
        out.parent.mkdir(parents=True, exist_ok=True)
        if PARENT in hp.values:
            _inherit(folder.run(hp.values[PARENT], seed), out)

    settings = search.settings(hp.values)
    if search.hypermodel is not None:
        is_first = seed in (None, settings.seed)  # The run that best.flags repeats.
        copy = folder.network(trial.trial_id) if is_first else None
        model = hypermodels.builder(search.hypermodel, hp, copy)
        settings = dataclasses.replace(settings, model=model)
    if seed is not None:
        settings = dataclasses.replace(settings, seed=seed)
    settings = folder.as_begun(settings).filled(out=out)

    result = job.run(
        settings,
        lambda: contextlib.nullcontext(cluster),
        progress=False,
        delivers=False,
    )
    whole, history = settings.with_defaults(), result.history
    monitor = Monitor(whole.monitored, whole.patience, whole.eval_every, history)
    best = monitor.best_with(history[-1])
    row = best if best and search.objective in best else history[-1]
    metrics = {name: value for name, value in row.items() if math.isfinite(value)}
    if search.objective not in metrics:
        raise errors.Error(
            f"The run has no {search.objective}, only {', '.join(metrics)}. Choose "
            "another --objective."
        )
    return metrics


def _inherit(source: Path, target: Path) -> None:
    """Starts a promoted trial from a copy, which leaves its parent's results alone."""
    if target.exists() or not (source / "checkpoints").exists():
        return
    draft = target.with_name(atomic.DRAFT_PREFIX + target.name)
    shutil.copytree(source, draft, dirs_exist_ok=True)
    draft.rename(target)
