"""Makes sheets of rows of text, as a CSV file or a workbook has them."""

import itertools
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tffrun import errors
from tffrun.records import limits
from tffrun.records.options import LABEL_NAMES, ReadOptions
from tffrun.records.records import column_name
from tffrun.records.sheets import Sheet

Row = tuple[int, list[str]]  # With the line on which it starts.

FIRST_ROWS = 200  # The header is among these.

_CELLS_A_PIECE = 500_000
_CHARACTERS_A_PIECE = 10_000_000
_FEWEST_ROWS = 16  # Each piece has a cost for each column.
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt):?", re.IGNORECASE)


def pieces(
    rows: Callable[[], Iterator[Row]],
    separator: str | None,
    where: object,
    options: ReadOptions,
) -> Iterator[Sheet]:
    """Yields at least one sheet, and no empty one. Each call of `rows` starts anew."""
    last: dict[str, str] = {}
    for sheet in _pieces(rows(), separator, where, options):
        last = {n: c[-1].as_py() for n, c in sheet.columns.items() if c is not None}
        place = sheet.place(sheet.count - 1)
        yield sheet
    if not last:
        raise errors.Error(f"{where} has no rows below its header.")
    # A spreadsheet's last row of sums would pass for one more record.
    for name, cell in last.items():
        if _TOTAL.fullmatch(cell):
            again = (s.columns[name] for s in _pieces(rows(), None, where, options))
            if sum(pc.sum(pc.equal(cells, cell)).as_py() for cells in again) == 1:
                raise errors.Error(
                    f"{place}: {cell!r} looks like a row of totals. Delete it, or "
                    "move it up if it is a record."
                )


def _pieces(
    rows: Iterator[Row], separator: str | None, where: object, options: ReadOptions
) -> Iterator[Sheet]:
    rows = (row for row in rows if any(map(str.strip, row[1])))
    first = list(itertools.islice(rows, FIRST_ROWS))
    titles, start = _header(first, options, where)
    limits.check_columns(len(titles), f"{where}, line {first[0][0]}")
    names = options.named(titles, where)
    rows = itertools.chain(first[start:], rows)
    count = max(_CELLS_A_PIECE // len(names), _FEWEST_ROWS)
    while True:
        cells, lines = _cells(itertools.islice(rows, count), len(names), where)
        if not lines:
            return
        columns = {}
        for number, name in enumerate(names):
            column = pc.utf8_trim_whitespace(
                pa.array(cells[number :: len(names)], pa.string())
            )
            if name:
                columns[name] = pa.chunked_array([column])
            elif pc.any(pc.not_equal(column, "")).as_py():
                if number:
                    raise errors.Error(f"{where}: column {number + 1} has no name.")
                said = "left out the unnamed first column as row numbers"
                options.notes.say("row numbers", where, f"{where}: {said}.")
        place = _places(where, np.array(lines))
        yield Sheet(columns, len(lines), str(where), place, separators=[separator])


def _places(where: object, lines: np.ndarray) -> Callable[[int], str]:
    return lambda row: f"{where}, line {lines[row]}"


def _cells(rows: Iterable[Row], width: int, where: object) -> tuple[list[str], list]:
    cells: list[str] = []
    lines, size = [], 0
    for line, row in rows:
        if len(row) < width or any(map(str.strip, row[width:])):
            raise errors.Error(
                f"{where}, line {line}: {len(row)} cells, but the table has {width} "
                "columns. Check its quotation marks, and any --column_names."
            )
        cells += row[:width]
        lines.append(line)
        if (size := size + len("".join(row))) > _CHARACTERS_A_PIECE:
            break
    return cells, lines


def _header(
    rows: list[Row], options: ReadOptions, where: object
) -> tuple[Sequence[str], int]:
    """Returns the columns' titles, and the place of the first record among `rows`."""
    if not rows:
        raise errors.Error(f"{where} is empty.")
    filled = [sum(bool(cell.strip()) for cell in row) for _, row in rows]
    usual = statistics.mode(reversed(filled))
    given = set(map(column_name, options.column_names))
    known = {options.label_column, options.client_column, *options.only_columns}

    def is_header(at: int) -> bool:
        titles = set(map(column_name, rows[at][1])) - {""}
        if given:
            return 2 * len(given & titles) > len(given)
        return 2 * filled[at] > usual and bool(
            known & set(map(options.renamed, titles))
        )

    at = next(filter(is_header, range(len(rows))), None)
    is_named = at is not None
    if at is None:  # pandas leaves the column of row numbers without a name.
        width = statistics.mode(len(row) for _, row in reversed(rows))
        at = next(
            at
            for at, (_, row) in enumerate(rows)
            if filled[at] + (not row[0].strip()) >= usual
            or (given and len(row) == width and 2 * filled[at] > usual)
        )
    line, titles = rows[at]
    if at:
        said = f"{where}: skipped the text above line {line}."
        options.notes.say("title", where, said)
    below = [row for _, row in rows[at + 1 :]]
    if given and not is_named:
        if _is_unlike(titles, below):
            said = f"{where}, line {line} is a header, which --column_names replaces."
            options.notes.say("header", where, said)
            return options.column_names, at + 1
        return options.column_names, at
    if _is_a_record(titles, below, is_named):
        raise errors.Error(
            f"{where}, line {line}: expected a header that names every column, but it "
            "looks like a record. Give the names with --column_names. If it is the "
            "header, name one of its columns with --label_column or --client_column."
        )
    while not titles[-1].strip():
        titles = titles[:-1]
    return titles, at + 1


def _is_unlike(titles: list[str], below: list[list[str]]) -> bool:
    """Whether a row has a new word above each column of numbers or categories."""
    columns = zip(*(row for row in below if len(row) == len(titles)), strict=True)
    judged = []
    for title, column in zip(map(str.strip, titles), columns, strict=False):
        cells = set(map(str.strip, column)) - {""}
        if all(map(_NUMBER.fullmatch, cells)) or 10 * len(cells) <= len(column):
            judged.append(title not in cells and title[:1].isalpha())
    return len(judged) > 1 and all(judged)


def _is_a_record(titles: list[str], below: list[list[str]], is_named: bool) -> bool:
    """Whether most of its cells come again in their columns, or some are numbers."""
    titles = [title.strip() for title in titles]
    others = [row for row in below if len(row) == len(titles) and row != titles]
    again = sum(
        bool(title) and title in map(str.strip, column)
        for title, column in zip(titles, zip(*others, strict=True), strict=False)
    )
    if again > 1 and 2 * again > len(titles):
        return True
    is_named = is_named or any(column_name(title) in LABEL_NAMES for title in titles)
    return not is_named and any(map(_NUMBER.fullmatch, titles))
