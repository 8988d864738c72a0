"""Settles what each column of a sheet holds, and reads it as that.

This is the one place where cells become numbers, text and times, whatever the format.
A column that `ReadOptions.schema` has is settled already, and must fit.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from tffrun import errors
from tffrun.records import cells as cell_values
from tffrun.records import dates, limits
from tffrun.records.cells import Cells
from tffrun.records.options import WAY_IN, Column, ReadOptions, Schema
from tffrun.records.records import Records, is_missing, is_text
from tffrun.records.sheets import Sheet, is_cells

_DRESSED_NUMBER = r"^[-+(<>$€£ ]*\d[\d.,]*(\)|-| ?[%€$£]| \pL+)?$"


def read(sheet: Sheet, options: ReadOptions) -> tuple[Schema, Records]:
    """Reads all columns but the client's. It empties the sheet, to free its memory."""
    reader = _Reader(sheet, options)
    reader.read()
    for name, column in reader.schema.items():
        known = options.schema.get(name, column)
        if (known.kind, known.shape) != (column.kind, column.shape):
            raise errors.Error(
                f"{sheet.where}: {name!r} holds {column}, but the training data has "
                f"{known}."
            )
    names = reader.names
    return (
        {name: reader.schema[name] for name in names},
        Records({name: reader.arrays[name] for name in names}),
    )


def owners(sheet: Sheet, options: ReadOptions) -> np.ndarray | None:
    """Returns the id of each row's client, if the data has clients."""
    if options.client_column not in sheet.columns:
        return sheet.owners
    ids = written(sheet, str(options.client_column), cell_values.spelled_one_way)
    if (empty := ids == "").any():
        raise errors.Error(
            f"{sheet.place(empty.argmax())}, column {options.client_column!r}: the "
            "client's id is empty."
        )
    return ids


def written(sheet: Sheet, name: str, spell: Callable[[str], str] = str) -> np.ndarray:
    """Returns a column's cells as they are written, in an array of `str`."""
    values: Any = sheet.columns[name]
    if is_cells(values):
        (cells,) = Cells.of(sheet, [name])
        return cells.mapped(spell)
    if values.size != len(values):
        raise errors.Error(f"{sheet.where}: {name!r} is not one value a record.")
    return _each(values.ravel(), lambda cell: _bytes(cell).decode(errors="replace"))


class _Reader:
    """Fills `schema` and `arrays`, for the columns in `names`."""

    def __init__(self, sheet: Sheet, options: ReadOptions) -> None:
        self._sheet, self._options = sheet, options
        self.names = [
            name
            for name, values in sheet.columns.items()
            if values is not None
            and name != options.client_column
            and not options.ignores(name)
        ]
        self._labels = options.labels_among(self.names)
        self.schema: dict[str, Column] = {}
        self.arrays: dict[str, np.ndarray] = {}
        self._doubts: dict[str, str] = {}  # Why a column's dates stay text.
        # Columns whose own cells leave their decimal mark open wait for the others.
        self._waiting: list[tuple[Cells, np.ndarray]] = []
        self._proofs = np.zeros((2, len(sheet.starts)), bool)

    def read(self) -> None:
        columns, as_cells = self._sheet.columns, []
        for name in self.names:
            if not is_cells(columns[name]):
                self._array(name, columns[name])
            elif (values := self._plain_numbers(name, columns[name])) is not None:
                self._numbers(name, values)
            elif (values := self._plain_times(name, columns[name])) is not None:
                self._keep(name, values, Column("time"))
            else:
                as_cells.append(name)
                continue
            columns[name] = None
        for cells in Cells.of(self._sheet, as_cells):
            columns[cells.name] = None
            self._cells(cells.without(self._codes(cells.name)))
        for cells, own in self._waiting:
            self._parse(cells, np.where(own.any(axis=0), own, self._proofs))

    def _plain_numbers(self, name: str, cells: pa.ChunkedArray) -> np.ndarray | None:
        if self._asked_kind(name) not in (None, "number") or name in self._sheet.texts:
            return None
        # A float32's 0.1 is only the 0.1 of a CSV file by way of its digits.
        if pa.types.is_integer(cells.type) or cells.type == pa.float64():
            return cells.cast(pa.float64(), safe=False).to_numpy()
        if self._sheet.starts[1:] or self._options.decimal == ",":
            return None
        if not (found := cell_values.plain_numbers(cells.cast(pa.string()))):
            return None
        values, has_point = found
        self._proofs[0] |= has_point
        return values

    def _plain_times(self, name: str, cells: pa.ChunkedArray) -> np.ndarray | None:
        options = self._options
        if not self._may_be_times(name) or options.date_format or self._codes(name):
            return None
        return dates.read_plain(cells) if cells.type == pa.string() else None

    def _may_be_times(self, name: str) -> bool:
        if kind := self._asked_kind(name):
            return kind == "time"
        return name not in self._labels and self._options.finds_dates

    def _asked_kind(self, name: str) -> str | None:
        """Returns what the column must be, whatever it looks like."""
        options = self._options
        if name in options.schema:
            return options.schema[name].kind
        if name in options.text_columns:
            return "text"
        is_time = name in options.date_columns and name not in self._labels
        return "time" if is_time else None

    def _codes(self, name: str) -> list[str]:
        return self._options.missing_codes(name, self._sheet.columns)

    def _cells(self, cells: Cells) -> None:
        name = cells.name
        kind = self._asked_kind(name)
        is_open = kind is None and name not in self._sheet.texts
        if kind == "number" or is_open:
            is_number = ~np.isnan(np.fmin(cells.numbers("."), cells.numbers(",")))
            other = ~(is_number | cells.missing)
            if not other.any():
                return self._numeric_cells(cells)
            if kind or is_number.sum() >= other.sum():
                why = "as the column must be" if kind else "unlike most of the column"
                raise errors.Error(
                    f"{cells.first(other)} is not a number, {why} "
                    f"({cells.counted(other)}). Mend it, or see --missing_values, "
                    "--text_columns and --ignore_columns."
                )
        if self._dates(cells):
            return None
        if is_open and (dressed := cells.matching(_DRESSED_NUMBER)).any():
            said = "is read as text, like the rest of its column"
            message = f"{cells.first(dressed)} {said} ({cells.counted(dressed)})."
            self._say("text", name, message)
        text = cells.mapped(lambda cell: cell_values.spelled_one_way(cell).encode())
        return self._text(name, text)

    def _numeric_cells(self, cells: Cells) -> None:
        own = cell_values.mark_proofs(cells)
        self._proofs |= own
        # Such as 1,234, in a file in which no cell of the column proves a mark.
        is_either = np.abs(cells.numbers(".") - cells.numbers(",")) > 0
        is_open = is_either & ~(own[0] | own[1])[cells.files]
        if is_open.any() and not self._options.decimal:
            self._waiting.append((cells, own))
        else:
            self._parse(cells, own)

    def _parse(self, cells: Cells, proofs: np.ndarray) -> None:
        values = cell_values.as_numbers(cells, proofs, self._options.decimal)
        self._numbers(cells.name, values)

    def _dates(self, cells: Cells) -> bool:
        """Keeps the column as times, if it is that."""
        name, options = cells.name, self._options
        kind = self._asked_kind(name)
        if not self._may_be_times(name):
            return False
        try:
            found = dates.read(cells, options, must=kind == "time")
        except dates.Unsettled as error:
            if kind or not options.defers_doubts:
                raise
            self._say("doubt", name, f"{error} Until then it is offered as text.")
            self._doubts[name] = str(error)
            return False
        if found:
            self._keep(name, found[0], Column("time", order=found[1]))
        return bool(found)

    def _array(self, name: str, values: Any) -> None:
        what, kind = f"{self._sheet.where}: {name!r}", self._asked_kind(name)
        limits.check_record(values.shape, what)
        if values.shape[1:] == (1,):
            values = values[:, 0]
        if values.dtype.kind not in "biufMOSU":
            raise errors.Error(
                f"{what} holds {values.dtype}, not numbers or text. {WAY_IN}"
            )
        if values.dtype.kind == "U" and _highest_character(values) > sys.maxunicode:
            raise errors.Error(f"{what} holds damaged text.")
        if values.dtype.kind == "M":
            values = _iso(values)
        is_asked = kind in ("text", "time") and values.ndim == 1
        if values.dtype.kind in "biuf" and not is_asked:
            return self._numbers(name, values)
        text = _each(values, _bytes)
        if codes := self._codes(name):
            text[np.isin(text, np.array([c.encode() for c in codes], object))] = b""
        if text.ndim == 1 and kind in (None, "time"):
            self._sheet.columns[name] = text
            with contextlib.suppress(pa.ArrowInvalid):  # They are bytes, and no text.
                if self._dates(*Cells.of(self._sheet, [name])):
                    return None
        return self._text(name, text)

    def _text(self, name: str, text: np.ndarray) -> None:
        doubt = self._doubts.get(name)
        self._keep(name, text, Column("text", text.shape[1:], doubt=doubt))

    def _numbers(self, name: str, values: np.ndarray) -> None:
        dtype = np.int32 if values.dtype == bool else values.dtype.newbyteorder("=")
        values = values.astype(dtype, copy=False)
        codes = [float(code) for code in self._codes(name) if _is_float(code)]
        if codes and not (values.dtype == np.uint8 and values.ndim > 1):  # Pixels.
            values = np.where(np.isin(values, np.array(codes)), np.nan, values)
        if values.dtype.kind == "f" and np.isinf(values).any():
            values = np.where(np.isinf(values), np.nan, values)
        if values.ndim == 1 and name not in self._options.schema:
            self._point_out(name, values)
        self._keep(name, values, Column("number", values.shape[1:], values.dtype.name))

    def _point_out(self, name: str, values: np.ndarray) -> None:
        column = f"{self._sheet.where}, column {name!r}"
        if name not in self._labels and dates.may_be_meant(name, values):
            said = "is read as numbers. If they are dates, name it in --date_columns."
            self._say("dates", name, f"{column} {said}")
        elif (np.abs(values) > 2**53).any():
            said = "keeps 16 digits of each number. If they are codes, name it in"
            self._say("digits", name, f"{column} {said} --text_columns.")

    def _keep(self, name: str, values: np.ndarray, column: Column) -> None:
        self.schema[name], self.arrays[name] = column, values
        if not (values.dtype.kind == "f" or (is_text(values) and values.ndim == 1)):
            return
        if (empty := is_missing(values).reshape(len(values), -1).any(1)).any():
            count = f"{empty.sum()}{' or more' if self._sheet.is_part else ''}"
            place = f"{self._sheet.place(int(empty.argmax()))}, column {name!r}"
            finite = "" if is_text(values) else "finite "
            said = f"no {finite}value ({count} in {self._sheet.where})"
            self._say("missing", name, f"{place}: {said}.")

    def _say(self, topic: str, name: str, message: str) -> None:
        self._options.notes.say(topic, (self._sheet.where, name), message)


def _is_float(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _highest_character(text: np.ndarray) -> int:
    return int(np.ascontiguousarray(text).view(f"{text.dtype.byteorder}u4").max())


def _iso(times: np.ndarray) -> np.ndarray:
    has_time = np.datetime_data(times.dtype)[0] not in ("Y", "M", "W", "D")
    text = times.astype("M8[s]" if has_time else "M8[D]").astype(str)
    return np.where(np.isnat(times), "", np.char.replace(text, "T", " "))


def _bytes(cell: object) -> bytes:
    if cell is None or cell != cell:
        return b""
    return cell if isinstance(cell, bytes) else str(cell).encode(errors="replace")


def _each(values: np.ndarray, convert: Callable[[Any], object]) -> np.ndarray:
    """Equal neighbours, as a client's ids are, share one call and one object."""
    cells = values.ravel()
    starts = np.flatnonzero(np.concatenate([[True], cells[1:] != cells[:-1]]))
    converted = np.array(list(map(convert, cells[starts].tolist())), object)
    return converted.repeat(np.diff(starts, append=cells.size)).reshape(values.shape)
