"""Finds where a table starts in a text file, and what separates its cells."""

import collections
import csv
import re
from pathlib import Path

from tffrun import errors
from tffrun.apps.data.records import ReadOptions, column_name

Row = tuple[int, list[str]]  # With the line on which it starts.

# A comma comes last, because it also turns up inside numbers.
_SEPARATORS = "\t;|,"
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")


def separator(lines: list[str]) -> str:
    """The one that cuts the most lines into the same number of cells.

    `csv.Sniffer` is misled by a title above the header, and by decimal commas.
    """

    def even_lines(candidate: str) -> int:
        widths = collections.Counter(map(len, csv.reader(lines, delimiter=candidate)))
        return max((count for width, count in widths.items() if width > 1), default=0)

    return max(_SEPARATORS, key=even_lines)


def find(rows: list[Row], options: ReadOptions, path: Path) -> int:
    """The first row that names a known column, or else the first that is full."""
    if not rows:
        raise errors.Error(f"{path} is empty.")
    filled = [sum(bool(cell.strip()) for cell in row) for _, row in rows]
    usual = collections.Counter(reversed(filled)).most_common(1)[0][0]
    known = {options.label_column, options.client_column} - {None}
    known |= options.only_columns
    for at, (_, row) in enumerate(rows):
        if (
            known
            and 2 * filled[at] > usual
            and known.intersection(map(column_name, row))
        ):
            return at
    # pandas leaves the column of row numbers without a name.
    at = next(
        at
        for at, (_, row) in enumerate(rows)
        if filled[at] + (not row[0].strip()) >= usual
    )
    line, row = rows[at]
    if "label" not in map(column_name, row) and any(
        _NUMBER.fullmatch(cell.strip()) for cell in row
    ):
        raise errors.Error(
            f"{path}, line {line}: expected a header that names every column, but "
            "found numbers. Add a header, or name one of its columns with "
            "--label_column or --client_column."
        )
    return at
