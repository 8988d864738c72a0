"""Writes a trained model's prediction for each record, and scores any labels.

Usage: tffrun-predict RUN --data=FILE --out=FILE.csv

RUN is the folder of a run, or of a search for its best trial. No worker is needed.

  tffrun-predict runs/visits --data=new.csv --keep_columns=patient --out=risks.csv
"""

from collections.abc import Callable
from typing import Any

from absl import flags

from tffrun import errors
from tffrun.commands import entry

_TEXT, _LIST = flags.DEFINE_string, flags.DEFINE_list
_FLAGS: list[tuple[Callable, str, str]] = [
    (_TEXT, "data", "The records, in any form that tffrun-train takes but workers."),
    (_TEXT, "out", "The CSV file to write. An earlier one is replaced."),
    (_LIST, "keep_columns", "Columns of the data to copy beside the predictions."),
    (
        _LIST,
        "metrics",
        "Metrics beyond the run's: auc, pr_auc, precision, recall, f1, "
        "balanced_accuracy, top5, rmse or r2.",
    ),
    (flags.DEFINE_bool, "best", "Use best.keras, and not the last round's model."),
    (
        _TEXT,
        "model",
        "module:function for a network that Keras cannot load without its code. By "
        "default the run's --model.",
    ),
    (_LIST, "ignore_columns", "More columns to leave unread, such as the label."),
    (
        _LIST,
        "column_names",
        "The header of a table that has none. By default the run's.",
    ),
    (_LIST, "rename_columns", "Other names for columns, as OLD:NEW, beside the run's."),
    (_LIST, "missing_values", "Codes for no value, beside the run's."),
    (_TEXT, "layout", "What a folder's levels name, as in client/class."),
    (
        flags.DEFINE_integer,
        "latest_year",
        "The latest year that one of two digits can be.",
    ),
    (_TEXT, "decimal", "A table's decimal mark. By default the run's."),
    (_TEXT, "date_format", "How dates are written. By default as in the run."),
    (
        flags.DEFINE_integer,
        "image_size",
        "Fold flat arrays into images with this side. By default the run's.",
    ),
]


def main() -> None:
    values = flags.FlagValues()
    for define, name, text in _FLAGS:
        define(name, None, text, flag_values=values)
    entry.run(lambda paths: _predict(paths, values), values, __doc__, takes_paths=True)


def _predict(paths: list[str], values: flags.FlagValues) -> None:
    if len(paths) != 1 or values.data is None or values.out is None:
        raise errors.Error(
            "Name one run, the data and the file to write, as in: tffrun-predict "
            "runs/visits --data=new.csv --out=predictions.csv"
        )
    from tffrun.apps.predicting import job

    given: dict[str, Any] = {
        name: values[name].value for _, name, _ in _FLAGS if values[name].present
    }
    print(job.predict(paths[0], **given))
