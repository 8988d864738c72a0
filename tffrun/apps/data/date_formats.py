"""Reads dates as --date_format says, and those that are written as numbers."""

import datetime
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tffrun import errors
from tffrun.apps.data import date_spellings
from tffrun.apps.data.date_spellings import NO_DAY, NO_TIME

FOR_NUMBERS = "unix", "excel"

Times = tuple[np.ndarray, bool]  # With whether they have a time of day.

_DATE_CODE = re.compile("%[dmbBjyYGcx]")
_TIME_CODE = re.compile("%[HIMScX]")
_EPOCH = np.datetime64(0, "s")
_EXCEL_EPOCH = np.datetime64("1899-12-30", "s")
_FIRST, _END = np.array(["1600", "2200"], "datetime64[s]")
_COMPACT = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}


def order(codes: str | None) -> str | None:
    """Which of day, month and a year of two digits the format has first."""
    found = re.findall("%([dmyY])", codes or "")
    if "d" not in found or "m" not in found:
        return None
    orders = dict(zip("dmy", date_spellings.ORDERS, strict=True))
    return orders.get(found[0])


def by_codes(cells: pa.Array, codes: str) -> Times:
    """NaT where a cell is not as the codes of `strptime` say."""
    # pandas would take "now" and "today" in any format.
    cells = pc.if_else(pc.match_substring_regex(cells, r"^\D*\d.{0,99}$"), cells, "")
    try:
        if re.fullmatch("(%[YymdHMSj])+", codes):
            # As a number, it may have lost a leading zero and gained a point.
            width = len(datetime.datetime(2000, 1, 1).strftime(codes))
            cells = pc.replace_substring_regex(cells, r"\.0*$", "")
            cells = pc.if_else(pc.equal(cells, ""), "", pc.utf8_lpad(cells, width, "0"))
        if re.search("%[zZ]", codes):  # pandas takes only one zone at a time.
            values = np.array(
                [_clock_time(c, codes) for c in cells.to_pylist()], "M8[s]"
            )
        else:
            values = date_spellings.parsed(np.asarray(cells), codes)
    except (ValueError, re.error) as error:
        raise errors.Error(f"--date_format={codes} cannot be used: {error}") from None
    if not _DATE_CODE.search(codes):
        return NO_DAY + (values - values.astype("datetime64[D]")), True
    return values, bool(_TIME_CODE.search(codes))


def by_number(numbers: np.ndarray, kind: str) -> Times:
    """Takes one of `FOR_NUMBERS`. Unix time may be in any unit down to nanoseconds."""
    if kind == "excel":
        seconds = np.round(numbers.clip(-1e9, 1e9) * 86400)
        if not (numbers >= 1).any() and not (numbers < 0).any():
            return _after(NO_DAY, seconds % 86400), True
        values = _after(_EXCEL_EPOCH, seconds)
    else:
        values = _after(_EPOCH, numbers // _unix_unit(numbers))
    values[(values < _FIRST) | (values >= _END)] = NO_TIME
    return values, kind == "unix" or bool((numbers % 1 > 0).any())


def likely_format(numbers: np.ndarray) -> str | None:
    """How numbers stand for dates, if only one way gives days near the present."""
    low, high = np.quantile(numbers, [0.05, 0.95], method="nearest")
    digits = len(f"{low:.0f}")
    if 19 <= low / 10 ** (digits - 2) <= high / 10 ** (digits - 2) < 21:
        if digits in _COMPACT:
            return _COMPACT[digits]
        if digits == 10 and low >= 1.99e9:  # As likely to be %Y%m%d%H.
            return None
    if 25_569 <= low <= high < 73_051:  # The years 1970 to 2099.
        return "excel"
    unit = _unix_unit(numbers)
    return "unix" if 3e8 <= low / unit <= high / unit < 4.1e9 else None


def _unix_unit(numbers: np.ndarray) -> float:
    sizes = np.abs(numbers[~np.isnan(numbers)])
    usual = np.median(sizes) if len(sizes) else 0
    return next((unit for unit in (1, 1e3, 1e6) if usual < 1e10 * unit), 1e9)


def _after(start: np.datetime64, seconds: np.ndarray) -> np.ndarray:
    return start + seconds.clip(-1e12, 1e12).astype("timedelta64[s]")


def _clock_time(cell: str, codes: str) -> datetime.datetime | None:
    try:
        return datetime.datetime.strptime(cell, codes).replace(tzinfo=None)
    except ValueError:
        return None
