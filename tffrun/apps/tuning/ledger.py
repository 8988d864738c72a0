"""Who has which trial, and what came of it."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Iterator, Mapping

from keras_tuner.engine.trial import Trial, TrialStatus

from tffrun.apps.tuning import reports, result
from tffrun.apps.tuning.folder import Record, SearchFolder
from tffrun.apps.tuning.oracles import Oracle
from tffrun.apps.tuning.search import Search, summary

_log = logging.getLogger(__name__)


class Dismissed(Exception):
    """The caller has no part in the search any more."""


class Ledger:
    """Stands in for the oracle behind KerasTuner's servicer, and records each change.

    Any thread may use it. A change that fails ends the search, and `wait` raises why.
    """

    def __init__(
        self, search: Search, oracle: Oracle, folder: SearchFolder, record: Record
    ) -> None:
        self.record = record
        self._oracle = oracle
        self._folder = folder
        self._reports = reports.Reports(search, folder)
        self._changed = threading.Condition()
        self._present: set[str] = set()
        self._orphaned: set[str] = set()  # Trials that have lost a tuner.
        self._failure: Exception | None = None
        self._closed = False
        if record.oracle:
            oracle.restore(record.oracle)
            ended = len(oracle.end_order)
            _log.info("Resuming %s, where %d trials have ended.", folder.path, ended)
        self._save(record.finished)

    @property
    def attended(self) -> bool:
        return bool(self._present)

    def wait(self, timeout: float) -> bool:
        """Says whether the search has finished."""
        with self._changed:
            self._changed.wait_for(
                lambda: self.record.finished or self._closed, timeout
            )
            if self._failure:
                raise self._failure
            return self.record.finished

    def close(self) -> None:
        """Stops all changes. Running trials stay so, for the next chief to resume."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def arrive(self, tuner: str) -> None:
        with self._changing():
            self._present.add(tuner)

    def leave(self, tuner: str) -> None:
        """Its trial gets one more tuner, since the host may have been at fault."""
        with contextlib.suppress(Dismissed), self._changing():
            self._present.discard(tuner)
            if not (trial := self._oracle.ongoing_trials.get(tuner)):
                return
            if trial.trial_id in self._orphaned:
                trial.status = TrialStatus.FAILED
                trial.message = "Two tuners in turn died or went silent on it."
                self._end(trial)
            else:
                _log.warning("Lost the tuner of trial %d, %s.", _number(trial), tuner)
                self._orphaned.add(trial.trial_id)
                self._oracle.requeue(tuner)

    def create_trial(self, tuner: str) -> Trial:
        """Waits for work. No tuner is sent home while a trial may yet need one."""
        with self._changing():
            while tuner in self._present and not self._closed:
                if self.record.finished:
                    return Trial(self._oracle.get_space(), status=TrialStatus.STOPPED)
                trial = self._oracle.create_trial(tuner)
                if trial.status == TrialStatus.RUNNING:
                    self._save()
                    return trial
                if self._oracle.ongoing_trials:
                    self._changed.wait()
                else:
                    if shortfall := self._oracle.shortfall():
                        _log.warning("%s", shortfall)
                    self._save(finished=True)
            raise Dismissed

    def update_trial(
        self, trial_id: str, metrics: Mapping[str, float], step: int
    ) -> Trial:
        with self._changing():
            self._holder(trial_id)
            return self._oracle.update_trial(trial_id, metrics, step)

    def end_trial(self, trial: Trial) -> None:
        """An `INVALID` trial is one that its tuner had no means to run."""
        with self._changing():
            tuner = self._holder(trial.trial_id)
            if trial.status == TrialStatus.INVALID:
                self._oracle.requeue(tuner)
            else:
                self._end(trial)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._changed:
            if self._closed:
                raise Dismissed
            try:
                yield
            except Dismissed:
                raise
            except Exception as failure:
                self._failure, self._closed = failure, True
                raise Dismissed from failure
            finally:
                self._changed.notify_all()

    def _holder(self, trial_id: str) -> str:
        for tuner, trial in self._oracle.ongoing_trials.items():
            if trial.trial_id == trial_id:
                return tuner
        raise Dismissed

    def _end(self, trial: Trial) -> None:
        self._oracle.end_trial(trial)
        self._save()
        trial = self._oracle.get_trial(trial.trial_id)
        if trial.status == TrialStatus.COMPLETED:
            name = self._oracle.objective.name
            outcome = f"{name} {result.score_text(reports.measured(trial, name), name)}"
        else:
            outcome = f"failed. {trial.message}"
        values = summary(reports.chosen(trial))
        _log.info("Trial %d (%s): %s", _number(trial), values, outcome)

    def _save(self, finished: bool = False) -> None:
        with self._folder.writing():
            record = dataclasses.replace(
                self.record,
                finished=finished,
                ranking=self._reports.write(self._oracle),
                oracle=self._oracle.snapshot(),
            )
            self._folder.write(record)
        self.record = record


def _number(trial: Trial) -> int:
    return int(trial.trial_id)
