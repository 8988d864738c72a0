"""Takes records through the model into a file, and says what it met on the way."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tffrun import errors
from tffrun.apps.data.records import Columns, Records, column_name, listing
from tffrun.apps.predicting import labels, layout, reading, restoring
from tffrun.apps.predicting.scoring import Scorer
from tffrun.apps.predicting.trained import Trained
from tffrun.apps.progress import bar, reporting
from tffrun.apps.tabular import write_table
from tffrun.apps.training import user_code
from tffrun.apps.training.encoding.encoding import Encoding

_log = logging.getLogger(__name__)


class Table:
    """One file of predictions. `write` fills the attributes.

    Attributes:
        notes: Lines for the summary.
    """

    def __init__(self, run: Trained, data: Any) -> None:
        self._run, self._data, self._where = run, data, user_code.describe(data)
        try:
            self._encoding = Encoding.from_json(run.encoding)
        except (LookupError, TypeError) as error:
            raise errors.Error(
                f"{run.model.with_name('encoding.json')} is damaged. "
                + errors.describe(error)
            ) from None
        self._target = self._encoding.target
        self._strangers = reading.Strangers()
        self.rows = self._blank = 0
        self.metrics: dict[str, float] = {}
        self.notes: list[str] = []

    @property
    def unseen(self) -> dict[str, int]:
        return dict(self._strangers.counts)

    def write(
        self,
        out: Path,
        kept: Sequence[str],
        asked: Sequence[str],
        model: Any,
        progress: bool,
    ) -> None:
        run, encoding = self._run, self._encoding
        header = layout.header(self._target, kept)
        options = reading.options(encoding, run.settings, self._data, kept)
        with contextlib.closing(reading.chunks(self._data, options)) as chunks:
            with reporting("Reading the data", enabled=progress):
                first = next(chunks)
            reading.features(first, encoding, self._where)
            with reporting("Loading the model", enabled=progress):
                predictor = restoring.restore(run, encoding, model)
            scorer = Scorer(predictor, list(dict.fromkeys([*run.metrics, *asked])))
            with bar(enabled=progress, unit=" records") as shown:
                every = itertools.chain([first], chunks)
                write_table(out, header, self._rows(every, scorer, kept, shown.update))
        self._warn()
        self._sum_up(scorer, first, asked)

    def _rows(
        self,
        chunks: Iterable[Records],
        scorer: Scorer,
        kept: Sequence[str],
        advance: Callable[[int], Any],
    ) -> Iterator[dict[str, Any]]:
        for records in chunks:
            features = reading.features(records, self._encoding, self._where)
            self._strangers.add_categories(features, self._encoding)
            done = 0
            for values in scorer.predict(features, self._labels(records, scorer)):
                count = len(values)
                columns = layout.columns(self._target, values)
                for name in kept:
                    cells = records.written[column_name(name)][done : done + count]
                    columns[name] = layout.as_written(cells)
                for row in zip(*columns.values(), strict=True):
                    yield dict(zip(columns, row, strict=True))
                is_blank = (~np.isfinite(values)).reshape(count, -1).all(1)
                self._blank += int(is_blank.sum())
                done += count
                advance(count)
            self.rows += done

    def _labels(self, records: Records, scorer: Scorer) -> np.ndarray | None:
        target = self._target
        if target.task == "next_token" or self._lacking(records):
            return None
        given = labels.of(records.columns, target, self._where)
        columns: Columns = records.columns | {target.label: given}
        y, unknown = scorer.labels(columns)
        if target.one_hot:
            given = np.array([str(row) for row in given[unknown].tolist()], object)
        else:
            given = records.columns.get(target.label, given)[unknown]
        self._strangers.add(target.label, given)
        return y

    def _lacking(self, records: Records) -> list[str]:
        """The columns that the metrics would need."""
        needed = [*labels.columns(self._target), self._target.padded_by]
        return [name for name in needed if name and name not in records.columns]

    def _warn(self) -> None:
        for name, count in self.unseen.items():
            message = (
                "Column %r has %d labels that the model does not know, such as %s. "
                "They count in no metric."
                if name == self._target.label
                else "Column %r has an unseen category in %d records, such as %s. It "
                "counts as an empty cell."
            )
            _log.warning(message, name, count, self._strangers.examples(name))
        if self._blank:
            _log.warning(
                "%d records have no prediction: their text or sequence is empty, or "
                "the model's output is not finite.",
                self._blank,
            )

    def _sum_up(self, scorer: Scorer, first: Records, asked: Sequence[str]) -> None:
        scoring, sums, target = scorer.metrics, scorer.sums, self._target
        if not sums.get("labels"):
            lacking = self._lacking(first)
            cause = f"column {listing(lacking)}" if lacking else "known label"
            say = _log.warning if asked else _log.info
            say("There are no metrics, since %s has no %s.", self._where, cause)
            return
        report = scoring.report(sums, "eval")
        self.metrics = {name.removeprefix("eval_"): v for name, v in report.items()}
        if self._run.settings.get("loss") and not scoring.objective.choice:
            del self.metrics["loss"]
            _log.warning(
                "The loss is left out. It needs the compiled model as --model."
            )
        if undefined := [name for name in scoring.asked if name not in self.metrics]:
            _log.warning("These labels do not define %s.", listing(undefined))
        guess = "commonest class" if target.classes else "mean"
        self.notes.append(
            f"Always guessing the {guess} gives {scoring.score} "
            f"{scoring.baseline(sums):.4g}."
        )
        if scoring.positive is not None and scoring.asked:
            positive = (target.classes or [])[scoring.positive]
            self.notes.append(f"The positive class is {positive!r}.")
        figures = ", ".join(f"{name} {v:.4g}" for name, v in self.metrics.items())
        self.notes.append(f"Over {sums['labels']:.0f} labels: {figures}.")
