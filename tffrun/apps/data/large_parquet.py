"""Reads single clients out of a Parquet file, by the row groups that hold them.

No column is seen whole, so the file's schema says which are numbers.
"""

import logging
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tffrun import errors
from tffrun.apps.data import parquet
from tffrun.apps.data.cells import Cells
from tffrun.apps.data.records import ReadOptions, Records
from tffrun.apps.data.stored import StoredRecords, StoredSource

_log = logging.getLogger(__name__)

# A round decodes a row group for each of its clients.
_MOST_CELLS_A_GROUP = 1_000_000


def leave(path: Path, options: ReadOptions, most_bytes: int) -> StoredSource | None:
    """Returns None if the table is no larger than that, or must be read whole."""
    with parquet.opened(path) as file:
        if not file.metadata.num_rows:
            return None
        ignored = {*options.ignore_columns}
        names = parquet.names(file.schema_arrow.names, path)
        used = [written for name, written in names.items() if name not in ignored]
        values = parquet.values_by_group(file, used)
        unused = file.metadata.num_rows * (len(file.schema_arrow) - len(used))
        if (sum(values) + unused) * parquet.BYTES_A_VALUE <= most_bytes:
            return None
        parquet.check_size(file, path)
        table = _Table(path, file, options)
    width = sum(values) // table.bounds[-1]
    if max(values) <= _MOST_CELLS_A_GROUP:
        index = table.index()
        if index.owners is not None and _lie_together(index.owners, table.bounds):
            return StoredSource(StoredRecords(index, table.take, table.signature()))
    _log.info(
        "%s is read whole. To read it by client, name its --client_column, sort it by "
        "that, and write it with a row_group_size of at most %d.",
        path,
        max(_MOST_CELLS_A_GROUP // width, 1),
    )
    return None


def _lie_together(owners: np.ndarray, bounds: np.ndarray) -> bool:
    """Whether there is one row group, or the usual client is in one or two pieces."""
    pieces = owners[np.concatenate([[True], owners[1:] != owners[:-1]])]
    return len(bounds) == 2 or len(pieces) <= 2 * len(set(pieces))


class _Table:
    """Opens the file anew for each read.

    Attributes:
        names: The columns that are used, with the way that the file writes them.
        bounds: The first row of each row group, and the number of rows.
    """

    def __init__(self, path: Path, file: pq.ParquetFile, options: ReadOptions) -> None:
        self._path, self._options, self._metadata = path, options, file.metadata
        names = parquet.names(file.schema_arrow.names, path)
        options.check(names, path)
        self.names = {n: w for n, w in names.items() if n not in options.ignore_columns}
        self._columns = [name for name in self.names if name != options.client_column]
        self._groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
        self._shapes: dict[str, tuple[int, ...]] = {}
        self.bounds = np.cumsum([0, *(group.num_rows for group in self._groups)])

    def signature(self) -> list[int]:
        return [group.total_byte_size for group in self._groups]

    def index(self) -> Records:
        label = self._options.label_among(self._columns)
        client = self._options.client_column
        owners = None
        with parquet.opened(self._path, self._metadata) as file:
            labels = self._values(file.read([self.names[label]])[0], label)
            if client in self.names:
                ids = file.read([self.names[client]])[0]
                owners = self._text(ids, client, as_bytes=False)
        if owners is not None and (empty := owners == "").any():
            raise errors.Error(
                f"{self._path}, row {empty.argmax() + 1}, column {client!r}: the "
                "client's id is empty."
            )
        return Records({label: labels}, owners)

    def take(self, rows: np.ndarray) -> Records:
        order = np.argsort(rows)
        pieces = np.split(rows[order], np.searchsorted(rows[order], self.bounds[1:-1]))
        written = [self.names[name] for name in self._columns]
        with parquet.opened(self._path, self._metadata) as file:
            parts = [
                file.read_row_group(group, written, use_threads=False).take(
                    piece - self.bounds[group]
                )
                for group, piece in enumerate(pieces)
                if len(piece)
            ]
        table = pa.concat_tables(parts).take(np.argsort(order))
        return Records(
            {n: self._values(table[self.names[n]], n, rows) for n in self._columns}
        )

    def _values(
        self, column: pa.ChunkedArray, name: str, rows: np.ndarray | None = None
    ) -> np.ndarray:
        if parquet.is_array(column.type):
            return self._array(
                column, name, np.arange(len(column)) if rows is None else rows
            )
        if name in self._options.text_columns or not parquet.is_number(column.type):
            return self._text(column, name, as_bytes=True)
        values = column.cast(pa.float64(), safe=False).to_numpy()
        if (infinite := np.isinf(values)).any():
            row = infinite.argmax() if rows is None else rows[infinite.argmax()]
            raise errors.Error(
                f"{self._path}, row {row + 1}, column {name!r}: the value is "
                "infinite. Mend or empty it."
            )
        return values

    def _array(
        self, column: pa.ChunkedArray, name: str, rows: np.ndarray
    ) -> np.ndarray:
        is_label = self._options.is_label(name, self._columns)
        values = parquet.array(column, name, self._path, rows, is_label)
        shape = self._shapes.setdefault(name, values.shape[1:])
        if values.shape[1:] != shape:
            raise errors.Error(
                f"{self._path}, row {rows[0] + 1}, column {name!r}: the lists have "
                f"the shape {values.shape[1:]}, and those of other rows {shape}."
            )
        return values

    def _text(self, column: pa.ChunkedArray, name: str, as_bytes: bool) -> np.ndarray:
        cells = Cells.alone(parquet.text(column, name, self._path))
        return cells.text(as_bytes=as_bytes)
