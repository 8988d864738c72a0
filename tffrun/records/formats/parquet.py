"""Reads a Parquet file: whole, in pieces, or by the row groups that hold some rows."""

import contextlib
import logging
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tffrun import errors
from tffrun.records import limits, schema
from tffrun.records.formats import arrow, file_bytes
from tffrun.records.options import WAY_IN, ReadOptions
from tffrun.records.sheets import ByRow, Sheet

_log = logging.getLogger(__name__)

SUFFIXES = (".parquet", ".pq")

_BYTES_A_VALUE = 8
_VALUES_A_PIECE = 500_000
_MOST_VALUES_A_GROUP = 1_000_000  # A round decodes a row group for each client.


class File:
    """A Parquet file. It is opened anew for each read, so any thread may use it."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._path, self._options = path, options
        with self._explained():
            self._metadata = metadata = pq.read_metadata(path)
            fields = metadata.schema.to_arrow_schema()
        limits.check_columns(len(fields), path)
        names = options.named(fields.names, path)
        self._titles = {  # Without pandas' row numbers.
            name: title
            for name, title in zip(names, fields.names, strict=True)
            if not name.startswith("__index_level_")
        }
        groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        lists = [
            n for n, leaf in enumerate(metadata.schema) if leaf.max_repetition_level
        ]
        self._values = [
            group.num_rows * (metadata.num_columns - len(lists))
            + sum(group.column(leaf).num_values for leaf in lists)
            for group in groups
        ]
        self._bounds = np.cumsum([0, *(group.num_rows for group in groups)])
        if sum(self._values) <= 0 or metadata.num_rows <= 0:
            raise errors.Error(f"{path} has no rows below its header.")
        self._nbytes = sum(self._values) * _BYTES_A_VALUE
        size = max(self._nbytes, sum(group.total_byte_size for group in groups))
        limits.check_unpacked(size, path, limits.UNPACKED_COLUMNS)

    def delivery(self) -> Sheet | ByRow:
        options = self._options
        if options.most_bytes is None or self._nbytes <= options.most_bytes:
            return self.whole()
        if options.keeps_clients and self._clients_lie_together():
            count = self._metadata.num_rows
            return ByRow(count, self._take, lambda: file_bytes.checksum([self._path]))
        _log.info(
            "%s is read whole. To read it by client, name its --client_column, sort it "
            "by that, and write it with a row_group_size of at most %d.",
            self._path,
            max(_MOST_VALUES_A_GROUP * self._bounds[-1] // sum(self._values), 1),
        )
        return self.whole()

    def whole(self) -> Sheet:
        advice = "Name its --client_column, to read it by client."
        limits.check_memory(self._nbytes, self._path, advice)
        return self._take(None, None)

    def pieces(self) -> Iterator[Sheet]:
        count = max(_VALUES_A_PIECE * self._bounds[-1] // sum(self._values), 1)
        start, titles = 0, self._needed(None)
        with self._opened() as file:
            for batch in file.iter_batches(count, columns=titles, use_threads=False):
                rows = np.arange(start, start + len(batch))
                start += len(batch)
                yield self._sheet(pa.Table.from_batches([batch]), rows)

    def _take(self, rows: np.ndarray | None, names: Collection[str] | None) -> Sheet:
        titles = self._needed(names)
        with self._opened() as file:
            if rows is None:
                return self._sheet(file.read(titles), None)
            order = np.argsort(rows)
            ends = np.searchsorted(rows[order], self._bounds[1:-1])
            parts = [
                file.read_row_group(group, titles, use_threads=False).take(
                    own - self._bounds[group]
                )
                for group, own in enumerate(np.split(rows[order], ends))
                if len(own)
            ]
        return self._sheet(pa.concat_tables(parts).take(np.argsort(order)), rows)

    def _needed(self, names: Collection[str] | None) -> list[str]:
        wanted = filter(self._options.needs, self._titles if names is None else names)
        return [self._titles[name] for name in wanted if name in self._titles]

    def _sheet(self, table: pa.Table, rows: np.ndarray | None) -> Sheet:
        read = dict(zip(table.column_names, table.columns, strict=True))
        for column in read.values():
            if pa.types.is_dictionary(column.type):  # Repeated text is still packed.
                size = sum(map(_characters, column.chunks))
                limits.check_unpacked(size, self._path, limits.UNPACKED_COLUMNS)
        columns = {name: read.get(title) for name, title in self._titles.items()}
        return arrow.sheet(columns, self._path, self._options, rows)

    def _clients_lie_together(self) -> bool:
        """Whether there is one row group, or the usual client is in a piece or two."""
        client = self._options.client_column
        if client not in self._titles or max(self._values) > _MOST_VALUES_A_GROUP:
            return False
        owners = schema.written(self._take(None, [client]), client)
        runs = owners[np.concatenate([[True], owners[1:] != owners[:-1]])]
        return len(self._values) == 1 or len(runs) <= 2 * len(set(runs))

    @contextlib.contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        leaves = [c.path for c in self._metadata.schema if not c.max_repetition_level]
        with (
            self._explained(),
            pq.ParquetFile(
                self._path,
                metadata=self._metadata,
                read_dictionary=leaves,
                buffer_size=1 << 16,
                pre_buffer=False,
            ) as file,
        ):
            yield file

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise errors.Error(
                f"{self._path} is not a readable Parquet file: {error} {WAY_IN}"
            ) from None


def _characters(cells: pa.DictionaryArray) -> int:
    lengths = pc.binary_length(cells.dictionary.cast(pa.large_binary()))
    return pc.sum(lengths.take(cells.indices)).as_py() or 0
