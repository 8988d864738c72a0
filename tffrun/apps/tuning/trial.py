"""One trial: a training run with the settings that the oracle chose."""

import contextlib
import dataclasses
import shutil

from keras_tuner.engine.trial import Trial

import tffrun
from tffrun import errors
from tffrun.apps.training import atomic, job
from tffrun.apps.tuning import hypermodels
from tffrun.apps.tuning.folder import SearchFolder
from tffrun.apps.tuning.search import PARENT, Search


def run(search: Search, trial: Trial, cluster: tffrun.Cluster) -> dict[str, float]:
    """Trains from the trial's last checkpoint, and returns its last round's metrics."""
    folder, hp = SearchFolder(search.out), trial.hyperparameters
    hp.ensure_active_values()
    with folder.writing():
        folder.run(trial.trial_id).parent.mkdir(exist_ok=True)
        if PARENT in hp.values:
            _inherit(folder, hp.values[PARENT], trial.trial_id)

    if search.hypermodel is None:
        settings = search.settings(hp.values)
    else:
        hypermodels.declare(search, hp)  # It may vary settings too.
        copy = folder.network(trial.trial_id)
        model = hypermodels.builder(search.hypermodel, hp, copy)
        settings = dataclasses.replace(search.settings(hp.values), model=model)
    settings = folder.as_begun(settings).filled(out=folder.run(trial.trial_id))

    result = job.run(settings, lambda: contextlib.nullcontext(cluster), progress=False)
    metrics = result.history[-1]
    if search.objective not in metrics:
        raise errors.Error(
            f"The run has no {search.objective}, only {', '.join(metrics)}. Choose "
            "another --objective."
        )
    return metrics


def _inherit(folder: SearchFolder, parent: str, heir: str) -> None:
    """Starts a promoted trial from a copy, which leaves its parent's results alone."""
    source, target = folder.run(parent), folder.run(heir)
    if target.exists() or not (source / "checkpoints").exists():
        return
    draft = target.with_name(atomic.DRAFT_PREFIX + target.name)
    shutil.copytree(source / "checkpoints", draft / "checkpoints", dirs_exist_ok=True)
    shutil.copy(source / "settings.json", draft)
    draft.rename(target)
