"""Reads the rows of a CSV or TSV file, a piece at a time.

Python's `csv` parses them. Unlike the parsers of pyarrow and pandas, it tells the line
of each row, takes rows of any length, and notices a quotation mark that is left open.
"""

import csv
import functools
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tffrun import errors
from tffrun.apps.data import decoding, header, limits, sheets
from tffrun.apps.data.records import ReadOptions
from tffrun.apps.data.sheets import Sheet

_log = logging.getLogger(__name__)

_SAMPLE_LINES = 200
_CELLS_A_PIECE = 500_000
_CHARACTERS_A_PIECE = 10_000_000
_FEWEST_ROWS = 16  # Each piece has a cost for each column.
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt):?", re.IGNORECASE)
_OPEN_QUOTE = "Is a quotation mark left open?"


def read(path: Path, options: ReadOptions) -> Sheet:
    return sheets.joined(list(pieces(path, options)))


def pieces(path: Path, options: ReadOptions, quiet: bool = False) -> Iterator[Sheet]:
    """At least one, and none is empty."""
    last: dict[str, str] = {}
    for sheet in _pieces(path, options, quiet):
        last = {name: cells[-1].as_py() for name, cells in sheet.cells.items()}
        place = sheet.place(-1)
        yield sheet
    if not last:
        raise errors.Error(f"{path} has no rows below its header.")
    # A spreadsheet's last row of sums would pass for one more record.
    for name, cell in last.items():
        if _TOTAL.fullmatch(cell):
            again = _pieces(path, options, quiet=True)
            if sum(pc.sum(pc.equal(s.cells[name], cell)).as_py() for s in again) == 1:
                raise errors.Error(
                    f"{place}: {cell!r} looks like a row of totals. Delete it, or "
                    "move it up if it is a record."
                )


def _pieces(path: Path, options: ReadOptions, quiet: bool) -> Iterator[Sheet]:
    warn = functools.cache(_log.debug if quiet else _log.warning)
    with decoding.opened(path, "a text table", newline="") as file:
        if file.encoding == decoding.WINDOWS:
            warn("%s is not UTF-8, so it is read as Windows-1252.", path)
        parser = _Parser(file, path)
        first = list(parser.some(_SAMPLE_LINES))
        at = header.find(first, options, path)
        line, titles = first[at]
        if at:
            warn("%s: skipped the text above the header, line %d.", path, line)
        while not titles[-1].strip():
            titles.pop()
        names = sheets.names(titles, f"{path}, line {line}")
        count = max(_CELLS_A_PIECE // len(names), _FEWEST_ROWS)
        rows: Iterable[header.Row] = itertools.chain(
            first[at + 1 :], parser.some(count)
        )
        while True:
            columns, lines = _columns(rows, len(names), path)
            if not len(lines):
                return
            for number, name in enumerate(names):
                if name or not pc.any(pc.not_equal(columns[number], "")).as_py():
                    continue
                if number:
                    raise errors.Error(
                        f"{path}, line {line}: column {number + 1} has no name."
                    )
                warn("%s: left out the unnamed first column as row numbers.", path)
            cells = {name: c for name, c in zip(names, columns, strict=True) if name}
            yield Sheet(path, cells, lines, parser.separator)
            rows = parser.some(count)


class _Parser:
    """Gives the rows that are not blank, and holds each to the limits."""

    def __init__(self, file: IO[str], path: Path) -> None:
        # The setting is the whole process's, so it is never lowered.
        csv.field_size_limit(max(csv.field_size_limit(), 4 * limits.ROW_CHARACTERS))
        self._path = path
        self._line = 1  # On which the next row starts.
        self._characters = self._before_row = 0
        lines = iter(functools.partial(file.readline, limits.ROW_CHARACTERS + 1), "")
        sample, size = [], 0
        for line in lines:
            sample.append(line)
            size += len(line)
            if len(sample) == _SAMPLE_LINES or size > _CHARACTERS_A_PIECE:
                break
        self.separator = header.separator(sample)
        self._reader = csv.reader(
            self._checked(itertools.chain(sample, lines)),
            delimiter=self.separator,
            skipinitialspace=True,
            strict=True,
        )

    def some(self, count: int) -> Iterator[header.Row]:
        """The next `count` rows, or fewer if they are long."""
        end = self._characters + _CHARACTERS_A_PIECE
        reader = self._reader
        try:
            for row in reader:
                line, self._line = self._line, reader.line_num + 1
                self._before_row = self._characters
                if len(row) > limits.COLUMNS:
                    limits.check_columns(len(row), f"{self._path}, line {line}")
                if any(map(str.strip, row)):
                    yield line, row
                    if not (count := count - 1) or self._characters > end:
                        return
        except csv.Error as error:
            raise errors.Error(
                f"{self._path}, line {self._line}: {error}. {_OPEN_QUOTE}"
            ) from None

    def _checked(self, lines: Iterable[str]) -> Iterator[str]:
        for line in lines:
            self._characters += len(line)
            if self._characters - self._before_row > limits.ROW_CHARACTERS:
                is_one_line = len(line) > limits.ROW_CHARACTERS
                raise errors.Error(
                    f"{self._path}, line {self._line}: the row is longer than the "
                    f"limit of {limits.ROW_CHARACTERS:,} characters. "
                    + ("Put each record on a line." if is_one_line else _OPEN_QUOTE)
                )
            # A quoted cell may be followed by spaces at the end of its line.
            yield line.rstrip(" \r\n") + "\n"


def _columns(
    rows: Iterable[header.Row], width: int, path: Path
) -> tuple[list[pa.ChunkedArray], np.ndarray]:
    cells: list[str] = []
    lines = []
    for line, row in rows:
        if len(row) != width:
            if len(row) < width or any(map(str.strip, row[width:])):
                raise errors.Error(
                    f"{path}, line {line}: {len(row)} cells, but the header names "
                    f"{width} columns."
                )
            del row[width:]
        cells += row
        lines.append(line)
    columns = (pa.array(cells[index::width], pa.string()) for index in range(width))
    trimmed = [pa.chunked_array([pc.utf8_trim_whitespace(c)]) for c in columns]
    return trimmed, np.array(lines, np.int64)
