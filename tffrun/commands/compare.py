"""Compares runs. Those that differ only in their seed are averaged as a group.

Usage: tffrun-compare RUN... [--metric=NAME] [--target=X] [--out=DIR]

A RUN is the folder of a run or of a search, or a folder that holds some.

  tffrun-compare runs/fedavg-* runs/fedprox-* --target=0.9 --out=figures
"""

import logging
import math
from pathlib import Path

from absl import flags

from tffrun import errors
from tffrun.apps.comparing import figures, groups, runs, table
from tffrun.commands import entry

_log = logging.getLogger(__name__)


def main() -> None:
    values = flags.FlagValues()
    flags.DEFINE_string(
        "metric",
        None,
        "The column of metrics.csv for --target and the plot. By default "
        "eval_accuracy, or eval_mae for regression.",
        flag_values=values,
    )
    flags.DEFINE_float(
        "target",
        None,
        "Count the rounds until the metric is at least this good.",
        flag_values=values,
    )
    flags.DEFINE_string(
        "out",
        None,
        "A folder in which to write comparison.csv and comparison.png.",
        flag_values=values,
    )
    entry.run(
        lambda paths: compare(paths, values.metric, values.target, values.out),
        values,
        __doc__,
        takes_paths=True,
    )


def compare(
    paths: list[str], metric: str | None, target: float | None, out: str | None
) -> None:
    if not paths:
        raise errors.Error("Name the runs, as in: tffrun-compare runs/a runs/b")
    if target is not None and not math.isfinite(target):
        raise errors.Error(f"--target must be a finite number, not {target}.")
    if out == "":
        raise errors.Error("--out must name a folder.")
    found = runs.read(Path(path).expanduser() for path in paths)
    every = [figures.of(group) for group in groups.of(found)]
    metric = figures.choose_metric(every, metric)
    print(table.as_text(every, metric, target))
    if out is None:
        return
    from tffrun.apps.comparing import plot

    folder = Path(out).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        table.write(folder / "comparison.csv", every, metric, target)
        plot.save(folder / "comparison.png", every, metric, target)
    except OSError as error:
        raise errors.Error(
            f"Cannot write to {folder}: {error.strerror}. Use another --out."
        ) from None
    _log.info("Wrote comparison.csv and comparison.png in %s.", folder)
