"""Reads a table a piece at a time, with the values that it has when read whole."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tffrun.records import date_formats, files, sheets
from tffrun.records.cells import Cells, needing_each_mark
from tffrun.records.options import ReadOptions
from tffrun.records.sheets import Sheet


def pieces(path: Path, options: ReadOptions) -> Iterator[tuple[Sheet, int]]:
    """Yields sheets, each with the number of its first rows that are the piece's own.

    A cell anywhere in the file may settle a decimal mark, or the order of day and
    month. So a first pass picks out such rows, and each piece is read beside them.
    """
    read = files.table_reader(path, options)
    seen: set[tuple[str, int]] = set()
    telling = {}
    for at, piece in enumerate(read()):
        names = [
            name
            for name, column in options.schema.items()
            if column.kind != "text" and sheets.is_cells(piece.columns.get(name))
        ]
        rows = set()
        for cells in Cells.of(piece, names):
            for number, sign in enumerate(_signs(cells, options)):
                if (cells.name, number) not in seen and sign.any():
                    seen.add((cells.name, number))
                    rows.add(int(sign.argmax()))
        if rows:
            telling[at] = piece.take(np.array(sorted(rows)))
    for at, piece in enumerate(read()):
        others = [some for source, some in telling.items() if source != at]
        sheet = sheets.joined([piece, *others], path, as_one=True)
        yield dataclasses.replace(sheet, is_part=True), piece.count


def _signs(cells: Cells, options: ReadOptions) -> Iterator[np.ndarray]:
    """Marks the rows that bear on how other rows are read, a kind at a time."""
    if options.schema[cells.name].kind == "number":
        yield from needing_each_mark(cells)
        return
    distinct, at = cells.distinct()
    misfits = np.isnat(date_formats.read(distinct, None, loosely=True).by_order)
    yield from (misfits & ~misfits.all(axis=0))[:, at]
