"""Reads a column of dates or times with pandas, and stops where they are ambiguous.

The result has one spelling: YYYY-MM-DD, YYYY-MM-DD HH:MM:SS or HH:MM:SS.
"""

import datetime
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tffrun import errors
from tffrun.records import date_formats
from tffrun.records.cells import Cells
from tffrun.records.date_formats import ORDERS, Readings
from tffrun.records.options import ReadOptions

_DAY, _MONTH, _YEAR = range(len(ORDERS))
_CODE = r"^[\d\-/.:]+$"
_PLAIN = r"^([012]\d{3}-\d\d-\d\d)?$", r"^(\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d)?$"
_DATE_NAME = re.compile(r"date|datum|time|when|(^|_)(day|ts|at|on)$")


class Unsettled(errors.Error):
    """The cells are dates, but it is not known which."""


def read(
    cells: Cells, options: ReadOptions, *, must: bool
) -> tuple[np.ndarray, str | None] | None:
    """Returns the times and their order, or None if the column holds other text.

    Args:
        must: Whether they are dates whatever they look like.
    """
    codes = options.date_format if "%" in str(options.date_format) else None
    filled = ~(cells.missing | cells.matching("^NaT$"))
    is_likely = 2 * cells.matching(date_formats.LIKELY).sum() >= filled.sum() > 0
    if not (must or is_likely or (codes and filled.any())):
        return None
    numbers = np.fmin(cells.numbers("."), cells.numbers(","))
    if must and 2 * np.isfinite(numbers).sum() > filled.sum():
        return _of_numbers(cells, numbers, filled, options.date_format), None

    distinct, at = cells.distinct()
    found = date_formats.read(distinct, codes, loosely=must).take(at)
    is_date = ~np.isnat(found.by_order).all(axis=0)
    # A time of day alone is no date among dates, and the other way round.
    are_clocks = found.has_no_day.sum() > (is_date & ~found.has_no_day).sum()
    odd = filled & ~(is_date & (found.has_no_day == are_clocks))
    if not must:
        only_year_first = np.isnat(found.by_order[:_YEAR]).all(axis=0)
        are_codes = (cells.matching(_CODE) & (odd | only_year_first)).any()
        if 2 * odd.sum() > filled.sum() or (are_codes and not found.is_sure.any()):
            return None
    _refuse(cells, odd, "is not a date or time like the rest of the column")
    values, order = _in_order(cells, found, options)
    _refuse(cells, filled & np.isnat(values), f"does not have the {order} first")
    values = _in_century(cells, values, found.has_short_year, options.latest_year)
    if found.has_zone.any():
        said = "has a time zone. Times are taken as the clock there showed them."
        subject = cells.sheet.where, cells.name
        options.notes.say("zone", subject, f"{cells.first(found.has_zone)} {said}")
    return _spelled(values, bool(found.has_clock.any()), has_day=not are_clocks), order


def read_plain(cells: pa.ChunkedArray) -> np.ndarray | None:
    """Reads cells that are all in the one spelling, much faster than `read` does."""
    is_plain = any(pc.all(pc.match_substring_regex(cells, p)).as_py() for p in _PLAIN)
    if not (is_plain and pc.any(pc.not_equal(cells, "")).as_py()):
        return None
    try:
        pc.if_else(pc.equal(cells, ""), None, cells).cast(pa.timestamp("s"))
    except pa.ArrowInvalid:  # There is no such day.
        return None
    return pc.replace_substring(cells, "T", " ").cast(pa.binary()).to_numpy()


def may_be_meant(name: str, numbers: np.ndarray) -> bool:
    """Whether a column of numbers has both the name and the values of dates."""
    return bool(_DATE_NAME.search(name) and date_formats.likely_format(numbers))


def as_days(text: np.ndarray) -> np.ndarray:
    """Returns the days since 1970, with their fractions, of times in the spelling."""
    cells = pc.cast(pa.array(text, pa.binary()), pa.string())
    cells = pc.replace_substring_regex(cells, r"^(\d\d:)", r"1970-01-01 \1")
    return np.asarray(cells.cast(pa.timestamp("s")).cast(pa.int64())) / 86400


def _in_order(
    cells: Cells, found: Readings, options: ReadOptions
) -> tuple[np.ndarray, str | None]:
    """Asks the user, then the cell's file, the other files and the training data."""
    readings = found.by_order
    numbers = readings.view(np.int64)
    is_open = (numbers != numbers[0]).any(axis=0)  # The cells that depend on the order.
    if not is_open.any():
        return readings[0], None
    if given := date_formats.order_of(options.date_format):
        return readings[ORDERS.index(given)], given

    # Each file takes the order that fewer of its cells contradict.
    misfits = [cells.in_each_file(is_open & np.isnat(row)) for row in readings]
    differs = numbers[_DAY] != numbers[_MONTH]
    needs_order = cells.in_each_file(differs) > 0
    is_tied = needs_order & (misfits[_DAY] == misfits[_MONTH])
    chosen = np.where(misfits[_DAY] <= misfits[_MONTH], _DAY, _MONTH)
    # One whose cells do not tell follows the others, if they agree.
    proven = set(chosen[needs_order & ~is_tied])
    known = column.order if (column := options.schema.get(cells.name)) else None
    if known and not proven:
        proven = {ORDERS.index(known)}
    if len(proven) == 1:
        chosen[is_tied] = min(proven)
    elif is_tied.any():
        doubt = is_tied[cells.files] & differs
        _ask(cells, doubt, "the day or the month", "%d/%m/%Y or %m/%d/%Y")

    values = np.choose(chosen[cells.files], readings)
    if not known and not misfits[_YEAR].any():
        # Read in the wrong order, the days become years that lie far apart.
        usual, other = values[is_open], readings[_YEAR, is_open]
        if np.isnat(usual).any() or np.ptp(other) < np.ptp(usual) // 2:
            _ask(cells, is_open, "the year", "%y/%m/%d, %d/%m/%y or %m/%d/%y")
    used = set(chosen[needs_order])
    return values, ORDERS[min(used)] if len(used) == 1 else None


def _in_century(
    cells: Cells, values: np.ndarray, is_short: np.ndarray, latest: int | None
) -> np.ndarray:
    """pandas reads the years 00 to 68 as 2000 to 2068, which may lie ahead."""
    months = values.astype("M8[M]")
    years = months.astype(np.int64) // 12 + 1970
    is_short = is_short & ~np.isnat(values)
    if latest is not None:
        shift = np.where(is_short, (latest - years) // 100 * 1200, 0)
        return (months + shift.astype("m8[M]")).astype("M8[s]") + (values - months)
    if (ahead := is_short & (years > (now := datetime.date.today().year))).any():
        year = years[ahead.argmax()]
        raise Unsettled(
            f"{cells.first(ahead)} can be in the year {year - 100} or {year}. Give "
            f"the latest year that the data can have, as in --latest_year={now}."
        )
    return values


def _of_numbers(
    cells: Cells, numbers: np.ndarray, filled: np.ndarray, given: str | None
) -> np.ndarray:
    """--date_format may be meant for another column, and is then passed over."""
    likely = date_formats.likely_format(numbers)
    if likely == "%Y%m%d" and "%" not in str(given):
        given = None
    for kind in filter(None, [given, likely]):
        values, has_day, has_clock = date_formats.of_numbers(numbers, kind)
        odd = filled & np.isnat(values)
        if 2 * odd.sum() <= filled.sum():
            _refuse(cells, odd, f"is not a date in the format {kind}")
            return _spelled(values, has_clock, has_day=has_day)
    raise Unsettled(
        f"{cells.first(filled)} is no clear date. Say how it counts with "
        "--date_format, as unix, excel or codes such as %Y%m%d."
    )


def _ask(cells: Cells, rows: np.ndarray, first: str, formats: str) -> None:
    raise Unsettled(
        f"{cells.first(rows)} may have {first} first, and no other cell settles it. "
        f"Say which with --date_format, as in {formats}, or name the column in "
        "--text_columns."
    )


def _refuse(cells: Cells, rows: np.ndarray, fault: str) -> None:
    if rows.any():
        raise Unsettled(
            f"{cells.first(rows)} {fault} ({cells.counted(rows)}). Mend it, give "
            "--date_format, or see --missing_values, --text_columns and "
            "--ignore_columns."
        )


def _spelled(values: np.ndarray, has_clock: bool, *, has_day: bool) -> np.ndarray:
    encoded = pa.array(values).dictionary_encode(null_encoding="encode")
    text = encoded.dictionary.cast(pa.string()).fill_null("").cast(pa.binary())
    text = pc.binary_slice(text, 0 if has_day else 11, 19 if has_clock else 10)
    return np.asarray(text)[encoded.indices.to_numpy()]
