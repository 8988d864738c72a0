"""The ways in which people write dates and times.

Patterns tell which spelling a cell has, and pandas parses it.
"""

import dataclasses
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

ORDERS = "day", "month", "year"
NO_TIME = np.datetime64("NaT", "s")
# Times of day that have no date are put on this one.
NO_DAY = np.datetime64("0001-01-01", "s")
A_DAY = np.timedelta64(1, "D")

_MONTH = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_WEEKDAY = (
    r"(?:(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?\.?,? +)?"
)
_HALF = r"[\pZ]?[ap]\.?m\.?"
_CLOCK = rf"\d\d?(?::\d\d?:\d\d?|:\d\d)(?:{_HALF})?|\d\d?(?:\.\d\d)?{_HALF}"
_FRACTION = r"[.,]\d+"
_ZONE = (
    r"(?: ?(?:z|ut|utc|gmt|[a-z]{1,3}[sd]?t|msk))?(?: ?[-+]\d\d?(?::?\d\d)?)?"
    r"(?: [a-z]{3,4}| \([a-z ]+\)|(?: |\[)[a-z]+/[a-z_/]+\]?)?"
)
_TIME = rf"(?:{_CLOCK})(?:{_FRACTION}(?:{_HALF})?)?"
_BEFORE_TIME = r"(?:t|,? +(?:at +|- +)?|[:_])"
_TWO_ORDERS = r"\d\d?(?:/\d\d?/|-\d\d?-|\. ?\d\d?\. ?)(?:\d{4}|\d\d)"

RESEMBLES_DATE = rf"(?i){_WEEKDAY}{_TWO_ORDERS}(?:{_BEFORE_TIME}{_TIME}{_ZONE})?"
# Every cell that `read` takes has a match, and little other text has.
LIKELY = rf"(?i)\d[-/.:t年] ?\d|\d{_HALF}|\d.{{0,6}}{_MONTH}|{_MONTH}.{{0,3}}\d"

_LONGEST = 100
_ISO = r"^\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[-+]\d\d:?\d\d)?$"
_DATE_AND_TIME = (
    rf"^{_WEEKDAY}(?:(?P<date>.*?){_BEFORE_TIME})??(?P<time>{_TIME}){_ZONE}"
    r"(?P<year> \d{4})?$"
)
_SPAN = rf"(?i)^{_WEEKDAY}\d\d?(:\d\d)?({_HALF})? ?-\d\d?(:\d\d)?$"  # Not a zone.
_YEAR = r"(?:1[6-9]|2[01])\d\d"
_RECENT = r"(?:19|20)\d\d"
_NTH = r"\d\d?(?:st|nd|rd|th|\.)?"
_GAP = r"(?:[-/]|\.?,? *)"


@dataclasses.dataclass(frozen=True)
class _Spelling:
    """Of a date without a time.

    Attributes:
        codes: Of its fields, for each of `ORDERS` or for all.
        is_sure: Whether no code, range or version number looks like it.
    """

    pattern: str
    codes: tuple[str, ...]
    is_sure: bool = True


_SHORT = "%d %m %y", "%m %d %y", "%y %m %d"
_SPELLINGS = (
    _Spelling(rf"{_YEAR}(-\d\d?-|/\d\d?/|\. \d\d?\. |年\d\d?月)\d\d?[.日]?",
              ("%Y %m %d",)),
    _Spelling(rf"{_YEAR}\.\d\d\.\d\d\.?", ("%Y %m %d",), is_sure=False),
    _Spelling(rf"\d\d?(/\d\d?/|-\d\d?-|\. ?\d\d?\. ?){_YEAR}",
              ("%d %m %Y", "%m %d %Y", "")),
    _Spelling(r"\d\d?/\d\d?/\d\d", _SHORT),
    _Spelling(r"\d\d(-\d\d-|\.\d\d\.)\d\d", _SHORT, is_sure=False),
    _Spelling(rf"{_RECENT}[-/]\d\d", ("%Y %m",), is_sure=False),
    _Spelling(rf"(\d\d-|\d\d?/){_RECENT}", ("%m %Y",), is_sure=False),
    _Spelling(rf"{_NTH}{_GAP}(of )?{_MONTH}{_GAP}{_YEAR}", ("%d %b %Y",)),
    _Spelling(rf"{_NTH}{_GAP}{_MONTH}{_GAP}\d\d", ("%d %b %y",)),
    _Spelling(rf"{_MONTH}{_GAP}{_NTH}([-/]|,? +|,){_YEAR}", ("%b %d %Y",)),
    _Spelling(rf"{_MONTH}{_GAP}{_NTH}([-/]|,? +|,)\d\d", ("%b %d %y",)),
    _Spelling(rf"{_YEAR}{_GAP}{_MONTH}{_GAP}\d\d?", ("%Y %b %d",)),
    _Spelling(rf"{_MONTH}{_GAP}{_YEAR}", ("%b %Y",)),
    _Spelling(rf"{_YEAR}{_GAP}{_MONTH}", ("%Y %b",)),
)  # fmt: skip
# These are dates only beside a time, or where the user says so.
_LOOSE_SPELLINGS = (
    _Spelling(rf"{_YEAR}\.\d\d?\.\d\d?", ("%Y %m %d",)),
    _Spelling(r"\d\d?(-\d\d?-|\.\d\d?\.)\d\d", _SHORT),
)
_FIELD = re.compile(r"\d+|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec")


@dataclasses.dataclass(frozen=True)
class Readings:
    """What some cells can mean.

    Attributes:
        by_order: A row of times for each of `ORDERS`, with NaT where there is none.
        has_time: Where a time of day is written.
        is_sure: Where a cell can hardly be anything but a date.
    """

    by_order: np.ndarray
    has_time: np.ndarray
    is_sure: np.ndarray


def read(cells: pa.Array, loosely: bool) -> Readings:
    """Takes the time as the clock showed it, and drops zones and fractions."""
    date, time = _split(cells)
    has_time = np.asarray(pc.not_equal(time, ""))
    dates, times = date.dictionary_encode(), time.dictionary_encode()
    days, is_sure, is_loose = (
        each[..., dates.indices.to_numpy()] for each in _days(dates.dictionary)
    )
    values = days + _clock(times.dictionary)[times.indices.to_numpy()]
    is_alone = days[0] == NO_DAY
    values[:, is_alone & (values[0] == NO_DAY + A_DAY)] = NO_DAY
    values[:, (is_alone | (is_loose & (not loosely))) & ~has_time] = NO_TIME
    values[:, np.asarray(pc.match_substring_regex(cells, _SPAN))] = NO_TIME
    return Readings(values, has_time, is_sure | (has_time & ~is_alone))


def parsed(cells: np.ndarray, codes: str) -> np.ndarray:
    """NaT where a cell is not as the codes of `strptime` say."""
    times = pd.to_datetime(cells, format=codes, errors="coerce", cache=False)
    return times.to_numpy().astype("datetime64[s]")


def _split(cells: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Each cell's date and time. Either may be empty."""
    if pc.all(pc.match_substring_regex(cells, _ISO)).as_py():  # Ten times as fast.
        slices = pc.utf8_slice_codeunits
        return slices(cells, 0, 10), slices(cells, 11, 19)
    cells = pc.utf8_lower(pc.utf8_slice_codeunits(cells, 0, _LONGEST))
    cells = pc.replace_substring_regex(
        cells.cast(pa.string()),
        r"^(\d{4})(\d\d)(\d\d)t(\d\d)(\d\d)(\d\d)",
        r"\1-\2-\3t\4:\5:\6",
    )
    parts = pc.extract_regex(cells, _DATE_AND_TIME)
    date, time, year = parts.flatten()
    date = pc.coalesce(pc.binary_join_element_wise(date, year, ""), cells)
    if pc.any(pc.match_substring_regex(time, r":\d+:\d+[.,]")).as_py():
        time = pc.replace_substring_regex(time, rf"(:\d+:\d+){_FRACTION}", r"\1")
    return date, pc.fill_null(time, "")


def _days(dates: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The days by order, where their spelling is sure, and where it is loose."""
    days = np.full((len(ORDERS), len(dates)), NO_TIME)
    days[:, np.asarray(pc.equal(dates, ""))] = NO_DAY
    is_known, is_sure, is_loose = np.zeros((3, len(dates)), bool)
    for spelling in _SPELLINGS + _LOOSE_SPELLINGS:
        pattern = f"^{_WEEKDAY}(?:{spelling.pattern})$"
        found = np.asarray(pc.match_substring_regex(dates, pattern)) & ~is_known
        if found.any():
            cells = dates.filter(found).to_pylist()
            fields = np.array([" ".join(_FIELD.findall(c)) for c in cells], object)
            days[:, found] = [
                parsed(fields, codes) if codes else np.full(len(fields), NO_TIME)
                for codes in spelling.codes
            ]
            is_known |= found
            is_loose[found] = spelling in _LOOSE_SPELLINGS
            is_sure[found] = spelling.is_sure & ~is_loose[found]
    return days, is_sure, is_loose


def _clock(times: pa.Array) -> np.ndarray:
    """The time since midnight, which is none for an empty cell."""
    times = pc.replace_substring_regex(times, r"\pZ|\.(m|$)", r"\1")
    cells = np.asarray(times)
    midnight = np.datetime64("1900-01-01", "s")
    since = np.full(len(cells), np.timedelta64("NaT", "s"))
    since[cells == ""] = np.timedelta64(0, "s")
    since[(cells == "24:00") | (cells == "24:00:00")] = A_DAY
    for codes in "%H:%M:%S", "%H:%M", "%I:%M:%S%p", "%I:%M%p", "%I.%M%p", "%I%p":
        if (left := np.isnat(since)).any():
            since[left] = parsed(cells[left], codes) - midnight
    return since
