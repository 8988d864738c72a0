"""One round of training, and evaluation. It keeps no state and writes no files."""

import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tffrun import errors
from tffrun.apps.training import algorithms, networks, privacy
from tffrun.apps.training.checkpoints import Row
from tffrun.apps.training.federation import Cohort, Draw, Federation
from tffrun.apps.training.predictor import Predictor


class Diverged(errors.Error):
    """The loss or the weights are no longer finite."""


class Learner:
    def __init__(self, federation: Federation, predictor: Predictor) -> None:
        self.federation = federation
        self.predictor = predictor
        self.settings = federation.settings
        private = self.settings.dp_noise_multiplier
        self.budget = privacy.Budget(self.settings) if private else None
        self._process = algorithms.build(self.model, self.settings)

    def first_state(self) -> Any:
        weights = self.predictor.first_weights
        return self._process.initialize()._replace(global_model_weights=weights)

    def train(self, state: Any, round_: int, cohort: Cohort) -> tuple[Any, Row]:
        """The state after that round, and its metrics."""
        if not (cohort.sizes or self.budget):  # There is nothing to take the mean of.
            return state, {"round": round_}
        with tffrun.seeded(Draw.TRAINING.seed(self.settings.seed, round_)):
            output = self._process.next(state, cohort.datasets)

        metrics = output.metrics["client_work"]["train"]
        records = sum(cohort.sizes.values())
        # TFF drops a client whose update is not finite, and its metrics with it.
        if (
            metrics["num_examples"] < records * self.settings.epochs
            or not math.isfinite(metrics["loss"])
            or output.metrics["finalizer"]["update_non_finite"]
            or not _is_finite(output.state.global_model_weights)
        ):
            raise Diverged(f"The loss turned NaN or infinite in round {round_}.")
        row: Row = {"round": round_}
        if cohort.sizes:
            row |= self.predictor.report(metrics, "train")
        if self.budget:
            row["epsilon"] = self.budget.epsilon(round_)
        return output.state, row

    def evaluate(self, state: Any, round_: int) -> Row:
        """The held-out metrics; none if nothing is held out."""
        if not self.federation.held_out.ids:
            return {}
        process, blank, datasets = self._evaluation
        start = blank._replace(global_model_weights=state.global_model_weights)
        with tffrun.seeded(Draw.EVALUATION.seed(self.settings.seed)):
            metrics = process.next(start, datasets).metrics["client_work"]["eval"]
        row = self.predictor.report(metrics["current_round_metrics"], "eval")
        if not math.isfinite(row["eval_loss"]):
            raise Diverged(f"The held-out loss is NaN or infinite in round {round_}.")
        return row

    def model(self) -> tff.learning.models.VariableModel:
        with networks.seeded_layers(Draw.LAYERS.seed(self.settings.seed)):
            return self.predictor.model_fn()

    @functools.cached_property
    def _evaluation(self) -> tuple[tff.learning.templates.LearningProcess, Any, list]:
        process = tff.learning.algorithms.build_fed_eval(self.model)
        datasets = self.federation.held_out.for_evaluation().datasets
        return process, process.initialize(), datasets


def _is_finite(weights: Any) -> bool:
    return all(np.isfinite(leaf).all() for leaf in tf.nest.flatten(weights))
