"""Predicting from end to end: the run's files, the records, the table."""

import contextlib
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tffrun import errors
from tffrun.apps.predicting import reading, trained
from tffrun.apps.training import rules
from tffrun.apps.training.flags import Location
from tffrun.apps.training.settings import Settings
from tffrun.launch import startup
from tffrun.launch.progress import reporting


@dataclasses.dataclass(frozen=True)
class Result:
    """Predictions that were written. Printing it gives a summary.

    Attributes:
        out: The CSV file.
        rows: How many it has, which is one for each record.
        metrics: By names such as `accuracy`. It is empty without labels.
        unseen: For each column, how many records had a category or a label that the
            model does not know.
    """

    out: Path
    rows: int
    metrics: dict[str, float]
    unseen: dict[str, int]
    _notes: Sequence[str] = dataclasses.field(default=(), repr=False)

    def __str__(self) -> str:
        return "\n".join([*self._notes, f"Wrote {self.rows} rows to {self.out}"])


def predict(
    run: Location,
    data: Any,
    out: Location,
    *,
    keep_columns: Sequence[str] = (),
    metrics: Sequence[str] = (),
    best: bool = False,
    model: Any = None,
    ignore_columns: Sequence[str] = (),
    column_names: Sequence[str] = (),
    rename_columns: Sequence[str] | Mapping[str, str] = (),
    missing_values: Sequence[str | float] = (),
    layout: str | None = None,
    latest_year: int | None = None,
    decimal: str | None = None,
    date_format: str | None = None,
    image_size: int | None = None,
    progress: bool = True,
) -> Result:
    """Does what `tffrun-predict` does. The keywords are its flags.

    Args:
        run: The folder of a run or of a search.
        data: The records, in any form that `tffrun.train` takes but workers.
        out: The CSV file to write.
        progress: Whether to show a progress bar.

    Raises:
        tffrun.Error: For a bad folder, setting or record. `out` is then as it was.
    """
    for name, rule, value in [
        ("RUN", rules.PATH, run),
        ("--out", rules.PATH, out),
        ("--keep_columns", rules.NAMES, keep_columns),
    ]:
        if not rule.accepts(value):
            raise errors.Error(f"{name} must be {rule.expected}, not {value!r}.")
    if isinstance(data, str) and data == "workers":
        raise errors.Error("--data cannot be workers. Predict on each worker's host.")
    overriding: dict[str, Any] = {
        "decimal": decimal,
        "date_format": date_format,
        "image_size": image_size,
        "latest_year": latest_year,
        "column_names": column_names,
    }
    adding: dict[str, Any] = {
        "ignore_columns": ignore_columns,
        "rename_columns": rename_columns,
        "missing_values": missing_values,
    }
    others: dict[str, Any] = {
        "metrics": metrics,
        "model": "2nn" if model is None else model,
    }
    given = Settings(data=data, layout=layout, **others, **overriding, **adding)
    found = trained.read(Path(run).expanduser(), best)
    path = Path(out).expanduser()
    trained.refuse_as_out(path, given.data, found)
    settings: dict[str, Any] = {**found.record.settings, "layout": layout}
    settings |= {name: getattr(given, name) or settings[name] for name in overriding}
    settings |= {name: [*getattr(given, name), *settings[name]] for name in adding}
    record = dataclasses.replace(found.record, settings=settings)
    reader = reading.Reader(record, given.data, keep_columns)
    with contextlib.closing(reader.chunks()) as chunks:
        with reporting("Reading the data", enabled=progress):
            first = next(chunks)
        with reporting("Loading TensorFlow", enabled=progress), startup.without_noise():
            startup.import_tensorflow()
        from tffrun.apps.predicting import writing

        with reporting("Loading the model", enabled=progress):
            code = None if model is None else given.model
            table = writing.Table(found, code, given.metric_names, reader, first[0])
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            table.write(path, itertools.chain([first], chunks), progress)
        except OSError as error:
            reason, at = error.strerror or error, error.filename or path
            raise errors.Error(f"Cannot write {path}: {reason} ({at}).") from None
    unseen = dict(table.unfamiliar.unseen)
    return Result(path, table.rows, table.metrics, unseen, table.notes)
