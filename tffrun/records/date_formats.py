"""Finds the formats in which pandas can read a cell as a date, and tries them."""

import dataclasses
import datetime
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tffrun import errors

ORDERS = "day", "month", "year"

_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
# Every date has a match, and little other text has.
LIKELY = (
    rf"(?i)\d[-/.:t年] ?\d|\d\pZ?[ap]\.?m|\d.{{0,6}}({_MONTH})|({_MONTH}).{{0,9}}\d"
)

_HALF = r"\pZ?[ap]\.?m\.?"
_DAY_AND_CLOCK = (
    r"^(?:(?P<day>.*?)(?:t|,? +(?:at +|- +)?|[:_]))??"
    rf"(?P<clock>\d\d?:\d\d(?::\d\d)?(?:[.,]\d+)?(?:{_HALF})?|\d\d?{_HALF})"
    r"(?P<zone>(?: ?(?:z|utc?|[a-z]{2,4}t|msk))?(?: ?[-+]\d\d(?::?\d\d)?)?)"
    r"(?: [a-z]{3,4}| \([a-z ]+\)|[ \[][a-z_/]+/[a-z_]+\]?)?(?P<year> \d{4})?$"
)
_WEEKDAY = r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +"
# No code, range or version number is written in these ways.
_SURE = (
    r"^([012]\d{3}(-\d\d?-|/\d\d?/|\. \d\d?\. |年\d\d?月)\d\d?[.日]?|\d\d?/\d\d?/\d\d"
    r"|\d\d?(/\d\d?/|-\d\d?-|\. ?\d\d?\. ?)[012]\d{3}"
    rf"|[-\d .,/]*((st|nd|rd|th),? *)?(of )?({_MONTH})"
    r"(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?([-\d .,/]|\d(st|nd|rd|th))*)$"
)
_POSSIBLE = (
    r"^(\d{4}[-.]\d\d[-.]\d\d\.?|\d\d(-\d\d-|\.\d\d\.)(\d\d){1,2}|\d\d?/\d\d?/\d{4}"
    r"|(19|20)\d\d[-/]\d\d|(\d\d-|\d\d?/)(19|20)\d\d)$"
)
_LOOSE = r"^(\d+[-./]\d\d?[-./]\d+|\d{8})$"
# Of a day's fields, with spaces between them.
_ANY_ORDER = ("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y")
_MONTHS = ("%Y %m", "%m %Y", "%b %Y", "%Y %b", "%Y%m%d")
_BY_ORDER = ("%d %m %Y", "%d %m %y"), ("%m %d %Y", "%m %d %y"), ("%y %m %d",)
_CLOCKS = ("%H:%M:%S", "%H:%M", "%I:%M:%S%p", "%I:%M%p", "%I%p")
_COMPACT = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_NO_DAY = np.datetime64("1900-01-01", "s")  # Where pandas puts a time of day alone.


@dataclasses.dataclass(frozen=True)
class Readings:
    """What some cells can mean. The last axis of each field runs over the cells.

    Attributes:
        by_order: A row of times for each of `ORDERS`, with NaT where there is none.
        is_sure: Where a cell can hardly be anything but a date.
    """

    by_order: np.ndarray
    is_sure: np.ndarray
    has_clock: np.ndarray
    has_no_day: np.ndarray
    has_zone: np.ndarray
    has_short_year: np.ndarray

    def take(self, places: np.ndarray) -> "Readings":
        return Readings(*(field[..., places] for field in vars(self).values()))


def read(cells: pa.Array, codes: str | None, *, loosely: bool) -> Readings:
    """Reads each cell by the `codes` of strptime, or else in the usual spellings.

    Args:
        loosely: Whether to take what could be a version number too.
    """
    lower = pc.utf8_lower(pc.utf8_slice_codeunits(cells, 0, 100)).cast(pa.string())
    lower = pc.replace_substring_regex(lower, _WEEKDAY, "")
    lower = pc.replace_substring_regex(lower, r"(\dt\d\d)(\d\d)(\d\d)", r"\1:\2:\3")
    day, clock, zone, year = pc.extract_regex(lower, _DAY_AND_CLOCK).flatten()
    day = pc.coalesce(pc.binary_join_element_wise(day, year, ""), lower)
    clock = pc.replace_substring_regex(clock.fill_null(""), r"[.,]\d+|\pZ|\.", "")
    has_clock, has_zone = _has(clock, "."), _has(zone.fill_null(""), ".")
    # 09:00-10:00 is a range, and has no zone.
    has_no_day = ~_has(day, ".") & has_clock & ~_has(lower, r"^[^-]{1,5}-\d+(:\d+)?$")

    days = day.dictionary_encode()
    at, distinct = days.indices.to_numpy(), days.dictionary
    is_sure = _has(distinct, _SURE)[at] | (has_clock & ~has_no_day)
    is_taken = is_sure | _has(distinct, _POSSIBLE)[at]
    if loosely or order_of(codes):
        is_taken |= _has(distinct, _LOOSE)[at]
    by_order = np.where(is_taken, _days(distinct)[:, at], np.datetime64("NaT", "s"))
    by_order[:, has_no_day] = _NO_DAY
    by_order += _since_midnight(clock)
    is_short = ~has_no_day & ~_has(distinct, r"\d{4}")[at]
    found = Readings(by_order, is_sure, has_clock, has_no_day, has_zone, is_short)
    if codes:
        fits = ~np.isnat(values := _by_codes(cells, codes))
        by_order[:, fits], is_sure[fits] = values[fits], True
        has_no_day[fits], has_clock[fits] = not _has_day(codes), _has_clock(codes)
        has_zone[fits], is_short[fits] = "%z" in codes.lower(), "%y" in codes
    found.is_sure[np.isnat(by_order).all(axis=0)] = False
    return found


def order_of(codes: str | None) -> str | None:
    """Returns which of day, month and a year of two digits a format has first."""
    found = re.findall("%([dmyY])", codes or "")
    if "d" not in found or "m" not in found:
        return None
    return dict(zip("dmy", ORDERS, strict=True)).get(found[0])


def of_numbers(numbers: np.ndarray, kind: str) -> tuple[np.ndarray, bool, bool]:
    """Returns the times, and whether they have a day and a time of day."""
    if kind == "unix":
        return _after("1970-01-01", numbers // _unix_unit(numbers)), True, True
    if kind == "excel":
        values = _after("1899-12-30", np.round(numbers * 86400))
        has_day = bool((np.abs(numbers - 0.5) > 0.5).any())
        return values, has_day, not has_day or bool((numbers % 1 > 0).any())
    # As a number, it may have lost a leading zero.
    width = len(datetime.datetime(2000, 1, 1).strftime(kind))
    digits = pc.utf8_lpad(pa.array(np.char.mod("%.0f", numbers)), width, "0")
    return _by_codes(digits, kind), _has_day(kind), _has_clock(kind)


def likely_format(numbers: np.ndarray) -> str | None:
    """Says how numbers stand for dates, if only one way gives days near the present."""
    if np.isnan(numbers).all():
        return None
    low, high = np.nanquantile(numbers, [0.05, 0.95], method="nearest")
    digits = len(f"{low:.0f}")
    if 19 <= low / 10 ** (digits - 2) <= high / 10 ** (digits - 2) < 23:
        if digits in _COMPACT:
            return _COMPACT[digits]
        if digits == 10 and low >= 1.99e9:  # As likely to be %Y%m%d%H.
            return None
    if 25_569 <= low <= high < 73_051:  # The years 1970 to 2099.
        return "excel"
    unit = _unix_unit(numbers)
    return "unix" if 3e8 <= low / unit <= high / unit < 4.1e9 else None


def _days(days: pa.Array) -> np.ndarray:
    """Returns a row for each of `ORDERS`."""
    is_likely = _has(days, r"\d")
    fields = np.full(len(days), "", object)
    fields[is_likely] = [
        " ".join(re.findall(rf"\d+|{_MONTH}", day))
        for day in days.filter(is_likely).to_pylist()
    ]
    plain = _first_fit(fields, _ANY_ORDER + _MONTHS)
    fields[~np.isnat(plain)] = ""
    return np.fmin(plain, [_first_fit(fields, formats) for formats in _BY_ORDER])


def _since_midnight(clocks: pa.Array) -> np.ndarray:
    encoded = clocks.dictionary_encode()
    cells = np.asarray(encoded.dictionary)
    since = _first_fit(cells, _CLOCKS) - _NO_DAY
    since[cells == ""] = 0
    since[np.isin(cells, ["24:00", "24:00:00"])] = 86400
    return since[encoded.indices.to_numpy()]


def _first_fit(cells: np.ndarray, formats: Sequence[str]) -> np.ndarray:
    values = np.full(len(cells), np.datetime64("NaT", "s"))
    for codes in formats:
        if (left := np.isnat(values) & (cells != "")).any():
            times = pd.to_datetime(cells[left], format=codes, errors="coerce")
            values[left] = times.tz_localize(None).as_unit("s")
    return values


def _by_codes(cells: pa.Array, codes: str) -> np.ndarray:
    # pandas would take "now" and "today" in any format.
    text = np.where(_has(cells, r"^\D*\d.{0,99}$"), np.asarray(cells), "")
    try:
        if "%z" not in codes.lower():
            return _first_fit(text, [codes])
        # It reads only one zone at a time.
        return np.concatenate([_first_fit(cell, [codes]) for cell in text[:, None]])
    except (ValueError, re.error) as error:
        raise errors.Error(f"--date_format={codes} cannot be used: {error}") from None


def _unix_unit(numbers: np.ndarray) -> float:
    usual = np.nanmedian(np.abs(numbers))
    return next((unit for unit in (1, 1e3, 1e6) if usual < 1e10 * unit), 1e9)


def _after(start: str, seconds: np.ndarray) -> np.ndarray:
    seconds = np.where(np.abs(seconds) < 5e10, seconds, np.nan)
    return np.datetime64(start, "s") + seconds.astype("m8[s]")


def _has(cells: pa.Array, pattern: str) -> np.ndarray:
    return np.array(pc.match_substring_regex(cells, pattern))


def _has_day(codes: str) -> bool:
    return bool(re.search("%[dmbBjyYGcx]", codes))


def _has_clock(codes: str) -> bool:
    return bool(re.search("%[HIMScX]", codes))
