"""Reads a table a piece at a time, with the values that it has when read whole."""

import collections
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tffrun.apps.data import date_spellings, delimited, parquet, sheets
from tffrun.apps.data.cells import Cells
from tffrun.apps.data.records import ReadOptions, Records, is_missing, is_text
from tffrun.apps.data.sheets import Sheet
from tffrun.apps.data.tables import Table

_log = logging.getLogger(__name__)


def read(path: Path, options: ReadOptions) -> Iterator[Records]:
    """The first piece decides the kind of a column that the options leave open.

    A cell anywhere in the file may settle a decimal mark, or the order of day and
    month. So a first pass picks out such rows, and each piece is read beside them.
    """
    telling = _telling_rows(_pieces(path, options, quiet=False), options)
    missing: collections.Counter[str] = collections.Counter()
    for number, piece in enumerate(_pieces(path, options, quiet=True)):
        table = Table([sheets.joined([piece, *telling])], options, quiet=True)
        records = table.records().take(slice(len(piece.lines)))
        if not number:
            options = _fixed(options, records)
        for name, values in records.columns.items():
            if values.ndim == 1:
                missing[name] += int(is_missing(values).sum())
        yield records
    for name, count in (+missing).items():
        _log.warning("%s, column %r: no value in %d rows.", path, name, count)


def _pieces(path: Path, options: ReadOptions, quiet: bool) -> Iterator[Sheet]:
    if sheets.is_parquet(path):
        return parquet.pieces(path, options)
    return delimited.pieces(path, options, quiet)


def _fixed(options: ReadOptions, records: Records) -> ReadOptions:
    text = tuple(name for name, values in records.columns.items() if is_text(values))
    return dataclasses.replace(
        options,
        text_columns=text,
        number_columns=tuple(records.columns.keys() - text),
        known_dates=records.dates,
    )


def _telling_rows(pieces: Iterator[Sheet], options: ReadOptions) -> list[Sheet]:
    """For each column, the first row with each of the `_signs`."""
    seen: set[tuple[str, int]] = set()
    telling: list[Sheet] = []
    plain = set(options.text_columns) - set(options.known_dates or ())
    for piece in pieces:
        names = [n for n in piece.cells if n not in plain and not options.ignores(n)]
        rows = set() if telling else {0}  # Its arrays have the shapes for all.
        for name, cells in Cells.of(piece.cells, names):
            for number, sign in enumerate(_signs(cells)):
                if (name, number) not in seen and sign.any():
                    seen.add((name, number))
                    rows.add(int(sign.argmax()))
        if rows:
            telling.append(piece.take(np.array(sorted(rows))))
    return telling


def _signs(cells: Cells) -> Iterator[np.ndarray]:
    """Marks the rows that bear on how other rows are read, a kind at a time."""
    point, comma = ~np.isnan(cells.with_point), ~np.isnan(cells.with_comma)
    yield from (~cells.missing, point & ~comma, comma & ~point)
    if (cells.resemble_dates() & ~point & ~comma).any():
        distinct, at = cells.distinct()
        found = date_spellings.read(distinct, loosely=True)
        misfits = np.isnat(found.by_order)
        yield found.has_time[at]
        yield from (misfits & ~misfits.all(axis=0))[:, at]
