"""Takes a run from its last checkpoint to its last round, and writes its results."""

import dataclasses
import logging

import tensorflow as tf

from tffrun import errors
from tffrun.apps import progress
from tffrun.apps.training import checkpoints, model_file, reports, run_folder
from tffrun.apps.training.checkpoints import Row
from tffrun.apps.training.learner import Diverged, Learner

_log = logging.getLogger(__name__)


class Run:
    """Owns the state and the history, which always belong to the same round."""

    def __init__(self, learner: Learner, folder: run_folder.RunFolder) -> None:
        self._learner = learner
        self._settings = learner.settings
        self._folder = folder
        self._state = learner.first_state()
        self.history: list[Row] = []
        if checkpoint := checkpoints.latest(folder.checkpoints):
            self._state = tf.nest.pack_sequence_as(self._state, checkpoint.leaves)
            self.history = checkpoint.history
            _log.info("Resuming %s after round %d.", folder.path, len(self.history))
        self._saved = len(self.history)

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
        if self._settings.eval_clients:
            reports.write_clients(
                self._folder.path / "clients.csv",
                self._learner.evaluate_clients(self._state),
                self._learner.predictor.score,
            )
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
        with showing as bar, writing as add:
            for round_ in range(done + 1, settings.rounds + 1):
                last = round_ == settings.rounds
                state, row = learner.train(self._state, round_)
                if last or round_ % settings.eval_every == 0:
                    row |= learner.evaluate(state, round_)
                self._state, self.history = state, [*self.history, row]
                if last or round_ % settings.checkpoint_every == 0:
                    self._save()
                add(row)
                if (value := row.get(f"eval_{score}")) is not None:
                    bar.set_postfix_str(f"held-out {score} {value:.4g}", refresh=False)
                bar.update()

    def _save(self) -> None:
        if len(self.history) > self._saved:
            leaves = tf.nest.flatten(self._state)
            checkpoint = checkpoints.Checkpoint(leaves, self.history)
            checkpoints.save(self._folder.checkpoints, checkpoint)
            self._saved = len(self.history)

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
