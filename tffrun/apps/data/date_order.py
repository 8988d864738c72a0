"""Decides whether a column's dates have the day or the month first."""

import dataclasses
from collections.abc import Callable

import numpy as np

from tffrun import errors
from tffrun.apps.data import date_formats
from tffrun.apps.data.cells import Cells
from tffrun.apps.data.date_spellings import ORDERS, Readings
from tffrun.apps.data.records import ReadOptions

_DAY, _MONTH, _YEAR = range(len(ORDERS))


@dataclasses.dataclass(frozen=True)
class Column:
    """Cells, with the name of their column and the number of each one's file.

    Attributes:
        place: Says where the first of some marked rows is.
    """

    name: str
    cells: Cells
    files: np.ndarray
    place: Callable[[np.ndarray], str]


class Unsettled(errors.Error):
    """The cells are dates, but it is not known which."""


def settled(
    column: Column,
    found: Readings,
    at: np.ndarray,
    filled: np.ndarray,
    options: ReadOptions,
) -> tuple[np.ndarray, str | None]:
    """Asks the user, then the cell's file, the other files and the training data.

    `at` says which of the readings each row has. Returns the rows' times, and their
    order if all have the same.
    """
    readings = found.by_order
    numbers = readings.view(np.int64)
    is_open = (numbers != numbers[0]).any(axis=0)[at] & filled
    if not is_open.any():
        return readings[0, at], None
    if given := date_formats.order(options.date_format):
        return readings[ORDERS.index(given), at], given

    def by_file(marks: np.ndarray) -> np.ndarray:
        return np.bincount(
            column.files[is_open & marks[at]], None, column.files[-1] + 1
        )

    misfits = np.array([by_file(np.isnat(row)) for row in readings])
    differ = by_file(numbers[_DAY] != numbers[_MONTH]) > 0
    chosen = np.where(misfits[_DAY] <= misfits[_MONTH], _DAY, _MONTH)
    is_tied = differ & (misfits[_DAY] == misfits[_MONTH])
    proven = set(chosen[differ & ~is_tied])
    known = (options.known_dates or {}).get(column.name)
    if not proven and known:
        proven = {ORDERS.index(known)}
    if len(proven) == 1:
        chosen[is_tied] = min(proven)
    elif is_tied.any():
        doubt = is_tied[column.files] & (numbers[_DAY] != numbers[_MONTH])[at]
        _ask(column, doubt, "the day or the month", "%d/%m/%Y or %m/%d/%Y")
    values = readings[chosen[column.files], at]
    if not known and not misfits[_YEAR].any():
        # Read in the wrong order, the days become years that lie far apart.
        usual, other = values[is_open], readings[_YEAR, at[is_open]]
        if np.isnat(usual).any() or np.ptp(other) < np.ptp(usual) // 2:
            _ask(column, is_open, "the year", "%y/%m/%d, %d/%m/%y or %m/%d/%y")
    used = set(chosen[differ])
    return values, ORDERS[min(used)] if len(used) == 1 else None


def _ask(column: Column, rows: np.ndarray, first: str, formats: str) -> None:
    raise Unsettled(
        f"{column.place(rows)}: the date {column.cells[rows.argmax()]!r} may have "
        f"{first} first, and no other cell settles it. Say which with --date_format, "
        f"as in {formats}, or name the column in --text_columns."
    )
