"""Reads single records out of an .npz that is not compressed."""

import dataclasses
import logging
import math
import struct
import zipfile
from pathlib import Path

import numpy as np

from tffrun import errors
from tffrun.apps.data import arrays, limits
from tffrun.apps.data.array_records import from_arrays
from tffrun.apps.data.records import ReadOptions, Records, column_name
from tffrun.apps.data.stored import StoredRecords, StoredSource

_log = logging.getLogger(__name__)

_ZIP_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of what follows.


@dataclasses.dataclass(frozen=True)
class _Array:
    """Its values lie in the file from `start` on, a record after the other."""

    path: Path
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype
    checksum: int

    def take(self, rows: np.ndarray) -> np.ndarray:
        """A memory map would keep every page that it touched."""
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        content = np.empty((len(rows), size), np.uint8)
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1).tolist()
        try:
            with self.path.open("rb") as file:
                for first, end in zip(starts, [*starts[1:], len(rows)], strict=True):
                    file.seek(self.start + int(rows[first]) * size)
                    if file.readinto(content[first:end].data) < (end - first) * size:
                        raise OSError("it has become shorter")
        except OSError as error:
            raise errors.Error(f"Cannot read {self.path}: {error}.") from None
        return content.view(self.dtype).reshape(len(rows), *self.shape[1:])


def leave(path: Path, options: ReadOptions, most_bytes: int) -> StoredSource | None:
    """Returns None if the arrays are no larger than that, or must be read whole."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
        if sum(member.file_size for member in members) <= most_bytes:
            return None
        found = {m.filename.removesuffix(".npy"): _locate(path, m) for m in members}
    except arrays.DAMAGE:
        return None  # Reading it whole says what is wrong.
    splits = []
    for split in arrays.by_split(found, options, path):
        named = {column_name(name): array for name, array in split.items()}
        options.check(named, path)
        used = {n: a for n, a in named.items() if a and n not in options.ignore_columns}
        if named.keys() - used.keys() - {*options.ignore_columns}:
            _log.info(
                "%s is read whole. To read it by client, write it with np.savez and "
                "not np.savez_compressed, from arrays in C order.",
                path,
            )
            return None
        if len(named) < len(split) or len({a.shape[0] for a in used.values()}) > 1:
            return None
        splits.append(_records(used, options, path))
    return StoredSource(*splits)


def _locate(path: Path, member: zipfile.ZipInfo) -> _Array | None:
    if member.compress_type != zipfile.ZIP_STORED:
        return None
    with path.open("rb") as file:
        file.seek(member.header_offset)
        begin = file.seek(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))), 1)
        if np.lib.format.read_magic(file) != (1, 0):
            return None
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
        start = file.tell()
    size = math.prod(shape) * dtype.itemsize
    if fortran_order or dtype.hasobject or not shape or not size:
        return None
    if start - begin + size != member.file_size:
        raise ValueError("The array is cut short.")
    return _Array(path, start, shape, dtype, member.CRC)


def _records(
    used: dict[str, _Array], options: ReadOptions, path: Path
) -> StoredRecords:
    for name, array in used.items():
        limits.check_record(array.shape, f"{path}: {name!r}")
    columns = [name for name in used if name != options.client_column]
    label = options.label_among(columns)
    checked = dataclasses.replace(options, names_are_optional=True, label_column=label)

    def read(names: list[str], rows: np.ndarray) -> Records:
        return from_arrays({n: used[n].take(rows) for n in names}, checked, path, rows)

    indexed = [name for name in used if name in (label, options.client_column)]
    return StoredRecords(
        read(indexed, np.arange(used[label].shape[0])),
        lambda rows: read(columns, rows),
        sorted((name, array.checksum) for name, array in used.items()),
    )
