"""Writes what a run leaves in its folder beside its metrics, and sums it up."""

import logging
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun.apps.training import plots
from tffrun.apps.training.client_work import ClientWork
from tffrun.apps.training.rounds import Run
from tffrun.modeling import export, loading, metric_names
from tffrun.modeling.scores import Sums
from tffrun.runs import model_file, run_folder
from tffrun.runs.csv_files import write_table

_log = logging.getLogger(__name__)


class Results:
    """Made before round 1, so that a model that cannot be saved is known of then."""

    def __init__(self, work: ClientWork) -> None:
        self._work, self._settings = work, work.settings
        self._first = work.weights.values()
        self._is_ours = loading.is_built_in(self._settings.model)
        self._saver = None
        if self._settings.algorithm != "local":
            saver = model_file.Saver(
                export.model_of(work.predictor), work.predictor.wired.network
            )
            self._saver = (
                saver if self._is_ours else saver.tried(work.predictor.example)
            )

    def withdraw(self, folder: run_folder.RunFolder, done: int) -> None:
        """The earlier model's reports would pass for those of the model to come."""
        report = folder.path / "clients.csv"
        if report.exists():
            kept = report.replace(report.with_stem(f"clients-round-{done}"))
            _log.info("The earlier %s is now %s.", report.name, kept.name)
        notice = folder.path / run_folder.UNFINISHED
        if done and not notice.exists():
            notice.write_text(
                f"This run went on after round {done} and has not ended, so any model "
                "here is from before that. Repeat the training command to finish it.\n"
            )
        for name in ("clients.png", "confusion.csv", run_folder.BUDGET_SPENT):
            (folder.path / name).unlink(missing_ok=True)

    def publish(self, folder: run_folder.RunFolder, run: Run, weights: Any) -> Any:
        """Returns the last round's model, if there is one for all clients."""
        plots.curves(folder.path / "curves.png", run.history, self._work.scoring.names)
        if run.reached.held_out is not None and "confusion" in run.reached.held_out:
            self._write_confusion(folder, run.reached.held_out)
        if run.early_end:
            (folder.path / run_folder.BUDGET_SPENT).write_text(f"{run.early_end}\n")
        notice = folder.path / run_folder.UNFINISHED
        if self._saver is None:
            notice.unlink(missing_ok=True)
            return None
        variables = self._work.weights
        if best := run.best[1]:
            variables.assign(tf.nest.pack_sequence_as(weights, best))
            self._saver.save(folder.path / "best.keras")
        variables.assign(weights)
        self._saver.save(folder.model)
        notice.unlink(missing_ok=True)
        example = self._work.predictor.example
        copy = None if self._is_ours else self._saver.copy(folder.model, example)
        if copy is None:
            return self._saver.model
        variables.assign(self._first)  # The user may hold on to that network.
        return copy

    def notes(self, run: Run) -> list[str]:
        """What helps to judge the last round's scores."""
        scoring, monitor, lines = self._work.scoring, run.monitor, []
        target = self._work.data.encoding.target
        if run.early_end:
            lines.append(run.early_end)
        if monitor.has_run_out:
            lines.append(
                f"Stopped early, after {self._settings.patience} evaluations without a "
                f"better {monitor.column}."
            )
        best, kept = run.best
        if best and monitor.column:
            line = (
                f"Round {best['round']} was the best, with "
                f"{metric_names.title(monitor.column)} {best[monitor.column]:.4g}."
            )
            is_saved = kept and self._saver and self._saver.is_writable
            lines.append(f"{line} It is in best.keras." if is_saved else line)
        elif monitor.column:
            lines.append(f"No round has {monitor.column}, so none is kept as the best.")
        sums = run.reached.held_out
        if sums and sums["labels"] and (baseline := scoring.baseline(sums)) is not None:
            guess = "commonest class" if target.classes else "mean"
            lines.append(
                f"Always guessing the {guess} gives held-out {scoring.score} "
                f"{baseline:.4g}."
            )
        needs_positive = {"precision", "recall", "f1", "pr_auc"} & set(scoring.asked)
        if needs_positive and scoring.positive is not None:
            lines.append(
                f"The positive class is {(target.classes or [])[scoring.positive]!r}."
            )
        if sums and self._work.data.is_censored and not self._settings.eval_data:
            lines += _of_censoring(sums)
        if self._saver is None:
            lines.append(
                "Each client has a model of its own, so there is no model.keras."
            )
        return lines

    def _write_confusion(self, folder: run_folder.RunFolder, sums: Sums) -> None:
        target = self._work.data.encoding.target
        classes = target.classes or []
        counts = np.asarray(sums["confusion"]).round().astype(int)
        if target.task == "tags":
            columns = [
                "tag",
                "true_negatives",
                "false_positives",
                "false_negatives",
                "true_positives",
            ]
            blocks = counts.reshape(len(classes), 2, len(classes), 2)
            table = [blocks[at, :, at].ravel() for at in range(len(classes))]
        else:
            columns = ["actual", *(f"predicted_{label}" for label in classes)]
            table = list(counts.reshape(len(classes), -1))
        rows = (
            dict(zip(columns, [label, *row.tolist()], strict=True))
            for label, row in zip(classes, table, strict=True)
        )
        write_table(folder.path / "confusion.csv", columns, rows)


def _of_censoring(sums: Sums) -> list[str]:
    lines = []
    if off := int(sums.get("rounding", 0)):
        lines.append(
            f"Sites have rounded small counts, so each in confusion.csv can be off by "
            f"up to {off}. Precision, recall, F1 and the score of guessing are then "
            "rough too. Each site has its own unrounded ones."
        )
    if "ranks" in sums and (left_out := _unranked(sums)):
        lines.append(
            f"The AUC leaves out {left_out} held-out records, as a site with fewer "
            "than --min_count of a class tells no scores for it. A larger "
            "--eval_fraction may mend that."
        )
    return lines


def _unranked(sums: Sums) -> int:
    """Returns the most that any class lacks. With tags, the labels are of all tags."""
    ranked = np.sum(sums["ranks"], (1, 2))
    tags = len(ranked) if np.shape(sums["by_class"])[1] == 2 * len(ranked) else 1
    return max(round(float(sums["labels"]) / tags - ranked.min()), 0)
