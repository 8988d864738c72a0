"""A run's metrics for people: CSV files, TensorBoard events and a plot."""

import contextlib
import csv
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun.apps.tabular import write_table
from tffrun.apps.training import atomic
from tffrun.apps.training.checkpoints import Row


def metric_columns(score: str, private: bool) -> list[str]:
    columns = ["round", "train_loss", "train_accuracy", "eval_loss", "eval_accuracy"]
    columns += ["seconds"]
    if score != "accuracy":
        columns += [f"train_{score}", f"eval_{score}"]
    return columns + ["epsilon"] * private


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
            for name in row.keys() - {"round"}:
                tf.summary.scalar(name.replace("_", "/"), np.float64(row[name]))

    def add(row: Row) -> None:
        with table.open("a", newline="") as file:
            csv.DictWriter(file, columns, lineterminator="\n").writerow(row)
        write_events(row)
        writer.flush()

    with contextlib.closing(writer):
        for row in history:
            write_events(row)
        writer.flush()
        yield add


def write_clients(path: Path, rows: Iterable[Mapping[str, Any]], score: str) -> None:
    measures = ("examples", "loss", score)
    columns = [f"{part}_{name}" for part in ("train", "eval") for name in measures]
    write_table(path, ["client", *columns], rows)


def plot(path: Path, history: list[Row], score: str) -> None:
    from matplotlib import figure, ticker

    canvas = figure.Figure(figsize=(10, 4), layout="constrained")
    for axes, measure in zip(canvas.subplots(1, 2), ("loss", score), strict=True):
        for part, label in [("train", "clients, while training"), ("eval", "held out")]:
            name = f"{part}_{measure}"
            points = {row["round"]: row[name] for row in history if name in row}
            if points:
                style = ".-" if len(points) <= 50 else "-"
                axes.plot(list(points), list(points.values()), style, label=label)
        axes.set(xlabel="round", ylabel=measure)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
    with atomic.replacing(path) as draft:
        canvas.savefig(draft, dpi=120)
