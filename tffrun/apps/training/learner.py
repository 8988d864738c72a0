"""A round of federated training, and evaluation. It keeps no state or files."""

import functools
import logging
import math
from typing import Any, Protocol

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tffrun import errors
from tffrun.apps.training import algorithms, privacy
from tffrun.apps.training.client_work import ClientWork
from tffrun.apps.training.federation import Cohort
from tffrun.modeling import steps
from tffrun.modeling.metrics import Sums
from tffrun.runs import migrations
from tffrun.runs.checkpoints import Row
from tffrun.runs.seeds import Draw

_log = logging.getLogger(__name__)


class Diverged(errors.Error):
    """The loss or the weights are no longer finite."""


class Learner(Protocol):
    """A way to train. Its state is a nest of arrays."""

    def first_state(self) -> Any: ...

    def restored(self, leaves: list[np.ndarray]) -> Any:
        """The state that a checkpoint holds."""

    def train(self, state: Any, round_: int, cohort: Cohort) -> tuple[Any, Row]:
        """The state after that round, and its metrics."""

    def evaluate(self, state: Any) -> Sums:
        """On the held-out records, of which there must be some."""

    def weights(self, state: Any) -> Any:
        """Those of the one model, or a dict of each client's by its id."""

    def frozen(self, state: Any) -> list[np.ndarray]:
        """Returns the weights that no round changes."""


class Federated:
    """A `Learner` with one model, at the server."""

    def __init__(self, work: ClientWork) -> None:
        self._work, self._settings = work, work.settings
        private = self._settings.dp_noise_multiplier
        self._budget = privacy.Budget(self._settings) if private else None
        self._process = algorithms.build(
            work.training_model_fn(), work.optimizer, self._settings
        )
        self._warn_once = functools.cache(_log.warning)

    def first_state(self) -> Any:
        weights = self._work.weights.values()
        return self._process.initialize()._replace(global_model_weights=weights)

    def restored(self, leaves: list[np.ndarray]) -> Any:
        return migrations.learning_state(self.first_state(), leaves)

    def train(self, state: Any, round_: int, cohort: Cohort) -> tuple[Any, Row]:
        work, settings = self._work, self._settings
        if not (cohort.sizes or self._budget):  # There is nothing to take the mean of.
            return state, {"round": round_}
        row: Row = {"round": round_}
        if settings.varies_rate:
            row["client_lr"] = work.rate(round_)
            state = algorithms.with_client_rate(state, row["client_lr"], settings)
        with tffrun.seeded(Draw.TRAINING.seed(settings.seed, round_)):
            output = self._process.next(state, cohort.datasets)

        sums, weights = (
            output.metrics["client_work"]["train"],
            self.weights(output.state),
        )
        # TFF drops a client whose update is not finite, and its metrics with it.
        expected = sum(map(work.data.batching.seen, cohort.sizes.values()))
        is_whole = sums[steps.RECORDS] == expected and math.isfinite(sums["loss"])
        is_sound = not output.metrics["finalizer"]["update_non_finite"] and is_finite(
            weights
        )
        if not is_sound or not (is_whole or (settings.robust and sums[steps.RECORDS])):
            raise Diverged(f"The loss turned NaN or infinite in round {round_}.")
        if not is_whole:
            self._warn_once(
                "A client's loss turned NaN or infinite. --robust drops such updates."
            )
        row |= {
            n: v
            for n, v in work.training.report(sums, "train").items()
            if math.isfinite(v)
        }
        if self._budget:
            row["epsilon"] = self._budget.epsilon(round_)
        weights = work.weights.with_statistics(weights, sums)
        weights = weights._replace(
            trainable=work.weights.constrained(weights.trainable)
        )
        return output.state._replace(global_model_weights=weights), row

    def evaluate(self, state: Any) -> Sums:
        process, blank, datasets = self._evaluation
        start = blank._replace(global_model_weights=self.weights(state))
        with tffrun.seeded(Draw.EVALUATION.seed(self._settings.seed)):
            metrics = process.next(start, datasets).metrics["client_work"]["eval"]
        return metrics["current_round_metrics"]

    def weights(self, state: Any) -> Any:
        return state.global_model_weights

    def frozen(self, state: Any) -> list[np.ndarray]:
        return self._work.weights.frozen(self.weights(state))

    @functools.cached_property
    def _evaluation(self) -> tuple[tff.learning.templates.LearningProcess, Any, list]:
        work = self._work
        process = tff.learning.algorithms.build_fed_eval(work.scoring_model_fn())
        held_out = work.data.held_out.for_evaluation(size=work.evaluation_batch)
        return process, process.initialize(), held_out.datasets


def is_finite(weights: Any) -> bool:
    return all(np.isfinite(leaf).all() for leaf in tf.nest.flatten(weights))
