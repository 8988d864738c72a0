"""A run's metrics for people: a CSV file and TensorBoard events."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from tffrun.apps.training.client_work import ClientWork
from tffrun.runs.checkpoints import SITE_COLUMNS, Row
from tffrun.runs.csv_files import add_row, write_table


def metric_columns(work: ClientWork, history: list[Row]) -> list[str]:
    settings = work.settings
    columns = ["round", "train_loss", "train_accuracy", "eval_loss", "eval_accuracy"]
    columns += ["seconds"]
    for name in work.scoring.names:
        if name in work.training.names:
            columns.append(f"train_{name}")
        columns.append(f"eval_{name}")
    if settings.is_private:
        columns.append("epsilon")
    if settings.varies_rate:
        columns.append("client_lr")
    columns += work.data.columns
    return list(dict.fromkeys([*columns, *(name for row in history for name in row)]))


@contextlib.contextmanager
def live_metrics(
    folder: Path, columns: list[str], history: list[Row]
) -> Iterator[Callable[[Row], None]]:
    """Writes metrics.csv and the events anew from `history`; yields how to add a row.

    A killed run may have written rounds that its last checkpoint does not have.
    """
    table, events = folder / "metrics.csv", folder / "tensorboard"
    write_table(table, columns, history)
    for stale in events.glob("events.out.tfevents.*.tffrun"):
        stale.unlink()
    writer = tf.summary.create_file_writer(str(events), filename_suffix=".tffrun")

    def write_events(row: Row) -> None:
        with writer.as_default(step=row["round"]):
            for name in row.keys() - {"round", *SITE_COLUMNS}:
                tf.summary.scalar(name.replace("_", "/", 1), np.float64(row[name]))

    def add(row: Row) -> None:
        add_row(table, columns, row)
        write_events(row)
        writer.flush()

    with contextlib.closing(writer):
        for row in history:
            write_events(row)
        writer.flush()
        yield add
