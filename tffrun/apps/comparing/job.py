"""Comparing from end to end: the runs, their groups, the table and the plot."""

import dataclasses
import logging
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tffrun import errors
from tffrun.apps.comparing import figures, groups, table
from tffrun.apps.comparing import runs as run_folders
from tffrun.apps.training.flags import Location
from tffrun.runs import csv_files

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Result:
    """A comparison. Printing it gives the table.

    Attributes:
        rows: Those of comparison.csv, one for each group, as `pd.DataFrame` takes them.
        metric: The one that the plot and the target are about.
        out: The folder with comparison.csv and comparison.png, if they were written.
    """

    rows: list[dict[str, Any]] = dataclasses.field(repr=False)
    metric: str
    out: Path | None
    _text: str = dataclasses.field(repr=False)

    def __str__(self) -> str:
        return self._text


def compare(
    runs: Any,
    *,
    metric: str | None = None,
    target: float | None = None,
    out: Location | None = None,
) -> Result:
    """Does what `tffrun-compare` does. The keywords are its flags.

    Args:
        runs: Folders of runs or searches, folders that hold some, or the results of
            `tffrun.train` and `Tuner.search`. One of them need not be in a list.

    Raises:
        tffrun.Error: For a bad folder or setting.
    """
    is_one = isinstance(runs, str | os.PathLike) or not isinstance(runs, Iterable)
    paths = [getattr(run, "out", run) for run in ([runs] if is_one else runs)]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise errors.Error("Name the runs, as in: tffrun-compare runs/a runs/b")
    if target is not None and not math.isfinite(target):
        raise errors.Error(f"--target must be a finite number, not {target}.")
    if out == "":
        raise errors.Error("--out must name a folder.")
    found = run_folders.read(Path(path).expanduser() for path in paths)
    every = [figures.of(group) for group in groups.of(found)]
    metric = figures.choose_metric(every, metric)
    rows = table.rows(every, metric, target)
    folder = None if out is None else Path(out).expanduser()
    if folder:
        from tffrun.apps.comparing import plot

        try:
            folder.mkdir(parents=True, exist_ok=True)
            csv_files.write_table(folder / "comparison.csv", list(rows[0]), rows)
            plot.save(folder / "comparison.png", every, metric, target)
        except OSError as error:
            raise errors.Error(
                f"Cannot write to {folder}: {error.strerror}. Use another --out."
            ) from None
        _log.info("Wrote comparison.csv and comparison.png in %s.", folder)
    return Result(rows, metric, folder, table.as_text(every, metric, target))
