"""A column's cells as text, and the numbers that they may spell."""

import dataclasses
import functools
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tffrun import errors
from tffrun.records.sheets import Sheet

_CELLS_AT_ONCE = 100_000
_MISSING = r"(?i)^(|na|n/a|#n/a|nan|null|none|\?|[-+]?(inf|infinity|∞))$"
_POINT_MAY_GROUP = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"  # As in 1.250.
_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"


class _Distinct:
    """The distinct cells of one or more columns. Each is looked at only once."""

    def __init__(self, cells: pa.Array) -> None:
        self.cells = cells
        self._found: dict[str, np.ndarray] = {}

    def matching(self, pattern: str) -> np.ndarray:
        if pattern not in self._found:
            matches = pc.match_substring_regex(self.cells, pattern)
            self._found[pattern] = np.asarray(matches)
        return self._found[pattern]

    def numbers(self, mark: str) -> np.ndarray:
        if mark not in self._found:
            self._found[mark] = self._parsed(mark)
        return self._found[mark]

    def _parsed(self, mark: str) -> np.ndarray:
        grouping = f"[{',' if mark == '.' else '.'}{_SPACES}]"
        whole = rf"(\d+|[1-9]\d{{0,2}}({grouping}\d{{3}})+)"
        number = rf"^[-+−]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+−]?\d+)?$"  # noqa: RUF001
        is_number = self.matching(number)
        cells = self.cells.filter(is_number)
        cells = pc.replace_substring(cells, "\N{MINUS SIGN}", "-")
        if pc.any(pc.match_substring_regex(cells, grouping)).as_py():
            cells = pc.replace_substring_regex(cells, grouping, "")
        values = np.full(len(is_number), np.nan)
        values[is_number] = pc.replace_substring(cells, mark, ".").cast(pa.float64())
        return np.where(np.isinf(values), np.nan, values)


@dataclasses.dataclass(frozen=True)
class Cells:
    """One column of a sheet. What its methods return has an entry for each row."""

    name: str
    sheet: Sheet
    _distinct: _Distinct
    _codes: np.ndarray

    @classmethod
    def of(cls, sheet: Sheet, names: Sequence[str]) -> Iterator["Cells"]:
        """Yields those columns. Short ones are quicker to look at together."""
        step = max(_CELLS_AT_ONCE // max(sheet.count, 1), 1)
        for group in (names[at : at + step] for at in range(0, len(names), step)):
            columns = [_as_text(sheet.columns[name]) for name in group]
            cells = pa.chunked_array([chunk for c in columns for chunk in c.chunks])
            encoded = cells.combine_chunks().dictionary_encode()
            distinct = _Distinct(encoded.dictionary)
            codes = encoded.indices.to_numpy().reshape(len(group), -1)
            for name, own in zip(group, codes, strict=True):
                yield cls(name, sheet, distinct, own)

    def __getitem__(self, row: int | np.integer) -> str:
        return self._distinct.cells[self._codes[row]].as_py()

    @functools.cached_property
    def files(self) -> np.ndarray:
        """The number of each row's file."""
        sizes = np.diff([*self.sheet.starts, self.sheet.count])
        return np.repeat(np.arange(len(sizes)), sizes)

    @functools.cached_property
    def missing(self) -> np.ndarray:
        """Where a cell is empty, is a usual word for that, or is infinite."""
        return self.matching(_MISSING)

    def matching(self, pattern: str) -> np.ndarray:
        return self._distinct.matching(pattern)[self._codes]

    def numbers(self, mark: str) -> np.ndarray:
        """Returns the values if `mark` starts the decimals, and NaN for other cells."""
        return self._distinct.numbers(mark)[self._codes]

    def distinct(self) -> tuple[pa.Array, np.ndarray]:
        """Returns the distinct cells, and which of them each row has."""
        codes, own = pd.factorize(self._codes)
        return self._distinct.cells.take(own), codes

    def without(self, words: Sequence[str]) -> "Cells":
        """Empties the cells that are one of `words`."""
        if not words:
            return self
        cells, codes = self.distinct()
        cells = pc.if_else(pc.is_in(cells, pa.array(words, cells.type)), "", cells)
        return Cells(self.name, self.sheet, _Distinct(cells), codes)

    def mapped(self, function: Any) -> np.ndarray:
        """Returns an array of objects, with `function` of each cell."""
        cells, codes = self.distinct()
        return np.array(list(map(function, cells.to_pylist())), object)[codes]

    def in_each_file(self, rows: np.ndarray) -> np.ndarray:
        """Counts the marked rows of each file."""
        return np.bincount(self.files[rows], minlength=len(self.sheet.starts))

    def first(self, rows: np.ndarray) -> str:
        """Starts a message with the place and the cell of the first marked row."""
        row = int(rows.argmax())
        return f"{self.sheet.place(row)}, column {self.name!r}: {self[row]!r}"

    def counted(self, rows: np.ndarray) -> str:
        """Says how many rows are marked, for a message that names the first."""
        here, *others = filter(None, self.in_each_file(rows))
        if self.sheet.is_part:
            return f"{here} or more like it"
        if not others:
            return f"{here} like it"
        files = "file" if len(others) == 1 else "files"
        return f"{here} like it, and {sum(others)} in {len(others)} other {files}"


def plain_numbers(column: pa.ChunkedArray) -> tuple[np.ndarray, bool] | None:
    """Reads cells that are all empty or numbers with no doubt about their mark.

    This takes a fraction of the time and the memory of `Cells`. It also returns whether
    a cell has a decimal point, and None for other columns.
    """
    try:
        values = pc.if_else(pc.equal(column, ""), None, column).cast(pa.float64())
    except pa.ArrowException:
        return None
    pointed = column.filter(pc.match_substring(column, "."))[:_CELLS_AT_ONCE]
    # If no cell has a point, Arrow's `all` gives None.
    if pc.all(pc.match_substring_regex(pointed, _POINT_MAY_GROUP)).as_py():
        return None
    return values.to_numpy(), len(pointed) > 0


def needing_each_mark(cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    """Marks the cells that are numbers only with a decimal point, or only a comma."""
    point, comma = (~np.isnan(cells.numbers(mark)) for mark in ".,")
    return point & ~comma, comma & ~point


def mark_proofs(cells: Cells) -> np.ndarray:
    """For each file, whether a cell needs a decimal point, and whether one a comma."""
    return np.array([cells.in_each_file(rows) > 0 for rows in needing_each_mark(cells)])


def as_numbers(cells: Cells, proofs: np.ndarray, decimal: str | None) -> np.ndarray:
    """Reads the cells by --decimal, or else by what `mark_proofs` has found."""
    point, comma = proofs
    if decimal:
        comma = np.full_like(comma, decimal == ",")
        point = ~comma
    separators = np.array(cells.sheet.separators, object)
    is_typed = separators == None  # noqa: E711
    with_point, with_comma = cells.numbers("."), cells.numbers(",")
    values = np.where((comma & ~point & ~is_typed)[cells.files], with_comma, with_point)
    if (odd := np.isnan(values) & ~cells.missing).any():
        source = "--decimal" if decimal else "the cells around it"
        raise errors.Error(
            f"{cells.first(odd)} does not have the decimal mark of {source}."
        )
    # Without proof, 1.234 has a point unless semicolons hint at a comma.
    gap = np.abs(with_point) - np.abs(with_comma)
    doubt = (gap > 0) | ((gap < 0) & (separators == ";")[cells.files])
    if (doubt := doubt & (point == comma)[cells.files]).any():
        row = doubt.argmax()
        raise errors.Error(
            f"{cells.first(doubt)} can be {with_point[row]:g} or {with_comma[row]:g}. "
            "Say which mark starts the decimals, with --decimal=. or --decimal=,"
        )
    return values


def spelled_one_way(text: str) -> str:
    """Gives accents and spaces one of their several encodings."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


def _as_text(values: Any) -> pa.ChunkedArray:
    if isinstance(values, np.ndarray):
        values = values.ravel()
        if values.dtype.kind != "O":
            values = values if values.dtype.kind == "S" else values.astype(str)
        text = pa.chunked_array([pa.array(values, pa.large_binary())])
        return pc.utf8_trim_whitespace(text.cast(pa.large_string()))
    return values.cast(pa.large_string()).fill_null("")
