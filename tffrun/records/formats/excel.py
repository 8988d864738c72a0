"""Reads one sheet of an Excel workbook. `book.xlsx#NAME` says which."""

import contextlib
import datetime
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tffrun import errors
from tffrun.records import limits
from tffrun.records.formats import grids
from tffrun.records.records import listing

SUFFIXES = (".xlsx", ".xlsm")


def file_of(path: Path) -> Path:
    """Returns the path without the name of a sheet."""
    book = path.name.partition("#")[0]
    return path.with_name(book) if book.lower().endswith(SUFFIXES) else path


def rows(path: Path) -> Iterator[grids.Row]:
    import openpyxl

    file = file_of(path)
    try:
        with zipfile.ZipFile(file) as archive:
            size = sum(member.file_size for member in archive.infolist())
        limits.check_unpacked(size, file, limits.UNPACKED_TEXT)
        with warnings.catch_warnings(action="ignore"):  # They are about styles.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        with contextlib.closing(book):
            sheet = _chosen(book, file, path.name[len(file.name) + 1 :])
            width = 0
            for line, row in enumerate(sheet.iter_rows(values_only=True), 1):
                width = max(width, len(row))  # A row ends with its last filled cell.
                yield line, [*map(_text, row), *[""] * (width - len(row))]
    except (errors.Error, OSError, MemoryError):
        raise
    except Exception as error:  # A damaged workbook may raise anything.
        raise errors.Error(f"{file} is not a readable workbook: {error}") from None


def _chosen(book: Any, file: Path, name: str) -> Any:
    filled = {}
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs write wrong ones.
        if any(any(row) for row in sheet.iter_rows(values_only=True)):
            filled[sheet.title] = sheet
    if not filled:
        raise errors.Error(f"{file} is empty.")
    if name in filled or (not name and len(filled) == 1):
        return filled[name or min(filled)]
    raise errors.Error(
        f"{file} has the sheets {listing(filled)}. Name one after the file, as in "
        f"'{file}#{next(iter(filled))}'."
    )


def _text(cell: object) -> str:
    if isinstance(cell, datetime.datetime):  # Excel has no date without a time.
        return str(cell).removesuffix(" 00:00:00")
    return "" if cell is None else str(cell)
