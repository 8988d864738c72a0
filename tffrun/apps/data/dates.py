"""Decides whether a column holds dates or times, and rewrites it in one spelling.

That is YYYY-MM-DD, YYYY-MM-DD HH:MM:SS or HH:MM:SS, and empty for a missing one.
"""

import dataclasses
import logging
import re
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tffrun.apps.data import date_formats, date_order, date_spellings
from tffrun.apps.data.cells import count
from tffrun.apps.data.date_order import Column, Unsettled
from tffrun.apps.data.date_spellings import A_DAY, NO_DAY
from tffrun.apps.data.records import ReadOptions

_log = logging.getLogger(__name__)

# For RE2. It fully matches the cells in which day and month can change places.
RESEMBLES_DATE = date_spellings.RESEMBLES_DATE

_FAR_AHEAD = np.datetime64("2040")
_DATE_NAME = re.compile(r"date|datum|time|when|(^|_)(day|ts|at|on)$")
_CODE = r"^[\d\-/.:]+$"


@dataclasses.dataclass(frozen=True)
class Dates:
    """Bytes in the one spelling, and which of `ORDERS` the cells had, if one."""

    values: np.ndarray
    order: str | None


def is_wanted(name: str, options: ReadOptions) -> bool:
    """Whether the column must be dates, whatever it looks like."""
    if options.known_dates is not None:
        return name in options.known_dates
    return name in options.date_columns and name not in options.text_columns


def is_allowed(name: str, names: Collection[str], options: ReadOptions) -> bool:
    """Whether the column is rewritten if it holds dates."""
    if options.predates_format_3 or options.is_label(name, names):
        return False
    fixed = options.text_columns + options.number_columns
    is_open = options.known_dates is None and name not in fixed
    return is_open or is_wanted(name, options)


def may_be_meant(name: str, numbers: np.ndarray) -> bool:
    """Whether a column of numbers has both the name and the values of dates."""
    if not _DATE_NAME.search(name) or np.isnan(numbers).all():
        return False
    return bool(date_formats.likely_format(numbers[~np.isnan(numbers)]))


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
    is_alone = found.by_order[0] < NO_DAY + A_DAY
    is_date &= is_alone == (is_alone[at].sum() > (is_date & ~is_alone)[at].sum())
    odd = filled & ~is_date[at]
    if not is_forced:
        if 2 * odd.sum() > filled.sum():
            return None
        if not (found.is_sure & is_date).any():
            is_code = np.asarray(pc.match_substring_regex(cells, _CODE))[at]
            only_year_first = np.isnat(found.by_order[:-1]).all(axis=0)[at]
            if (is_code & (odd | only_year_first)).any():
                return None
    _refuse(column, odd, "is not a date or time like the rest of the column")
    values, order = date_order.settled(column, found, at, filled, options)
    _refuse(column, filled & np.isnat(values), f"does not have the {order} first")
    if options.known_dates is None:
        _warn_of_century(column, values)
    return Dates(_spelled(values, bool(found.has_time[is_date].any())), order)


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


def _warn_of_century(column: Column, values: np.ndarray) -> None:
    """A birth in 55 would pass for one in 2055."""
    if (late := values >= _FAR_AHEAD).any():
        cell, year = column.cells[late.argmax()], str(values[late.argmax()])[:4]
        if year not in cell:
            _log.warning(
                "%s: %r is read as in %s. If that is wrong, write years in full.",
                column.place(late),
                cell,
                year,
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
    start = 11 if (values < NO_DAY + A_DAY).any() else 0
    text = pc.fill_null(encoded.dictionary.cast(pa.string()), "").cast(pa.binary())
    text = pc.binary_slice(text, start, 19 if has_time else 10)
    return np.asarray(text)[encoded.indices.to_numpy()]
