"""Takes records through the model into a file, and says what it met on the way."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tffrun.apps.predicting import layout
from tffrun.apps.predicting.reading import Reader
from tffrun.apps.predicting.scoring import Scorer
from tffrun.apps.predicting.trained import Trained
from tffrun.apps.predicting.unfamiliar import Unfamiliar
from tffrun.launch.progress import bar
from tffrun.records.records import Columns, Records, listing
from tffrun.runs import restoring
from tffrun.runs.csv_files import write_table

_log = logging.getLogger(__name__)

_Chunks = Iterable[tuple[Records, Columns]]


class Table:
    """One file of predictions. `write` fills the attributes.

    Attributes:
        notes: Lines for the summary.
    """

    def __init__(
        self,
        run: Trained,
        model: Any,
        asked: Sequence[str],
        reader: Reader,
        first: Records,
    ) -> None:
        wants_loss = all(name in first.arrays for name in reader.label)
        predictor = restoring.trained(
            run.record, run.model, model, wants_loss=wants_loss
        )
        has_loss = predictor.own.loss_owner or predictor.loss
        self._lacks_loss = restoring.has_own_loss(run.record) and not has_loss
        self._predicted = layout.predicted(predictor.encoding)
        self._reader, self._asked = reader, asked
        self._scorer = Scorer(predictor, list(dict.fromkeys([*run.metrics, *asked])))
        self._encoding, self._target = predictor.encoding, predictor.encoding.target
        self.unfamiliar = Unfamiliar(predictor.encoding)
        self._lacking: list[str] = []  # The columns that the metrics would need.
        self.rows = self._blank = 0
        self.metrics: dict[str, float] = {}
        self.notes: list[str] = []

    def write(self, out: Path, chunks: _Chunks, progress: bool) -> None:
        header = layout.header(self._predicted, self._reader.kept)
        with bar(enabled=progress, unit=" records") as shown:
            write_table(out, header, self._rows(chunks, shown.update))
        self.unfamiliar.warn()
        if self._blank:
            _log.warning(
                "%d records have no prediction: their text or sequence is empty, or "
                "the model's output is not finite.",
                self._blank,
            )
        self._sum_up()

    def _rows(self, chunks: _Chunks, advance: Callable[[int], Any]) -> Iterator[dict]:
        for records, kept in chunks:
            features, done = records.columns(self._encoding.columns), 0
            self._encoding.check(features)
            self.unfamiliar.add_features(features)
            for values in self._scorer.predict(features, self._labels(records)):
                count = len(values)
                columns = layout.columns(self._predicted, values)
                for name, cells in kept.items():
                    columns[name] = layout.as_written(cells[done : done + count])
                for row in zip(*columns.values(), strict=True):
                    yield dict(zip(columns, row, strict=True))
                is_blank = (~np.isfinite(values)).reshape(count, -1).all(1)
                self._blank += int(is_blank.sum())
                done += count
                advance(count)
            self.rows += done

    def _labels(self, records: Records) -> Columns | None:
        target = self._target
        needed = filter(None, [*self._reader.label, target.padded_by])
        self._lacking = [name for name in needed if name not in records.arrays]
        if target.task in ("next_token", "reconstruction") or self._lacking:
            return None
        given = self._reader.labels(records)
        padding = records.columns(filter(None, [target.padded_by]))
        y, unknown = self._scorer.labels(padding | {target.label: given})
        if target.one_hot:
            rows = given[unknown].tolist()
            unseen = np.array([str(row).encode() for row in rows], object)
        else:  # A label is named as it is written, unless several columns make it.
            is_column = target.label in records.arrays
            unseen = (records[target.label] if is_column else given)[unknown].ravel()
        self.unfamiliar.add_unseen(target.label, unseen)
        return y

    def _sum_up(self) -> None:
        scoring, sums, target = self._scorer.metrics, self._scorer.sums, self._target
        if self._lacks_loss and not self._lacking:
            _log.warning(
                "The loss and the model's own metrics are left out. They need the code "
                "that compiled the model, as --model."
            )
            if target.heads:
                return
        if not sums.get("labels"):
            lacking = listing(self._lacking)
            cause = f"column {lacking}" if lacking else "known label"
            say = _log.warning if self._asked else _log.info
            say("There are no metrics, since the data has no %s.", cause)
            return
        report = scoring.report(sums, "eval")
        self.metrics = {name.removeprefix("eval_"): v for name, v in report.items()}
        if self._lacks_loss:
            del self.metrics["loss"]
        if undefined := [name for name in scoring.asked if name not in self.metrics]:
            _log.warning("These labels do not define %s.", listing(undefined))
        if (baseline := scoring.baseline(sums)) is not None:
            guess = "commonest class" if target.classes else "mean"
            self.notes.append(
                f"Always guessing the {guess} gives {scoring.score} {baseline:.4g}."
            )
        if scoring.positive is not None and scoring.asked:
            positive = (target.classes or [])[scoring.positive]
            self.notes.append(f"The positive class is {positive!r}.")
        figures = ", ".join(f"{name} {v:.4g}" for name, v in self.metrics.items())
        scored = "values" if target.task == "reconstruction" else "labels"
        self.notes.append(f"Over {sums['labels']:.0f} {scored}: {figures}.")
