"""Checks arrays, and makes records of them."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tffrun import errors
from tffrun.apps.data import limits
from tffrun.apps.data.records import WAY_IN, ReadOptions, Records, column_name, listing


def from_arrays(
    arrays: Mapping[str, np.ndarray],
    options: ReadOptions,
    where: object,
    rows: np.ndarray | None = None,
) -> Records:
    """Checks arrays whose first axis runs over the records, and names them.

    For a part of a file, `rows` says where in the file its records are.
    """
    columns = {column_name(name): values for name, values in arrays.items()}
    if len(columns) < len(arrays):
        raise errors.Error(f"{where} has one name twice among {listing(arrays)}.")
    options.check(columns, where)
    written = {
        name: _written(columns[name], f"{where}: {name!r}")
        for name in options.written_columns
    }
    columns = {
        name: checked(
            values,
            f"{where}: {name!r}",
            rows,
            as_text=name in options.text_columns,
            is_label=options.is_label(name, columns),
        )
        for name, values in columns.items()
        if not options.ignores(name)
    }
    lengths = {name: len(values) for name, values in (written | columns).items()}
    if len(set(lengths.values())) > 1:
        raise errors.Error(
            f"{where}: the arrays differ in length ({lengths}). Each needs an entry "
            "for every record; leave others out with --ignore_columns."
        )
    if options.client_column not in columns:
        return Records(columns, written=written)
    ids = columns.pop(options.client_column)
    if ids.ndim > 1:
        raise errors.Error(f"{where}: --client_column needs one id a record.")
    return Records(columns, _each(ids, _str), written=written)


def checked(
    values: np.ndarray,
    what: str,
    rows: np.ndarray | None,
    *,
    as_text: bool = False,
    is_label: bool = False,
) -> np.ndarray:
    """One array as a column of `Records`."""
    if values.ndim == 0 or values.size == 0:
        raise errors.Error(f"{what} holds no records.")
    limits.check_record(values.shape, what)
    if values.shape[1:] == (1,):
        values = values[:, 0]
    if values.dtype.kind == "U" and _highest_character(values) > sys.maxunicode:
        raise errors.Error(f"{what} holds damaged text.")
    if values.dtype.kind == "M":
        values = _iso(values)
    if (as_text and values.dtype.kind != "V") or values.dtype.kind in "OSU":
        return _each(values, _bytes)
    if values.dtype.kind not in "biuf":
        raise errors.Error(
            f"{what} holds {values.dtype}, not numbers or text. {WAY_IN}"
        )
    if values.dtype.kind == "f":
        # NaN stands for an empty cell, or a step with no label. An image has neither.
        may_lack = is_label or values.ndim == 1
        unusable = np.isinf(values) if may_lack else ~np.isfinite(values)
        if unusable.any():
            record = np.argwhere(unusable)[0, 0]
            record = record if rows is None else rows[record]
            raise errors.Error(f"{what} is not finite at index {record}.")
    dtype = np.int32 if values.dtype == bool else values.dtype.newbyteorder("=")
    return values.astype(dtype, copy=False)


def _written(values: np.ndarray, what: str) -> np.ndarray:
    if values.shape[1:] not in ((), (1,)) or not values.ndim or not values.size:
        raise errors.Error(f"{what} cannot be kept, as it is not one value a record.")
    is_plain = values.dtype.kind in "OS"
    return _each(values.ravel() if is_plain else values.ravel().astype(str), _str)


def _highest_character(text: np.ndarray) -> int:
    codes = np.ascontiguousarray(text).view(f"{text.dtype.byteorder}u4")
    return int(codes.max())


def _iso(times: np.ndarray) -> np.ndarray:
    has_time = np.datetime_data(times.dtype)[0] not in ("Y", "M", "W", "D")
    text = times.astype("datetime64[s]" if has_time else "datetime64[D]").astype(str)
    return np.where(np.isnat(times), "", np.char.replace(text, "T", " "))


def _bytes(cell: object) -> bytes:
    return cell if isinstance(cell, bytes) else str(cell).encode(errors="replace")


def _str(cell: object) -> str:
    return _bytes(cell).decode(errors="replace")


def _each(values: np.ndarray, convert: Callable[[Any], object]) -> np.ndarray:
    """Equal neighbours, as a client's ids are, share one call and one object."""
    cells = values.ravel()
    starts = np.flatnonzero(np.concatenate([[True], cells[1:] != cells[:-1]]))
    converted = np.array(list(map(convert, cells[starts].tolist())), object)
    return converted.repeat(np.diff(starts, append=cells.size)).reshape(values.shape)
