"""Takes a run from its last checkpoint to its last round, and writes its results."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tffrun import errors
from tffrun.apps import progress
from tffrun.apps.training import (
    ahead,
    checkpoints,
    client_scores,
    model_file,
    reports,
    run_folder,
)
from tffrun.apps.training.checkpoints import Row
from tffrun.apps.training.federation import Cohort
from tffrun.apps.training.learner import Diverged, Learner
from tffrun.apps.training.profile import Profile

_log = logging.getLogger(__name__)


class Run:
    """Owns the state and the history.

    Args:
        timings: `Cluster.timings`, if the rounds are to be split up in `profile`.
    """

    def __init__(
        self,
        learner: Learner,
        folder: run_folder.RunFolder,
        profile: Profile,
        timings: Callable[[], list] = list,
    ) -> None:
        self._learner = learner
        self._settings = learner.settings
        self._folder = folder
        self._profile, self._timings = profile, timings
        self._checkpoints = checkpoints.Series(folder.checkpoints)
        state = learner.first_state()
        self.history: list[Row] = []
        if checkpoint := self._checkpoints.latest():
            state = tf.nest.pack_sequence_as(state, checkpoint.leaves)
            self.history = checkpoint.history
            _log.info("Resuming %s after round %d.", folder.path, len(self.history))
        self._saved = len(self.history)
        # One assignment moves both on, so Ctrl-C cannot come between them.
        self._reached = len(self.history), state

    @property
    def _state(self) -> Any:
        return self._reached[1]

    def finish(self, shows_progress: bool) -> tf.keras.Model:
        """Trains the remaining rounds. Returns the model, as it is saved."""
        if len(self.history) < self._settings.rounds:
            self._withdraw_client_report()
        try:
            self._train(shows_progress)
        except Diverged as error:
            self._save()
            if self.history:
                self._publish()
            raise Diverged(
                f"{error} {run_folder.last_good(self._folder)} Try a lower --client_lr "
                "or --server_lr."
            ) from None
        except (errors.Error, KeyboardInterrupt):
            self._save()
            raise
        try:
            if self._settings.eval_clients:
                with self._profile.stage("evaluating each client"):
                    self._report_clients(shows_progress)
        except (errors.Error, KeyboardInterrupt):
            self._publish()
            raise
        # Last, because Keras refuses to call a model that is older than TFF's traces.
        with self._profile.stage("writing the model and the plot"):
            return self._publish()

    def _train(self, shows_progress: bool) -> None:
        settings, learner = self._settings, self._learner
        done = len(self.history)
        if done == settings.rounds and "eval_loss" not in self.history[-1]:
            self.history[-1] |= learner.evaluate(self._state, done)
        score = learner.predictor.score
        columns = reports.metric_columns(score, private=bool(learner.budget))
        showing = progress.bar(
            total=settings.rounds, initial=done, unit="round", enabled=shows_progress
        )
        writing = reports.live_metrics(self._folder.path, columns, self.history)
        remaining = range(done + 1, settings.rounds + 1)
        reading = ahead.mapping(learner.federation.for_training, remaining)
        with showing as bar, writing as add, reading as cohorts:
            for round_ in remaining:
                row = self._advance(round_, cohorts)
                with self._profile.stage("checkpoints and metrics"):
                    if (
                        round_ == settings.rounds
                        or not round_ % settings.checkpoint_every
                    ):
                        self._save()
                    add(row)
                if (value := row.get(f"eval_{score}")) is not None:
                    bar.set_postfix_str(f"held-out {score} {value:.4g}", refresh=False)
                bar.update()

    def _advance(self, round_: int, cohorts: Iterator[Cohort]) -> Row:
        start = time.perf_counter()
        with self._profile.stage("waiting for clients' records"):
            cohort = next(cohorts)
        with self._profile.stage("rounds"):
            state, row = self._learner.train(self._state, round_, cohort)
        row["seconds"] = round(time.perf_counter() - start, 4)
        for timing in self._timings()[-1:]:
            self._profile.add_round(timing)
        if round_ == self._settings.rounds or round_ % self._settings.eval_every == 0:
            again = self._profile.has("the first evaluation")
            with self._profile.stage("evaluating" if again else "the first evaluation"):
                row |= self._learner.evaluate(state, round_)
        self.history.append(row)
        self._reached = round_, state
        return row

    def _save(self) -> None:
        rounds, state = self._reached
        del self.history[rounds:]
        if rounds > self._saved:
            leaves = tf.nest.flatten(state)
            self._checkpoints.save(checkpoints.Checkpoint(leaves, self.history))
            self._saved = rounds

    def _report_clients(self, shows_progress: bool) -> None:
        weights, score = self._state.global_model_weights, self._learner.predictor.score
        rows = client_scores.rows(self._learner, weights, shows_progress)
        with contextlib.closing(rows):
            reports.write_clients(self._folder.path / "clients.csv", rows, score)

    def _withdraw_client_report(self) -> None:
        """It would pass for the evaluation of the model to come."""
        report = self._folder.path / "clients.csv"
        if report.exists():
            kept = report.replace(report.with_stem(f"clients-round-{self._saved}"))
            _log.info("The earlier %s is now %s.", report.name, kept.name)

    def _publish(self) -> tf.keras.Model:
        predictor = self._learner.predictor
        model = predictor.export(self._state.global_model_weights)
        self._folder.write_json("encoding.json", dataclasses.asdict(predictor.encoding))
        model_file.save(model, self._folder.model)
        reports.plot(self._folder.path / "curves.png", self.history, predictor.score)
        return model
