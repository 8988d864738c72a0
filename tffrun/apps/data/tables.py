"""Reads tables into columns of numbers and of text, and says what it assumed."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from tffrun import errors
from tffrun.apps.data import sheets
from tffrun.apps.data.cells import Cells
from tffrun.apps.data.records import ReadOptions, Records, listing

_log = logging.getLogger(__name__)


def read(path: Path, options: ReadOptions) -> Records:
    """Reads one table. Numbers are float64, and NaN where a cell is empty."""
    return _Table([sheets.read(path, options)], options).records()


def read_clients(paths: Sequence[Path], options: ReadOptions) -> Records:
    """Reads a table a client. Without a client column, a file's name is the id."""
    table = _Table([sheets.read(path, options) for path in paths], options)
    records = table.records()
    if records.owners is not None:
        return records
    by_id: dict[str, Path] = {}
    for path in paths:
        if by_id.setdefault(path.stem, path) != path:
            raise errors.Error(
                f"{by_id[path.stem]} and {path} would both be client {path.stem!r}."
            )
    return Records(records.columns, np.array(list(by_id), object)[table.files])


class _Table:
    """Sheets end to end, so that a column is of one kind in all of them."""

    def __init__(self, parts: list[sheets.Sheet], options: ReadOptions) -> None:
        first = parts[0]
        options.check(first.cells, first.path)
        self._names = [n for n in first.cells if n not in options.ignore_columns]
        for sheet in parts[1:]:
            odd = set(self._names) ^ (sheet.cells.keys() - options.ignore_columns)
            if odd:
                raise errors.Error(
                    f"Only one of {first.path} and {sheet.path} has the columns "
                    f"{listing(sorted(odd))}."
                )
        self._sheets = parts
        self._options = options
        self.files = np.repeat(np.arange(len(parts)), [len(s.lines) for s in parts])

    def records(self) -> Records:
        columns = {name: self._take_cells(name) for name in self._names}
        owners = None
        if (name := self._options.client_column) in columns:
            owners = columns.pop(name).text(as_bytes=False)
            if (owners == "").any():
                place = self._place(owners == "", name)
                raise errors.Error(f"{place}: the client's id is empty.")
        numeric = {n: c for n, c in columns.items() if self._is_numeric(n, c)}
        in_file = np.any([self._notations(c) for c in numeric.values()], axis=0)
        values = {
            name: self._numbers(name, cells, in_file)
            if name in numeric
            else cells.text(as_bytes=True)
            for name, cells in columns.items()
        }
        for name, column in values.items():
            empty = np.isnan(column) if name in numeric else column == b""
            if empty.any():
                place = self._place(empty, name)
                _log.warning("%s: no value (%d in this column).", place, empty.sum())
        return Records(values, owners)

    def _take_cells(self, name: str) -> Cells:
        chunks = [c for sheet in self._sheets for c in sheet.cells.pop(name).chunks]
        return Cells(pa.chunked_array(chunks))

    def _is_numeric(self, name: str, cells: Cells) -> bool:
        if name in self._options.text_columns:
            return False
        number = ~(np.isnan(cells.with_point) & np.isnan(cells.with_comma))
        other = ~(number | cells.missing)
        if not other.any():
            return True
        if number.sum() >= other.sum():
            raise errors.Error(
                f"{self._place(other, name)}: {cells[other.argmax()]!r} is not a "
                f"number, unlike most of the column ({other.sum()} like it). Mend "
                "or empty it, or name the column in --text_columns or --ignore_columns."
            )
        if (resembling := cells.resemble_numbers()).any():
            _log.warning(
                "%s: %r is read as text, like the rest of its column (%d like it).",
                self._place(resembling, name),
                cells[resembling.argmax()],
                resembling.sum(),
            )
        return False

    def _notations(self, cells: Cells) -> np.ndarray:
        """For each file, whether a cell proves a decimal point, and a comma."""
        point, comma = ~np.isnan(cells.with_point), ~np.isnan(cells.with_comma)
        proofs = point & ~comma, comma & ~point
        count = len(self._sheets)
        return np.array([np.bincount(self.files[p], None, count) > 0 for p in proofs])

    def _numbers(self, name: str, cells: Cells, in_file: np.ndarray) -> np.ndarray:
        """Reads 1,234 as the user, the column, the file or its format says."""
        in_column = self._notations(cells)
        point, comma = np.where(in_column.any(axis=0), in_column, in_file)
        if decimal := self._options.decimal:
            comma = np.full_like(comma, decimal == ",")
            point = ~comma
        parquet = np.array([sheet.separator is None for sheet in self._sheets])
        use_comma = (comma & ~point & ~parquet)[self.files]
        values = np.where(use_comma, cells.with_comma, cells.with_point)

        if (odd := np.isnan(values) & ~cells.missing).any():
            raise errors.Error(
                f"{self._place(odd, name)}: {cells[odd.argmax()]!r} does not have the "
                f"decimal mark of {'--decimal' if decimal else 'the cells around it'}."
            )
        # Without proof, 1.234 has a point unless semicolons hint at a comma.
        semicolons = np.array([sheet.separator == ";" for sheet in self._sheets])
        gap = np.abs(cells.with_point) - np.abs(cells.with_comma)
        doubt = (gap > 0) | ((gap < 0) & semicolons[self.files])
        if (doubt := doubt & (point == comma)[self.files]).any():
            row = doubt.argmax()
            raise errors.Error(
                f"{self._place(doubt, name)}: {cells[row]!r} can be "
                f"{cells.with_point[row]:g} or {cells.with_comma[row]:g}. Say which "
                "mark starts the decimals, with --decimal=. or --decimal=,"
            )
        return values

    def _place(self, rows: np.ndarray, name: str) -> str:
        """Where the first of the marked rows is."""
        row = rows.argmax()
        file = self.files[row]
        start = np.searchsorted(self.files, file)
        return f"{self._sheets[file].place(row - start)}, column {name!r}"
