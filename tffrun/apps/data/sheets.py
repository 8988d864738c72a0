"""Finds the header and the cells in a CSV, TSV or Parquet file."""

import codecs
import collections
import contextlib
import csv
import dataclasses
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tffrun import errors
from tffrun.apps.data.records import ReadOptions, column_name

_log = logging.getLogger(__name__)

PARQUET_SUFFIXES = (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *PARQUET_SUFFIXES)

# A comma comes last, because it also turns up inside numbers.
_SEPARATORS = "\t;|,"
_SAMPLE_LINES = 200
_CELLS_A_CHUNK = 500_000
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt):?", re.IGNORECASE)

_Row = tuple[int, list[str]]


@dataclasses.dataclass(frozen=True)
class Sheet:
    """One file's cells as trimmed text.

    Attributes:
        lines: The line on which each row starts; in Parquet, the row's number.
        separator: None for Parquet.
    """

    path: Path
    cells: dict[str, pa.ChunkedArray]
    lines: np.ndarray
    separator: str | None

    def place(self, row: int) -> str:
        return f"{self.path}, {'line' if self.separator else 'row'} {self.lines[row]}"


def read(path: Path, options: ReadOptions) -> Sheet:
    if path.suffix.lower() in PARQUET_SUFFIXES:
        sheet = _read_parquet(path, options)
    else:
        sheet = _read_delimited(path, options)
    if not len(sheet.lines):
        raise errors.Error(f"{path} has no rows below its header.")
    return sheet


def _read_parquet(path: Path, options: ReadOptions) -> Sheet:
    with opened_parquet(path) as file:
        table = file.read()
    cells = {}
    for name, written in parquet_names(table.column_names, path).items():
        column = table[written]
        if name in options.ignore_columns:
            column = pa.chunked_array([pa.nulls(len(column))])
        cells[name] = parquet_text(column, name, path)
    return Sheet(path, cells, np.arange(1, table.num_rows + 1), None)


@contextlib.contextmanager
def opened_parquet(
    path: Path, metadata: pq.FileMetaData | None = None
) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, metadata=metadata) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise errors.Error(f"{path} is not a readable Parquet file: {error}") from None


def parquet_names(header: list[str], path: Path) -> dict[str, str]:
    """Each column's name, with the way that the file writes it."""
    names = zip(_names(header, str(path)), header, strict=True)
    # Without pandas' row numbers.
    return {n: written for n, written in names if not n.startswith("__index_level_")}


def parquet_text(column: pa.ChunkedArray, name: str, path: Path) -> pa.ChunkedArray:
    try:
        return pc.utf8_trim_whitespace(pc.fill_null(column.cast(pa.string()), ""))
    except pa.ArrowException:
        raise errors.Error(
            f"{path}: column {name!r} holds {column.type}, not numbers or text. "
            "Leave it out with --ignore_columns."
        ) from None


def _read_delimited(path: Path, options: ReadOptions) -> Sheet:
    with path.open(encoding=_encoding(path), newline="") as file:
        sample = list(itertools.islice(file, _SAMPLE_LINES))
        separator = max(_SEPARATORS, key=lambda each: _evenness(sample, each))
        rows = _rows(itertools.chain(sample, file), separator, path)
        first = list(itertools.islice(rows, _SAMPLE_LINES))
        at = _find_header(first, options, path)
        line, header = first[at]
        if at:
            _log.warning("%s: skipped the text above the header, line %d.", path, line)
        while not header[-1].strip():
            header.pop()
        names = _names(header, f"{path}, line {line}")
        columns, lines = _columns(
            itertools.chain(first[at + 1 :], rows), len(names), path
        )
    for number, (name, column) in enumerate(zip(names, columns, strict=True), 1):
        if name or not pc.any(pc.not_equal(column, "")).as_py():
            continue
        if number > 1:
            raise errors.Error(f"{path}, line {line}: column {number} has no name.")
        _log.warning("%s: left out the unnamed first column as row numbers.", path)
    cells = {name: column for name, column in zip(names, columns, strict=True) if name}
    sheet = Sheet(path, cells, lines, separator)
    _refuse_total(sheet)
    return sheet


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4096)
    marked = [name for m, name in _BYTE_ORDER_MARKS.items() if start.startswith(m)]
    if not marked and b"\0" in start:
        raise errors.Error(f"{path} is not a text table. Save it as CSV in UTF-8.")
    for encoding in marked[:1] or ["utf-8-sig", "cp1252"]:
        try:
            with path.open(encoding=encoding) as text:
                while text.read(1 << 20):
                    pass
        except UnicodeError:
            continue
        if encoding == "cp1252":
            _log.warning("%s is not UTF-8, so it is read as Windows-1252.", path)
        return encoding
    raise errors.Error(f"{path} has an unknown encoding. Save it as CSV in UTF-8.")


def _evenness(lines: list[str], separator: str) -> int:
    """How many of the lines the separator cuts into the same number of cells."""
    try:
        widths = collections.Counter(map(len, csv.reader(lines, delimiter=separator)))
    except csv.Error:
        return 0
    return max((count for width, count in widths.items() if width > 1), default=0)


def _rows(lines: Iterable[str], separator: str, path: Path) -> Iterator[_Row]:
    """The rows that are not blank, each with the line on which it starts."""
    # A quoted cell may be followed by spaces at the end of its line.
    trimmed = (line.rstrip(" \r\n") + "\n" for line in lines)
    reader = csv.reader(
        trimmed, delimiter=separator, skipinitialspace=True, strict=True
    )
    line = 1
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise errors.Error(
            f"{path}, line {line}: {error}. Is a quotation mark left open?"
        ) from None


def _find_header(rows: list[_Row], options: ReadOptions, path: Path) -> int:
    """The first row that names a known column, or else the first that is full."""
    if not rows:
        raise errors.Error(f"{path} is empty.")
    filled = [sum(bool(cell.strip()) for cell in row) for _, row in rows]
    usual = collections.Counter(reversed(filled)).most_common(1)[0][0]
    known = {options.label_column, options.client_column} - {None}
    for at, (_, row) in enumerate(rows):
        if (
            known
            and 2 * filled[at] > usual
            and known.intersection(map(column_name, row))
        ):
            return at
    # pandas leaves the column of row numbers without a name.
    at = next(
        at
        for at, (_, row) in enumerate(rows)
        if filled[at] + (not row[0].strip()) >= usual
    )
    line, row = rows[at]
    if "label" not in map(column_name, row) and any(
        _NUMBER.fullmatch(cell.strip()) for cell in row
    ):
        raise errors.Error(
            f"{path}, line {line}: expected a header that names every column, but "
            "found numbers. Add a header, or name one of its columns with "
            "--label_column or --client_column."
        )
    return at


def _names(header: list[str], where: str) -> list[str]:
    names = [column_name(cell) for cell in header]
    for name, count in collections.Counter(filter(None, names)).items():
        if count > 1:
            raise errors.Error(f"{where}: {count} columns are named {name!r}.")
    return names


def _columns(
    rows: Iterator[_Row], width: int, path: Path
) -> tuple[list[pa.ChunkedArray], np.ndarray]:
    """Packs the rows a chunk at a time, so that few cells are Python objects."""
    chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    line_chunks: list[np.ndarray] = []
    while not line_chunks or len(line_chunks[-1]):
        cells: list[str] = []
        lines = []
        for line, row in itertools.islice(rows, _CELLS_A_CHUNK // width + 1):
            if len(row) != width:
                if len(row) < width or any(map(str.strip, row[width:])):
                    raise errors.Error(
                        f"{path}, line {line}: {len(row)} cells, but the header "
                        f"names {width} columns."
                    )
                del row[width:]
            cells += row
            lines.append(line)
        for index, chunk in enumerate(chunks):
            column = pa.array(cells[index::width], pa.string())
            chunk.append(pc.utf8_trim_whitespace(column))
        line_chunks.append(np.array(lines, np.int64))
    return [pa.chunked_array(chunk) for chunk in chunks], np.concatenate(line_chunks)


def _refuse_total(sheet: Sheet) -> None:
    """A spreadsheet's last row of sums would pass for one more record."""
    if not len(sheet.lines):
        return
    for column in sheet.cells.values():
        last = column[-1].as_py()
        if _TOTAL.fullmatch(last) and pc.sum(pc.equal(column, last)).as_py() == 1:
            raise errors.Error(
                f"{sheet.place(-1)}: {last!r} looks like a row of totals. Delete it, "
                "or move it up if it is a record."
            )
