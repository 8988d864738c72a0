"""One trial: the settings that the oracle chose, trained once or for each seed."""

import contextlib
import dataclasses
import math
import shutil
from pathlib import Path

from keras_tuner.engine.trial import Trial

import tffrun
from tffrun import errors
from tffrun.apps.training import job
from tffrun.apps.training.monitoring import Monitor
from tffrun.apps.tuning import hypermodels, seeds
from tffrun.apps.tuning.folder import SearchFolder
from tffrun.apps.tuning.search import PARENT, Search
from tffrun.runs import atomic


def run(search: Search, trial: Trial, cluster: tffrun.Cluster) -> dict[str, float]:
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
