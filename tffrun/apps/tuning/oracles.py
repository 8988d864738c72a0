"""KerasTuner's oracles, fitted to searches in which trials fail and hosts die."""

import copy
import math
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import keras_tuner as kt
from keras_tuner.engine.trial import Trial, TrialStatus
from sklearn.exceptions import ConvergenceWarning

from tffrun.apps.tuning import grid
from tffrun.apps.tuning.search import Search
from tffrun.modeling import metric_names


class Oracle(kt.Oracle):
    """Writes no files, since KerasTuner's own do not survive a kill in mid-write."""

    def save(self) -> None:
        pass

    def _save_trial(self, trial: Trial) -> None:
        pass

    def snapshot(self) -> dict[str, Any]:
        trials = [trial.get_state() for trial in self.trials.values()]
        return {"state": self.get_state(), "trials": trials}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.trials = {
            state["trial_id"]: Trial.from_state(state) for state in snapshot["trials"]
        }
        self.set_state(snapshot["state"])
        for tuner in list(self.ongoing_trials):
            self.requeue(tuner)

    def shortfall(self) -> str | None:
        """What a finished search has left undone that its user may have expected."""
        return None

    def requeue(self, tuner: str) -> None:
        """Takes the tuner's trial from it, for the next one that asks."""
        self._retry_queue.append(self.ongoing_trials.pop(tuner).trial_id)


class _Random(Oracle, kt.oracles.RandomSearchOracle):
    pass


class _Grid(Oracle):
    """KerasTuner's own keeps its place in no snapshot, so it could not resume."""

    def populate_space(self, trial_id: str) -> dict[str, Any]:
        values = next(self.untried(), None)
        status = TrialStatus.STOPPED if values is None else TrialStatus.RUNNING
        return {"status": status, "values": values}

    def untried(self) -> Iterator[dict[str, Any]]:
        tried = [trial.hyperparameters.values for trial in self.trials.values()]
        return grid.untried(self.get_space(), tried)

    def shortfall(self) -> str | None:
        if next(self.untried(), None) is None:
            return None
        return "--trials has left part of the grid untried. Leave it out to go on."


class _Bayesian(Oracle, kt.oracles.BayesianOptimizationOracle):
    def populate_space(self, trial_id: str) -> dict[str, Any]:
        # It asks its last fit about running trials, though the space may have grown.
        width = len(self._nonfixed_space())
        if getattr(self.gpr, "n_features_in_", width) != width:  # type: ignore[has-type]
            self.gpr = self._make_gpr()
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return super().populate_space(trial_id)


class _Hyperband(Oracle, kt.oracles.HyperbandOracle):
    def populate_space(self, trial_id: str) -> dict[str, Any]:
        """Counts failed trials as the worst. Each would else cancel a promotion."""
        trials = self.trials
        self.trials = {key: self._as_completed(trial) for key, trial in trials.items()}
        try:
            return super().populate_space(trial_id)
        finally:
            self.trials = trials

    def _as_completed(self, trial: Trial) -> Trial:
        if trial.status == TrialStatus.FAILED:
            trial = copy.copy(trial)
            trial.status = TrialStatus.COMPLETED
            trial.score = math.inf if self.objective.direction == "min" else -math.inf
        return trial


def create(search: Search, space: kt.HyperParameters) -> Oracle:
    settings = search.settings(search.first_values())
    direction = "max" if metric_names.is_better_high(search.objective) else "min"
    options = {
        "objective": kt.Objective(search.objective, direction),
        "hyperparameters": space,
        "seed": settings.seed % (2**32 - 1) + 1,  # 0 would mean unseeded.
        "max_consecutive_failed_trials": sys.maxsize,
    }
    if search.oracle == "hyperband":
        options["max_epochs"] = settings.rounds
    kinds = {
        "random": _Random,
        "grid": _Grid,
        "bayesian": _Bayesian,
        "hyperband": _Hyperband,
    }
    oracle = kinds[search.oracle](**options)
    oracle.max_trials = search.limit
    oracle.verbose = 0
    return oracle
