"""Trains each client on its own records alone, to show what federating adds."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

import tffrun
from tffrun import errors
from tffrun.apps.training.client_work import ClientWork
from tffrun.apps.training.federation import Cohort, Federation, sample
from tffrun.apps.training.learner import Diverged, is_finite
from tffrun.apps.training.personal import Personal
from tffrun.modeling.scores import Sums
from tffrun.runs.checkpoints import Row
from tffrun.runs.seeds import Draw

_MOST_BYTES = 2 << 30


class LocalTraining:
    """A `Learner` whose state is each client's weights, by its id.

    A client that has only held-out records keeps the first weights.
    """

    def __init__(self, work: ClientWork) -> None:
        self._work, self._seed = work, work.settings.seed
        self._personal = Personal(work)
        self._first = work.weights.values()
        data = work.data
        self._ids = sorted({*data.train.ids, *data.held_out_by_client.ids})
        size = len(self._ids) * sum(
            leaf.nbytes for leaf in tf.nest.flatten(self._first)
        )
        if size > _MOST_BYTES:
            raise errors.Error(
                f"--algorithm=local keeps a model for each of {len(self._ids)} "
                f"clients, which takes {size >> 20} MB. The limit is "
                f"{_MOST_BYTES >> 20} MB."
            )

    def first_state(self) -> Any:
        return dict.fromkeys(self._ids, self._first)

    def restored(self, leaves: list[np.ndarray]) -> Any:
        return tf.nest.pack_sequence_as(self.first_state(), leaves)

    def train(self, state: Any, round_: int, cohort: Cohort) -> tuple[Any, Row]:
        if not cohort.sizes:
            return state, {"round": round_}
        before, rate = [state[id_] for id_ in cohort.sizes], self._work.rate(round_)
        with tffrun.seeded(Draw.TRAINING.seed(self._seed, round_)):
            after, sums = self._personal.train(before, rate, cohort.datasets)
        if not (math.isfinite(sums["loss"]) and is_finite(after)):
            raise Diverged(f"The loss turned NaN or infinite in round {round_}.")
        row: Row = {"round": round_} | self._work.training.report(sums, "train")
        if self._work.settings.varies_rate:
            row["client_lr"] = rate
        return state | dict(zip(cohort.sizes, after, strict=True)), row

    def evaluate(self, state: Any, data: Federation) -> Sums:
        work = self._work
        clients = data.held_out_by_client
        ids = sorted(sample(clients.ids, work.settings.eval_sample, self._seed))
        cohort = clients.for_evaluation(ids, work.evaluation_batch)
        weights = [state[id_] for id_ in cohort.sizes]
        with tffrun.seeded(Draw.EVALUATION.seed(self._seed)):
            return self._personal.evaluate_all(weights, cohort.datasets)

    def weights(self, state: Any) -> Any:
        return state

    def frozen(self, state: Any) -> list[np.ndarray]:
        return self._work.weights.frozen(state[self._ids[0]])
