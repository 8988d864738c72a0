"""Reads the rows of a Parquet file, with the types that its schema gives."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tffrun import errors
from tffrun.apps.data import limits, sheets
from tffrun.apps.data.array_records import checked
from tffrun.apps.data.records import WAY_IN, ReadOptions
from tffrun.apps.data.sheets import Sheet

BYTES_A_VALUE = 8

_VALUES_A_PIECE = 500_000
_BUFFER_BYTES = 1 << 16


def read(path: Path, options: ReadOptions) -> Sheet:
    with opened(path) as file:
        size = check_size(file, path) * BYTES_A_VALUE
        limits.check_memory(
            size, path, "Name its --client_column, to read it by client."
        )
        return _sheet(file.read(), 0, path, options)


def pieces(path: Path, options: ReadOptions) -> Iterator[Sheet]:
    """At least one, and none is empty."""
    with opened(path) as file:
        values = check_size(file, path)
        rows = max(_VALUES_A_PIECE * file.metadata.num_rows // values, 1)
        start = 0
        for batch in file.iter_batches(rows, use_threads=False):
            yield _sheet(pa.Table.from_batches([batch]), start, path, options)
            start += len(batch)


@contextlib.contextmanager
def opened(
    path: Path, metadata: pq.FileMetaData | None = None
) -> Iterator[pq.ParquetFile]:
    try:
        metadata = metadata or pq.read_metadata(path)
        # Repeated text stays packed until its size is known.
        leaves = [
            leaf.path for leaf in metadata.schema if not leaf.max_repetition_level
        ]
        with pq.ParquetFile(
            path,
            metadata=metadata,
            read_dictionary=leaves,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
        ) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise errors.Error(
            f"{path} is not a readable Parquet file: {error} {WAY_IN}"
        ) from None


def names(header: list[str], path: Path) -> dict[str, str]:
    """Each column's name, with the way that the file writes it."""
    limits.check_columns(len(header), path)
    pairs = zip(sheets.names(header, str(path)), header, strict=True)
    # Without pandas' row numbers.
    return {n: written for n, written in pairs if not n.startswith("__index_level_")}


def values_by_group(file: pq.ParquetFile, written: list[str]) -> list[int]:
    """How many values each row group has in these columns, with those in lists."""
    groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
    lists = tuple(f"{f.name}." for f in file.schema_arrow if is_array(f.type))
    lists = tuple(prefix for prefix in lists if prefix[:-1] in written)
    leaves = [n for n, leaf in enumerate(file.schema) if leaf.path.startswith(lists)]
    return [
        group.num_rows * (len(written) - len(leaves))
        + sum(group.column(leaf).num_values for leaf in leaves)
        for group in groups
    ]


def is_number(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
    return any(test(kind) for test in tests)


def is_array(kind: pa.DataType) -> bool:
    lists = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    return isinstance(getattr(kind, "storage_type", kind), lists)


def text(column: pa.ChunkedArray, name: str, path: Path) -> pa.ChunkedArray:
    try:
        if pa.types.is_dictionary(column.type):
            size = sum(map(_characters, column.chunks))
            limit = limits.UNPACKED_COLUMNS
            limits.check_unpacked(size, path.stat().st_size, limit, path)
        return pc.utf8_trim_whitespace(pc.fill_null(column.cast(pa.string()), ""))
    except pa.ArrowException:
        raise _unusable(column, name, path) from None


def array(
    column: pa.ChunkedArray, name: str, path: Path, rows: np.ndarray, is_label: bool
) -> np.ndarray:
    """Takes lists of numbers, or of such lists, and where in the file they are."""
    values = column.combine_chunks()
    shape = [len(values)]
    tensor_shape = getattr(values.type, "shape", None)
    while is_array(values.type):
        values = getattr(values, "storage", values)
        lengths = np.asarray(pc.fill_null(pc.list_value_length(values), 0))
        if (odd := (lengths != lengths[0]) | (lengths == 0)).any():
            row = rows[odd.argmax() * len(rows) // len(lengths)]
            raise errors.Error(
                f"{path}, row {row + 1}, column {name!r}: a list of "
                f"{lengths[odd.argmax()]} values, but all must have one length above "
                "0. Pad them, or leave the column out with --ignore_columns."
            )
        shape.append(int(lengths[0]))
        values = values.flatten()
    if not (is_number(values.type) or pa.types.is_boolean(values.type)):
        raise _unusable(column, name, path)
    if values.null_count or pa.types.is_decimal(values.type):
        values = values.cast(pa.float64(), safe=False)
    numbers = np.asarray(values).reshape(shape[0], *(tensor_shape or shape[1:]))
    return checked(numbers, f"{path}: {name!r}", rows, is_label=is_label)


def _sheet(table: pa.Table, start: int, path: Path, options: ReadOptions) -> Sheet:
    rows = np.arange(start, start + table.num_rows)
    sheet = Sheet(path, {}, rows + 1, None)
    blank = pa.chunked_array([pa.repeat("", len(rows))])
    found = names(table.column_names, path)
    for name, written in found.items():
        column = table[written]
        sheet.cells[name] = blank
        if not options.needs(name):
            continue
        if is_array(column.type) and name not in options.written_columns:
            is_label = options.is_label(name, found)
            sheet.arrays[name] = array(column, name, path, rows, is_label)
            continue
        sheet.cells[name] = text(column, name, path)
        if not options.predates_format_3 and not pa.types.is_null(column.type):
            sheet.is_number[name] = is_number(column.type)
    return sheet


def check_size(file: pq.ParquetFile, path: Path) -> int:
    """Returns the number of values."""
    limits.check_columns(len(file.schema_arrow), path)
    values = sum(values_by_group(file, file.schema_arrow.names))
    if values <= 0 or file.metadata.num_rows <= 0:
        raise errors.Error(f"{path} has no rows below its header.")
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    size = max(values * BYTES_A_VALUE, sum(group.total_byte_size for group in groups))
    limits.check_unpacked(size, path.stat().st_size, limits.UNPACKED_COLUMNS, path)
    return values


def _characters(cells: pa.DictionaryArray) -> int:
    lengths = pc.binary_length(cells.dictionary.cast(pa.large_string()))
    return pc.sum(lengths.take(cells.indices)).as_py() or 0


def _unusable(column: pa.ChunkedArray, name: str, path: Path) -> errors.Error:
    return errors.Error(
        f"{path}: column {name!r} holds {column.type}, not numbers, text or lists of "
        f"numbers. Leave it out with --ignore_columns. {WAY_IN}"
    )
