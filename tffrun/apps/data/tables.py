"""Reads tables into columns of numbers, text and dates, and says what it assumed."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from tffrun import errors
from tffrun.apps.data import date_order, dates, decimals, delimited, parquet, sheets
from tffrun.apps.data.cells import Cells, count
from tffrun.apps.data.records import Columns, ReadOptions, Records, is_missing, listing

_log = logging.getLogger(__name__)

_MOST_WARNINGS = 20


def read(path: Path, options: ReadOptions) -> Records:
    """Reads one table. Numbers are float64, and NaN where a cell is empty."""
    return Table([_sheet(path, options)], options).records()


def read_clients(paths: Sequence[Path], options: ReadOptions) -> Records:
    """Reads a table a client. Without a client column, a file's name is the id."""
    table = Table([_sheet(path, options) for path in paths], options)
    records = table.records()
    if records.owners is not None:
        return records
    return records.owned_by(np.array(client_ids(paths), object)[table.files])


def client_ids(paths: Sequence[Path]) -> list[str]:
    """The files' names without their suffixes."""
    by_id: dict[str, Path] = {}
    for path in paths:
        client = sheets.unpacked(path).stem
        if by_id.setdefault(client, path) != path:
            raise errors.Error(
                f"{by_id[client]} and {path} would both be client {client!r}."
            )
    return list(by_id)


def _sheet(path: Path, options: ReadOptions) -> sheets.Sheet:
    return (parquet if sheets.is_parquet(path) else delimited).read(path, options)


class Table:
    """Sheets end to end, so that a column is of one kind in all of them.

    Attributes:
        files: The number of each row's sheet.
    """

    def __init__(
        self, parts: list[sheets.Sheet], options: ReadOptions, quiet: bool = False
    ) -> None:
        first = parts[0]
        options.check(first.cells, first.path)
        ignored = {n for sheet in parts for n in sheet.cells if options.ignores(n)}
        self._names = dict.fromkeys(n for n in first.cells if n not in ignored)
        for sheet in parts[1:]:
            if odd := self._names.keys() ^ (sheet.cells.keys() - ignored):
                raise errors.Error(
                    f"Only one of {first.path} and {sheet.path} has the columns "
                    f"{listing(sorted(odd))}."
                )
        self._sheets, self._options = parts, options
        self._warnings_left = 0 if quiet else _MOST_WARNINGS
        self.files = np.repeat(np.arange(len(parts)), [len(s.lines) for s in parts])

    def records(self) -> Records:
        """Takes the cells out of the sheets, so it can be called once."""
        options = self._options
        kept = [n for n in options.written_columns if n in self._sheets[0].cells]
        written = {n: Cells.alone(self._cells(n)).written() for n in kept}
        values: Columns = {}
        numeric, orders, owners = {}, {}, None
        for name, cells in self._take_cells():
            if name == options.client_column:
                owners = self._owners(name, cells)
            elif any(name in sheet.arrays for sheet in self._sheets):
                values[name] = self._array(name)
            elif dates.is_wanted(name, options) and (found := self._dates(name, cells)):
                values[name], orders[name] = found.values, found.order
            elif self._is_numeric(name, cells):
                numeric[name] = cells
                self._point_out_dates(name, cells)
            elif found := self._dates(name, cells):
                values[name], orders[name] = found.values, found.order
            else:
                values[name] = self._text(name, cells)
        values |= self._numbers(numeric)
        values = {name: values[name] for name in self._names if name in values}
        for name, column in values.items():
            if column.ndim == 1 and (empty := is_missing(column)).any():
                self._warn(empty, name, "no value", "in this column")
        return Records(values, owners, orders, written)

    def _cells(self, name: str) -> pa.ChunkedArray:
        return pa.chunked_array([c for s in self._sheets for c in s.cells[name].chunks])

    def _take_cells(self) -> Iterator[tuple[str, Cells]]:
        columns = {name: self._cells(name) for name in self._names}
        for sheet in self._sheets:
            sheet.cells.clear()
        for name, cells in Cells.of(columns, list(columns)):
            del columns[name]
            yield name, cells

    def _owners(self, name: str, cells: Cells) -> np.ndarray:
        owners = cells.text(as_bytes=False)
        if (empty := owners == "").any():
            raise errors.Error(f"{self._place(name, empty)}: the client's id is empty.")
        return owners

    def _array(self, name: str) -> np.ndarray:
        shapes = [name in s.arrays and s.arrays[name].shape[1:] for s in self._sheets]
        for sheet, shape in zip(self._sheets, shapes, strict=True):
            if shape != shapes[0]:
                raise errors.Error(
                    f"Column {name!r} has one shape in {self._sheets[0].path}, and "
                    f"another in {sheet.path}."
                )
        return np.concatenate([sheet.arrays.pop(name) for sheet in self._sheets])

    def _dates(self, name: str, cells: Cells) -> dates.Dates | None:
        if not dates.is_allowed(name, self._names, self._options):
            return None
        column = date_order.Column(name, cells, self.files, self._places(name))
        return dates.read(column, self._options)

    def _point_out_dates(self, name: str, cells: Cells) -> None:
        is_open = dates.is_allowed(name, self._names, self._options)
        if is_open and dates.may_be_meant(name, cells.with_point):
            finding = "read as numbers; if they are dates, name it in --date_columns"
            self._warn(~cells.missing, name, finding, "in this column")

    def _is_numeric(self, name: str, cells: Cells) -> bool:
        if name in self._options.text_columns:
            return False
        is_fixed = name in self._options.number_columns
        typed = {s.is_number[name] for s in self._sheets if name in s.is_number}
        if False in typed and not is_fixed:
            return False
        number = ~(np.isnan(cells.with_point) & np.isnan(cells.with_comma))
        other = ~(number | cells.missing)
        if not other.any():
            return True
        if is_fixed or typed or number.sum() >= other.sum():
            unlike = "which the column must hold"
            if not is_fixed and not typed:
                unlike = "unlike most of the column"
            raise errors.Error(
                f"{self._place(name, other)}: {cells[other.argmax()]!r} is not a "
                f"number, {unlike} ({count(other, self.files, 'like it')}). Mend or "
                "empty it, or name the column in --text_columns or --ignore_columns."
            )
        return False

    def _text(self, name: str, cells: Cells) -> np.ndarray:
        is_asked = name in self._options.text_columns
        if not is_asked and (resembling := cells.resemble_numbers()).any():
            cell = cells[resembling.argmax()]
            finding = f"{cell!r} is read as text, like the rest of its column"
            self._warn(resembling, name, finding, "like it")
        return cells.text(as_bytes=True)

    def _numbers(self, columns: dict[str, Cells]) -> Columns:
        """A column's own cells prove its decimal mark, or else the file's others do."""
        proofs = {n: decimals.proofs(c, self.files) for n, c in columns.items()}
        in_file = np.any(list(proofs.values()), axis=0)
        separators = [sheet.separator for sheet in self._sheets]
        return {
            name: decimals.numbers(
                columns.pop(name),
                self.files,
                separators,
                np.where(own.any(axis=0), own, in_file),
                self._options.decimal,
                self._places(name),
            )
            for name, own in proofs.items()
        }

    def _warn(self, rows: np.ndarray, name: str, finding: str, counted: str) -> None:
        self._warnings_left -= 1
        if self._warnings_left >= 0:
            place, many = self._place(name, rows), count(rows, self.files, counted)
            more = "" if self._warnings_left else " No more of these are shown."
            _log.warning("%s: %s (%s).%s", place, finding, many, more)

    def _places(self, name: str) -> Callable[[np.ndarray], str]:
        return functools.partial(self._place, name)

    def _place(self, name: str, rows: np.ndarray) -> str:
        """Where the first of the marked rows is."""
        row = rows.argmax()
        file = self.files[row]
        start = np.searchsorted(self.files, file)
        return f"{self._sheets[file].place(row - start)}, column {name!r}"
