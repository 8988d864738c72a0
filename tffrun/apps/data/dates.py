"""Decides whether a column holds dates or times, and rewrites it in one spelling.

That is YYYY-MM-DD, YYYY-MM-DD HH:MM:SS or HH:MM:SS, and empty for a missing one.
"""

import dataclasses
import logging
from collections.abc import Callable, Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tffrun import errors
from tffrun.apps.data import date_formats, date_spellings
from tffrun.apps.data.cells import Cells, count
from tffrun.apps.data.date_spellings import NO_DAY, ORDERS, Readings
from tffrun.apps.data.records import ReadOptions

_log = logging.getLogger(__name__)

# For RE2. It fully matches the cells in which day and month can change places.
RESEMBLES_DATE = date_spellings.RESEMBLES_DATE

_DAY, _MONTH, _YEAR = range(len(ORDERS))
_CODE = r"^[\d\-/.:]+$"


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


@dataclasses.dataclass(frozen=True)
class Dates:
    """Bytes in the one spelling, and which of `ORDERS` the cells had, if one."""

    values: np.ndarray
    order: str | None


class Unsettled(errors.Error):
    """The cells are dates, but it is not known which."""


def is_wanted(name: str, options: ReadOptions) -> bool:
    """Whether the column must be dates, whatever it looks like."""
    if options.known_dates is not None:
        return name in options.known_dates
    return name in options.date_columns and name not in options.text_columns


def is_allowed(name: str, names: Collection[str], options: ReadOptions) -> bool:
    """Whether the column is rewritten if it holds dates."""
    if options.as_format_1 or options.is_label(name, names):
        return False
    fixed = options.text_columns + options.number_columns
    is_open = options.known_dates is None and name not in fixed
    return is_open or is_wanted(name, options)


def read(column: Column, options: ReadOptions) -> Dates | None:
    """Returns None for a column that is not dates, and may be left as it is."""
    try:
        return _read(column, options)
    except Unsettled as error:
        if not options.keeps_unsettled_dates or is_wanted(column.name, options):
            raise
        _log.warning("%s Until then the column is offered as it is written.", error)
        return None


def _read(column: Column, options: ReadOptions) -> Dates | None:
    is_forced, codes = is_wanted(column.name, options), options.date_format
    filled = ~column.cells.missing
    has_codes = codes is not None and codes not in date_formats.FOR_NUMBERS
    is_likely = 2 * column.cells.resemble_dates().sum() >= filled.sum()
    if not (is_forced or has_codes or is_likely):
        return None
    cells, at = column.cells.distinct()
    filled &= np.asarray(pc.not_equal(cells, "NaT"))[at]
    if not filled.any():
        return Dates(np.full(len(at), b"", object), None) if is_forced else None
    if is_forced:
        numbers = column.cells.with_point
        if np.isnan(numbers).sum() > np.isnan(column.cells.with_comma).sum():
            numbers = column.cells.with_comma
        if 2 * (~np.isnan(numbers)).sum() > filled.sum():
            return _from_numbers(column, numbers, filled, codes)

    found = date_spellings.read(cells, is_forced or bool(date_formats.order(codes)))
    if codes and has_codes:
        given, has_time = date_formats.by_codes(cells, codes)
        fits = ~np.isnat(given)
        found.by_order[:, fits] = given[fits]
        found.has_time[fits], found.is_sure[fits] = has_time, True
    is_date = ~np.isnat(found.by_order).all(axis=0)
    # A time of day alone is no date among dates, and the other way round.
    is_alone = found.by_order[0] < NO_DAY + 86400
    is_date &= is_alone == (is_alone[at].sum() > (is_date & ~is_alone)[at].sum())
    odd = filled & ~is_date[at]
    if not is_forced:
        if 2 * odd.sum() > filled.sum():
            return None
        if not (found.is_sure & is_date).any():
            is_code = np.asarray(pc.match_substring_regex(cells, _CODE))[at]
            only_year_first = np.isnat(found.by_order[:_YEAR]).all(axis=0)[at]
            if (is_code & (odd | only_year_first)).any():
                return None
    _refuse(column, odd, "is not a date or time like the rest of the column")
    values, order = _in_order(column, found, at, filled, options)
    _refuse(column, filled & np.isnat(values), f"does not have the {order} first")
    return Dates(_spelled(values, found.has_time[is_date].any()), order)


def _from_numbers(
    column: Column, numbers: np.ndarray, filled: np.ndarray, codes: str | None
) -> Dates:
    """--date_format may be meant for another column, and is then passed over."""
    likely = date_formats.likely_format(numbers[~np.isnan(numbers)])
    if likely and "%" in likely and codes in date_formats.FOR_NUMBERS:
        codes = codes if len(likely) > len("%Y%m%d") else likely
    for kind in filter(None, [codes, likely]):
        if kind in date_formats.FOR_NUMBERS:
            values, has_time = date_formats.by_number(numbers, kind)
        else:
            cells, at = column.cells.distinct()
            values, has_time = date_formats.by_codes(cells, kind)
            values = values[at]
        odd = filled & np.isnat(values)
        if 2 * odd.sum() <= filled.sum():
            _refuse(column, odd, f"is not a date in the format {kind}")
            return Dates(_spelled(values, has_time), None)
    raise Unsettled(
        f"{column.place(filled)}: it is not clear which date "
        f"{column.cells[filled.argmax()]!r} is. Say with --date_format, as unix, "
        "excel or codes such as %Y%m%d."
    )


def _in_order(
    column: Column,
    found: Readings,
    at: np.ndarray,
    filled: np.ndarray,
    options: ReadOptions,
) -> tuple[np.ndarray, str | None]:
    """Asks the user, then the cell's file, the other files and the training data."""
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


def _refuse(column: Column, rows: np.ndarray, fault: str) -> None:
    if rows.any():
        raise Unsettled(
            f"{column.place(rows)}: {column.cells[rows.argmax()]!r} {fault} "
            f"({count(rows, column.files, 'like it')}). Mend or empty it, give "
            "--date_format, or name the column in --text_columns or --ignore_columns."
        )


def _spelled(values: np.ndarray, has_time: bool) -> np.ndarray:
    encoded = pa.array(values).dictionary_encode(null_encoding="encode")
    start = 11 if (values < NO_DAY + 86400).any() else 0
    text = pc.fill_null(encoded.dictionary.cast(pa.string()), "").cast(pa.binary())
    text = pc.binary_slice(text, start, 19 if has_time else 10)
    return np.asarray(text)[encoded.indices.to_numpy()]
