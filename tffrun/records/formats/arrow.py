"""Makes a sheet of an Arrow table, as Parquet and a DataFrame give one."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tffrun import errors
from tffrun.records import sheets
from tffrun.records.options import WAY_IN, ReadOptions
from tffrun.records.sheets import Sheet


def sheet(
    columns: Mapping[str, pa.ChunkedArray | None],
    where: object,
    options: ReadOptions,
    rows: np.ndarray | None = None,
) -> Sheet:
    """Takes columns by their names, and for a part of a file, the rows that it has."""
    plain = sheets.of_columns(columns, where, rows)
    texts = set()
    for name, column in columns.items():
        if column is None or is_number(column.type):
            continue
        try:
            if is_array(column.type):
                plain.columns[name] = _array(column, name, plain)
                continue
            plain.columns[name] = _text(column, options)
        except pa.ArrowException:
            raise errors.Error(
                f"{where}: column {name!r} holds {column.type}, not numbers, text or "
                f"lists of numbers. Leave it out with --ignore_columns. {WAY_IN}"
            ) from None
        kind = getattr(column.type, "value_type", column.type)  # Of a dictionary.
        if options.trusts_types and not (pa.types.is_null(kind) or is_number(kind)):
            texts.add(name)
    return dataclasses.replace(plain, texts=frozenset(texts))


def is_number(kind: pa.DataType) -> bool:
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
    return any(test(kind) for test in tests)


def is_array(kind: pa.DataType) -> bool:
    lists = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    return isinstance(getattr(kind, "storage_type", kind), lists)


def _text(column: pa.ChunkedArray, options: ReadOptions) -> pa.ChunkedArray:
    if pa.types.is_boolean(column.type):
        column = pc.if_else(column, options.booleans[1], options.booleans[0])
    return pc.utf8_trim_whitespace(column.cast(pa.string()).fill_null(""))


def _array(column: pa.ChunkedArray, name: str, part_of: Sheet) -> np.ndarray:
    """Takes lists of numbers, or of such lists."""
    values = column.combine_chunks()
    shape = [len(values)]
    tensor_shape = getattr(values.type, "shape", None)
    while is_array(values.type):
        values = getattr(values, "storage", values)
        lengths = np.asarray(pc.list_value_length(values).fill_null(0))
        if (odd := (lengths != lengths[0]) | (lengths == 0)).any():
            place = part_of.place(odd.argmax() * len(column) // len(lengths))
            raise errors.Error(
                f"{place}, column {name!r}: a list of {lengths[odd.argmax()]} values, "
                "but all must have one length above 0. Pad them, or leave the column "
                "out with --ignore_columns."
            )
        shape.append(int(lengths[0]))
        values = values.flatten()
    if not (is_number(values.type) or pa.types.is_boolean(values.type)):
        raise pa.ArrowTypeError
    if values.null_count or pa.types.is_decimal(values.type):
        values = values.cast(pa.float64(), safe=False)
    return np.asarray(values).reshape(shape[0], *(tensor_shape or shape[1:]))
