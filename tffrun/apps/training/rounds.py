"""Takes a run from its last checkpoint to its last round."""

import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun import errors
from tffrun.apps.training import prefetch, reports
from tffrun.apps.training.client_work import ClientWork
from tffrun.apps.training.federation import Cohort, Federation
from tffrun.apps.training.learner import Diverged, Learner
from tffrun.apps.training.monitoring import Monitor
from tffrun.apps.training.profile import Profile
from tffrun.launch import progress
from tffrun.modeling import metric_names, user_code
from tffrun.modeling.scores import Sums
from tffrun.privacy.ledger import OverBudget
from tffrun.runs import checkpoints, run_folder
from tffrun.runs.checkpoints import Row
from tffrun.runs.csv_files import write_table
from tffrun.runs.seen_clients import SeenClients
from tffrun.runs.seen_sites import SeenSites

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Reached:
    """Where a run is. One assignment moves it on, so Ctrl-C cannot leave it halfway.

    Attributes:
        best: The leaves of the weights that were best by --monitor.
        held_out: The sums of evaluating `state`, if this process has done that.
    """

    rounds: int
    state: Any
    best: list[np.ndarray]
    held_out: Sums | None = None


class Run:
    """Owns the state and the history.

    Args:
        seen: What notes the clients or the sites that take part, if anything does.
        timings: `Cluster.timings`, if the rounds are to be split up in `profile`.
    """

    def __init__(
        self,
        work: ClientWork,
        learner: Learner,
        folder: run_folder.RunFolder,
        profile: Profile,
        seen: SeenClients | SeenSites | None,
        timings: Callable[[], list] = list,
    ) -> None:
        self._work, self._learner, self._settings = work, learner, work.settings
        self._folder, self._profile, self._timings = folder, profile, timings
        self._checkpoints, self._seen = checkpoints.Series(folder.checkpoints), seen
        self.history: list[Row] = []
        self.early_end = ""  # Says so if the privacy budget has run out.
        if checkpoint := self._checkpoints.latest():
            self.history = checkpoint.history
            best = checkpoint.best if self._settings.monitored else []
            self.reached = Reached(
                len(self.history), learner.restored(checkpoint.leaves), best
            )
            _log.info("Resuming %s after round %d.", folder.path, len(self.history))
        else:
            self.reached = Reached(0, learner.first_state(), [])
        self._saved = len(self.history)
        self.monitor = self._monitor()

    @property
    def remaining(self) -> range:
        last = (
            self.reached.rounds if self.monitor.has_run_out else self._settings.rounds
        )
        return range(self.reached.rounds + 1, last + 1)

    @property
    def best(self) -> tuple[Row | None, list[np.ndarray]]:
        """The best round's row, and its weights' leaves if they were kept."""
        row = self.monitor.best_with(self.history[-1])
        is_last = row is self.history[-1]
        return row, self._leaves(self.reached.state) if is_last else self.reached.best

    def finish(
        self, shows_progress: bool, on_round: Callable[[Row], Any] | None
    ) -> None:
        """Trains the remaining rounds. However that ends, what is done is saved."""
        try:
            self._train(shows_progress, on_round)
        except (OSError, tf.errors.OpError):  # The disk may be what has failed.
            raise
        except BaseException as error:
            self._save()
            self.monitor = self._monitor()
            if not isinstance(error, Diverged):
                raise
            advice = "Try a lower --client_lr or --server_lr."
            if any(
                each.form == "raw" for each in self._work.data.encoding.inputs.values()
            ):
                advice += " The model gets raw values, which --scaling=standard scales."
            if user_code.is_function(self._settings.algorithm):
                advice += " An algorithm must assign the non-trainable variables too."
            raise Diverged(f"{error} {self._folder.last_good()} {advice}") from None

    def _monitor(self) -> Monitor:
        settings = self._settings
        return Monitor(
            settings.monitored, settings.patience, settings.eval_every, self.history
        )

    def _train(
        self, shows_progress: bool, on_round: Callable[[Row], Any] | None
    ) -> None:
        settings, remaining = self._settings, self.remaining
        if not remaining:  # For the summary, and in case that round had no evaluation.
            self._evaluate_last()
        columns = reports.metric_columns(self._work, self.history)
        shown = settings.monitored or f"eval_{self._work.scoring.score}"
        showing = progress.bar(
            total=settings.rounds,
            initial=len(self.history),
            unit="round",
            enabled=shows_progress,
        )
        writing = reports.live_metrics(self._folder.path, columns, self.history)
        reading = prefetch.mapping(self._work.data.for_training, remaining)
        with showing as bar, writing as add, reading as cohorts:
            for round_ in remaining:
                try:
                    row = self._advance(round_, cohorts)
                except OverBudget as over:
                    return self._stop_within_budget(round_, over)
                try:
                    is_stopped = _stops(on_round, row) or self.monitor.has_run_out
                    if is_stopped and self.reached.held_out is None:
                        self._evaluate_last()
                finally:
                    add(row)
                if (
                    is_stopped
                    or round_ == settings.rounds
                    or not round_ % settings.checkpoint_every
                ):
                    with self._profile.stage("checkpoints and metrics"):
                        self._save()
                if shown in row:
                    bar.set_postfix_str(
                        f"{metric_names.title(shown)} {row[shown]:.4g}", refresh=False
                    )
                bar.update()
                if is_stopped:
                    break

    def _stop_within_budget(self, round_: int, over: OverBudget) -> None:
        if not self.history:
            raise errors.Error(
                f"In round 1, {over}. Raise --dp_epsilon, or use another --out."
            )
        self.early_end = f"Stopped before round {round_}, in which {over}."
        if self.reached.held_out is None:
            self._evaluate_last()
        self._save()
        columns = reports.metric_columns(self._work, self.history)
        write_table(self._folder.path / "metrics.csv", columns, self.history)

    def _advance(self, round_: int, cohorts: Iterator[Cohort]) -> Row:
        start = time.perf_counter()
        with self._profile.stage("waiting for clients' records"):
            cohort = next(cohorts)
        with self._profile.stage("rounds"):
            train = functools.partial(self._learner.train, self.reached.state, round_)
            (state, row), sites = self._work.data.train_round(round_, cohort, train)
        row |= sites
        if not self._settings.samples_in_secret:  # The time would tell of the sample.
            row["seconds"] = round(time.perf_counter() - start, 4)
        for timing in self._timings()[-1:]:
            self._profile.add_round(timing)
        sums, best = None, self.reached.best
        if round_ == self._settings.rounds or round_ % self._settings.eval_every == 0:
            sums = self._evaluate(state, row)
        if self.monitor.improves(row):
            best = self._leaves(state)
        self.history.append(row)
        self.reached = Reached(round_, state, best, sums)
        return row

    def _evaluate_last(self) -> None:
        if "eval_loss" in self.history[-1] and not self._work.data.may_score_again:
            return
        sums = self._evaluate(self.reached.state, self.history[-1])
        self.reached = dataclasses.replace(self.reached, held_out=sums)

    def _evaluate(self, state: Any, row: Row) -> Sums | None:
        """Adds the held-out metrics that `row` lacks, if anything is held out."""

        def evaluate(data: Federation) -> Sums | None:
            return self._learner.evaluate(state, data) if data.held_out.ids else None

        if not (self._work.data.held_out.ids or self._work.data.is_censored):
            return None
        again = self._profile.has("the first evaluation")
        with self._profile.stage("evaluating" if again else "the first evaluation"):
            sums, sites = self._work.data.evaluate_round(row["round"], evaluate)
        if sums is None:
            return None
        if not (math.isfinite(sums["loss"]) or self._settings.robust):
            raise Diverged(
                f"The held-out loss is NaN or infinite in round {row['round']}."
            )
        scores = self._work.scoring.report(sums, "eval")
        scores = {name: value for name, value in scores.items() if math.isfinite(value)}
        row |= {n: v for n, v in (scores | sites).items() if n not in row}
        return sums

    def _leaves(self, state: Any) -> list[np.ndarray]:
        weights = self._learner.weights(state)
        return [] if isinstance(weights, dict) else tf.nest.flatten(weights)

    def _save(self) -> None:
        reached = self.reached
        del self.history[reached.rounds :]
        if reached.rounds > self._saved:
            leaves = tf.nest.flatten(reached.state)
            checkpoint = checkpoints.Checkpoint(leaves, self.history, reached.best)
            if self._seen:  # First, so that no checkpoint has more than it knows of.
                self._folder.checkpoints.mkdir(exist_ok=True)
                self._seen.save(self._folder.checkpoints, is_first=not self._saved)
            self._checkpoints.save(checkpoint, self._learner.frozen(reached.state))
            self._saved = reached.rounds


def _stops(on_round: Callable[[Row], Any] | None, row: Row) -> bool:
    """Only True stops a run, and not a count such as a file's `write` returns."""
    try:
        answer = on_round(dict(row)) if on_round else None
    except StopIteration:
        return True
    return isinstance(answer, bool | np.bool_) and bool(answer)
