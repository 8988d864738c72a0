"""Reads NumPy's .npz: whole, or single records if it is not compressed."""

import dataclasses
import gzip
import logging
import lzma
import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from tffrun import errors
from tffrun.records import limits, sheets, split_names
from tffrun.records.options import WAY_IN, ReadOptions
from tffrun.records.records import column_name, listing
from tffrun.records.sheets import ByRow, Delivery, Sheet

_log = logging.getLogger(__name__)

# A zip file that is encrypted gives a RuntimeError, and NumPy's headers are Python.
DAMAGE = (ValueError, EOFError, RuntimeError, OverflowError, SyntaxError, TypeError,
          struct.error, tokenize.TokenError, zipfile.BadZipFile, gzip.BadGzipFile,
          zlib.error, lzma.LZMAError)  # fmt: skip
_ZIP_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of what follows.


@dataclasses.dataclass(frozen=True)
class _Array:
    """One member of the archive.

    Attributes:
        start: Where in the file its records lie one after the other, if they do.
    """

    path: Path
    member: zipfile.ZipInfo
    shape: tuple[int, ...]
    dtype: np.dtype
    start: int | None

    def read(self, rows: np.ndarray | None) -> np.ndarray:
        try:
            if rows is not None:
                return self._at(rows)
            with (
                zipfile.ZipFile(self.path) as archive,
                archive.open(self.member) as file,
            ):
                return npy.read_array(file, allow_pickle=False)
        except (*DAMAGE, OSError) as error:
            raise _unreadable(self.path, self.member, error) from None

    def _at(self, rows: np.ndarray) -> np.ndarray:
        """Reads these rows. A memory map would keep every page that it touched."""
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        content = np.empty((len(rows), size), np.uint8)
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1).tolist()
        with self.path.open("rb") as file:
            for first, end in zip(starts, [*starts[1:], len(rows)], strict=True):
                file.seek((self.start or 0) + int(rows[first]) * size)
                if file.readinto(content[first:end].data) < (end - first) * size:
                    raise OSError("the file has become shorter")
        return content.view(self.dtype).reshape(len(rows), *self.shape[1:])


def deliver(path: Path, options: ReadOptions) -> list[Delivery]:
    """Each array is a column. Names such as x_train and test_images give a split."""
    try:
        archive = zipfile.ZipFile(path)
    except DAMAGE:
        raise errors.Error(
            f"{path} is not an .npz file, or is cut short. {WAY_IN}"
        ) from None
    with archive:
        members = {m.filename.removesuffix(".npy"): m for m in archive.infolist()}
        limits.check_columns(len(members), path)
        splits = [
            {
                name: _located(path, archive, members[title])
                if options.needs(name)
                else None
                for name, title in split.items()
            }
            for split in _by_split(members, options, path)
        ]
    used = [array for split in splits for array in split.values() if array]
    size = sum(array.member.file_size for array in used)
    if options.most_bytes is not None and size > options.most_bytes:
        if all(array.start for array in used):
            return [_by_row(split, path) for split in splits]
        _log.info(
            "%s is read whole. To read it by client, write it with np.savez and not "
            "np.savez_compressed, from arrays in C order.",
            path,
        )
    check_size(size, path)
    return [_sheet(split, path, None, None) for split in splits]


def check_size(size: int, path: Path) -> None:
    limits.check_unpacked(size, path, limits.UNPACKED_ARRAYS)
    advice = "An .npz that np.savez wrote is read a few records at a time."
    limits.check_memory(size, path, advice)


def _by_split(
    titles: Collection[str], options: ReadOptions, path: Path
) -> list[dict[str, str]]:
    """Returns the titles of the training arrays and of any held-out ones, by name."""
    splits: dict[str | None, dict[str, str]] = {}
    for title in titles:
        split, rest = split_names.parse(title)
        splits.setdefault(split, {})[title] = rest or title
    plain = splits.pop(None, {})
    all_are_marked = all(options.ignores(column_name(title)) for title in plain)
    if len(splits) > 1 or (splits and all_are_marked):
        chosen = [plain | splits[s] for s in split_names.used(splits, options, path)]
        is_clear = all_are_marked and (split_names.TRAIN in splits or len(splits) == 1)
    else:  # A name such as test_score is then just a name.
        chosen = [{title: title for title in titles}]
        rests = (rest for split in splits.values() for rest in split.values())
        is_clear = bool(titles) and plain.keys().isdisjoint(rests)
    if not is_clear:
        raise errors.Error(
            f"{path} holds the arrays [{listing(titles)}]. Expected names like x and "
            "y, or x_train, y_train, x_test and y_test; leave others out with "
            "--ignore_columns."
        )
    return [dict(zip(options.named(s.values(), path), s, strict=True)) for s in chosen]


def _located(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> _Array:
    try:
        with archive.open(member) as file:
            if npy.read_magic(file) == (1, 0):
                shape, is_fortran, dtype = npy.read_array_header_1_0(file)
            else:
                shape, is_fortran, dtype = npy.read_array_header_2_0(file)
            start = file.tell()
        size = math.prod(shape) * max(dtype.itemsize, 1)
        if size > member.file_size - start and not dtype.hasobject:
            raise ValueError(
                f"its shape {shape} needs {size:,} bytes, but it has "
                f"{member.file_size - start:,}. Was it written in full?"
            )
        is_stored = member.compress_type == zipfile.ZIP_STORED
        if is_fortran or dtype.hasobject or not (is_stored and shape and size):
            return _Array(path, member, shape, dtype, None)
        with path.open("rb") as file:
            file.seek(member.header_offset)
            start += file.seek(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))), 1)
        return _Array(path, member, shape, dtype, start)
    except DAMAGE as error:
        raise _unreadable(path, member, error) from None


def _by_row(split: dict[str, _Array | None], path: Path) -> ByRow:
    used = {name: array for name, array in split.items() if array}
    blanks = {n: np.broadcast_to(0, a.shape) for n, a in used.items()}
    return ByRow(
        sheets.of_columns(blanks, path).count,
        lambda rows, names: _sheet(split, path, rows, names),
        lambda: sorted((name, array.member.CRC) for name, array in used.items()),
    )


def _sheet(
    split: dict[str, _Array | None],
    path: Path,
    rows: np.ndarray | None,
    names: Collection[str] | None,
) -> Sheet:
    columns = {
        name: array.read(rows) if array and (names is None or name in names) else None
        for name, array in split.items()
    }
    return sheets.of_columns(columns, path, rows)


def _unreadable(path: Path, member: zipfile.ZipInfo, error: Exception) -> errors.Error:
    name = member.filename.removesuffix(".npy")
    return errors.Error(f"{path}: cannot read {name!r}: {error}")
