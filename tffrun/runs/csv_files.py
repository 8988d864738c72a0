"""Writes a CSV file in which text stays text, also in a spreadsheet."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tffrun.runs import atomic

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def write_table(
    path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]
) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    with (
        atomic.replacing(path) as draft,
        draft.open("w", newline="", encoding="utf-8", errors="replace") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(_inert, columns))
        writer.writerows([_inert(row.get(name)) for name in columns] for row in rows)


def add_row(path: Path, columns: Sequence[str], row: Mapping[str, Any]) -> None:
    with path.open("a", newline="", encoding="utf-8", errors="replace") as file:
        cells = [_inert(row.get(name)) for name in columns]
        csv.writer(file, lineterminator="\n").writerow(cells)


def _inert(cell: Any) -> Any:
    risky = isinstance(cell, str) and cell.startswith(_FORMULA_STARTS)
    return "'" + cell if risky else cell
