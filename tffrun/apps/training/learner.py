"""A round of federated training, and evaluation."""

import functools
import logging
import math
import secrets
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tffrun import errors
from tffrun.apps.training import algorithms, processes
from tffrun.apps.training.client_work import ClientWork
from tffrun.apps.training.federation import Cohort, Federation
from tffrun.apps.training.private.budget import Budget
from tffrun.modeling.scores import Sums
from tffrun.modeling.steps import RECORDS
from tffrun.modeling.tff_model import STATISTICS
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

    def evaluate(self, state: Any, data: Federation) -> Sums:
        """On the held-out records, of which there must be some."""

    def weights(self, state: Any) -> Any:
        """Those of the one model, or a dict of each client's by its id."""

    def frozen(self, state: Any) -> list[np.ndarray]:
        """Returns the weights that no round changes."""


class Federated:
    """A `Learner` with one model, at the server. `folder` has the checkpoints."""

    def __init__(
        self, work: ClientWork, folder: Path, budget: Budget | None = None
    ) -> None:
        self._work, self._settings, self._budget = work, work.settings, budget
        self._scored: tuple[Federation | None, list] = None, []
        self._warn_once = functools.cache(_log.warning)
        self._process = processes.driving(
            work.process,
            work.weights.values(),
            folder,
            self._settings,
        )

    def first_state(self) -> Any:
        return self._process.first_state(self._work.weights.values())

    def restored(self, leaves: list[np.ndarray]) -> Any:
        return migrations.learning_state(self.first_state(), leaves)

    def train(self, state: Any, round_: int, cohort: Cohort) -> tuple[Any, Row]:
        work, settings = self._work, self._settings
        row: Row = {"round": round_}
        if not (cohort.sizes or settings.samples_in_secret):  # There is no mean.
            return state, row
        if settings.varies_rate:
            row["client_lr"] = work.rate(round_)
            state = algorithms.with_client_rate(state, row["client_lr"], settings)
        seed = Draw.TRAINING.seed(settings.seed, round_)
        if self._budget:
            self._budget.spend_round(cohort.sizes)
        if settings.dp_sgd:  # The clients' samples and noise follow from it.
            seed = secrets.randbits(128)
        with tffrun.seeded(seed):
            state, metrics = self._process.next(state, round_, cohort)

        sums, weights = processes.sums_in(metrics), self.weights(state)
        if not (is_finite(weights) and self._is_sound(metrics, sums, cohort)):
            raise Diverged(f"The loss turned NaN or infinite in round {round_}.")
        # Training metrics have no noise, and would show who took part in a private run.
        if self._budget:
            row["epsilon"] = self._budget.epsilon
        elif sums:
            scores = work.training.report(sums, "train")
            row |= {name: v for name, v in scores.items() if math.isfinite(v)}
        if not (work.weights.moving or any(work.weights.constraints)):
            return state, row
        if work.weights.moving:
            weights = work.weights.averaged(weights, sums[STATISTICS])
        weights = weights._replace(
            trainable=work.weights.constrained(weights.trainable)
        )
        return self._process.with_weights(state, weights), row

    def _is_sound(self, metrics: Any, sums: Any, cohort: Cohort) -> bool:
        """TFF drops a client whose update is not finite, and its metrics with it."""
        work, settings = self._work, self._settings
        if sums is None:
            if work.weights.moving:
                raise errors.Error(
                    "The model's batch statistics travel with its metrics. Have the "
                    "algorithm return the sum of report_local_unfinalized_metrics()."
                )
            return True
        expected = sum(map(work.data.batching.seen, cohort.sizes.values()))
        if settings.has_own_algorithm:  # It may go through the records as it likes.
            if sums[RECORDS] < expected:
                self._warn_once(
                    "The algorithm trained on only some of a round's records. TFF's "
                    "builders drop a client whose loss turns NaN or infinite."
                )
            figures = [sums["loss"], sums.get(STATISTICS, ())]
            return bool(sums[RECORDS]) and (settings.robust or is_finite(figures))
        if metrics["finalizer"]["update_non_finite"]:
            return False
        if sums[RECORDS] == expected and math.isfinite(sums["loss"]):
            return True
        if settings.robust and sums[RECORDS]:
            self._warn_once(
                "A client's loss turned NaN or infinite. --robust drops such updates."
            )
        return settings.robust and bool(sums[RECORDS])

    def evaluate(self, state: Any, data: Federation) -> Sums:
        process, blank, sums = self._evaluation
        if self._scored[0] is not data:
            held_out = data.to_score(sums).for_evaluation(
                size=self._work.evaluation_batch
            )
            self._scored = data, held_out.datasets
        start = blank._replace(global_model_weights=self.weights(state))
        with tffrun.seeded(Draw.EVALUATION.seed(self._settings.seed)):
            metrics = process.next(start, self._scored[1]).metrics
        return metrics["client_work"]["eval"]["current_round_metrics"]

    def weights(self, state: Any) -> Any:
        return self._process.weights(state)

    def frozen(self, state: Any) -> list[np.ndarray]:
        return self._work.weights.frozen(self.weights(state))

    @functools.cached_property
    def _evaluation(self) -> tuple[tff.learning.templates.LearningProcess, Any, list]:
        """Also returns its first state, and the name of each total that it adds up."""
        model_fn = self._work.scoring_model_fn()
        process = tff.learning.algorithms.build_fed_eval(model_fn)
        metrics = process.next.type_signature.result.metrics.member
        sums = metrics.client_work.eval.current_round_metrics
        names = [
            name
            for name, kind in tff.structure.iter_elements(sums)
            for _ in tff.structure.flatten(kind)
        ]
        return process, process.initialize(), names


def is_finite(weights: Any) -> bool:
    return all(np.isfinite(leaf).all() for leaf in tf.nest.flatten(weights))
