"""Finds a column whose cells, such as `train` and `test`, say what is held out."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from tffrun.records import schema, sheets, split_names
from tffrun.records.options import ReadOptions
from tffrun.records.sheets import ByRow, Sheet
from tffrun.records.split_names import TRAIN

_LOOKED_AT = 25  # Records, before a whole column is read.


def candidates(sheet: Sheet, options: ReadOptions) -> Iterator[str]:
    """Yields the columns that have a split's name among their first cells."""
    others = [*options.labels_among(sheet.columns), options.client_column]
    for name, values in sheet.columns.items():
        if name in others or not options.may_name_splits(name):
            continue
        if sheets.is_text(values) and any(map(_split_of, _first_cells(values))):
            yield name


def find(
    found: Sheet | ByRow, options: ReadOptions
) -> tuple[str, list[np.ndarray]] | None:
    """Returns the column's name, and the training rows and the held-out ones."""
    for name in candidates(_sample(found), options):
        sheet = found if isinstance(found, Sheet) else found.take(None, [name])
        codes, cells = pd.factorize(schema.written(sheet, name))
        splits = [_split_of(cell) or "" for cell in cells]
        each = np.array(splits)[codes]
        if not ({*splits} - {""} > {TRAIN} and np.mean(each != "") > 0.5):
            continue
        said = f"Column {name!r} says which records are held out."
        if others := np.sum(each == ""):
            said += f" {others} are in no split, and are left out."
        options.notes.say(
            "split", name, f"{said} --text_columns={name} makes it a feature."
        )
        used = split_names.used(splits, options, f"Column {name!r}")
        return name, [np.flatnonzero(each == split) for split in used]
    return None


def _sample(found: Sheet | ByRow) -> Sheet:
    if isinstance(found, Sheet):
        return found
    first = found.take(np.array([0]), None).columns
    texts = [name for name, values in first.items() if sheets.is_text(values)]
    return found.take(np.arange(min(_LOOKED_AT, found.count)), texts)


def _first_cells(values: Any) -> set:
    first = values[:_LOOKED_AT]
    if sheets.is_cells(first):
        return set(first.to_pylist())
    # `schema` explains text that is damaged, or is not in UTF-8.
    with contextlib.suppress(SystemError, ValueError):
        return set(first.astype(str).tolist() if first.ndim == 1 else ())
    return set()


def _split_of(cell: str) -> str | None:
    if not cell[:1].isalpha() or len(cell) > 20:
        return None
    split, rest = split_names.parse(cell)
    return split if rest.casefold() in ("", "public", "private") else None
