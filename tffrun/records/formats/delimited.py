"""Reads the rows of a text table, a piece at a time.

Python's `csv` parses them. Unlike the parsers of pyarrow and pandas, it tells the line
of each row, takes rows of any length, and notices a quotation mark that is left open.
"""

import collections
import csv
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from tffrun import errors
from tffrun.records import limits
from tffrun.records.formats import file_bytes, grids
from tffrun.records.options import ReadOptions
from tffrun.records.sheets import Sheet

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".data", ".dat", ".train", ".test")

# A comma comes late, because it also turns up inside numbers.
_SEPARATORS = "\t;|, "
_LOOKED_AT = 1 << 20  # Characters of a line, to find the separator.
_OPEN_QUOTE = "Is a quotation mark left open?"


def reader(path: Path, options: ReadOptions) -> Callable[[], Iterator[Sheet]]:
    """Returns a function that reads the file from its start."""
    # The setting is the whole process's, so it is never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), 4 * limits.ROW_CHARACTERS))
    encoding = file_bytes.decode(path, options)[1]
    lines = file_bytes.lines(path, encoding, min(_LOOKED_AT, limits.ROW_CHARACTERS))
    first = list(itertools.islice(lines, grids.FIRST_ROWS))
    separator = _separator(first, len(options.column_names))
    rows = functools.partial(_rows, path, encoding, separator)
    return functools.partial(grids.pieces, rows, separator, path, options)


def _separator(lines: list[str], width: int) -> str:
    """Returns the one that cuts the most lines into the same number of cells.

    `csv.Sniffer` is misled by a title above the header, and by decimal commas.
    """

    def evenness(separator: str) -> tuple[bool, int]:
        cut = _reader(iter(lines), separator, strict=False)
        widths = [len(row) for row in cut if row]
        counts = collections.Counter(each for each in widths if each > 1)
        usual, count = counts.most_common(1)[0] if counts else (0, 0)
        if separator == " " and (count < len(widths) - 1 or widths[:1] == [1]):
            return False, 0  # They are the spaces of a column of text.
        return usual == width > 0, count

    return max(_SEPARATORS, key=evenness)


def _reader(lines: Iterator[str], separator: str, *, strict: bool) -> Iterator[list]:
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _rows(path: Path, encoding: str, separator: str) -> Iterator[grids.Row]:
    start, read, size = 1, 0, 0  # The row's first line, the last line, the row's size.

    def checked_lines() -> Iterator[str]:
        nonlocal read, size
        for line in file_bytes.lines(path, encoding, limits.ROW_CHARACTERS + 1):
            read, size = read + 1, size + len(line)
            if size > limits.ROW_CHARACTERS:
                advice = "Put each record on a line." if read == start else _OPEN_QUOTE
                raise errors.Error(
                    f"{path}, line {start}: the row is longer than the limit of "
                    f"{limits.ROW_CHARACTERS:,} characters. {advice}"
                )
            # A quoted cell may be followed by spaces at the end of its line.
            yield line.rstrip(" \r\n") + "\n"

    try:
        for row in _reader(checked_lines(), separator, strict=True):
            yield start, row
            start, size = read + 1, 0
    except csv.Error as error:
        raise errors.Error(f"{path}, line {start}: {error}. {_OPEN_QUOTE}") from None
