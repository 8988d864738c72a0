"""Reads files of arrays: NumPy's .npz, and IDX as MNIST comes in it."""

import gzip
import lzma
import math
import re
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.lib import format as npy

from tffrun import errors
from tffrun.apps.data import limits
from tffrun.apps.data.array_records import from_arrays
from tffrun.apps.data.records import WAY_IN, Columns, ReadOptions, Source, listing

T = TypeVar("T")

_SPLIT = re.compile(r"^(train|test)_|_(train|test)$", re.IGNORECASE)
_IDX_NAME = re.compile(
    r"(?P<set>.*?)(?P<kind>images|labels)[-._]idx\d[-._]\w+(\.gz)?", re.IGNORECASE
)
_IDX_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
# A zip file that is encrypted gives a RuntimeError, and NumPy's headers are Python.
DAMAGE = (ValueError, EOFError, RuntimeError, OverflowError, SyntaxError, TypeError,
          struct.error, tokenize.TokenError, zipfile.BadZipFile, gzip.BadGzipFile,
          zlib.error, lzma.LZMAError)  # fmt: skip


def read_npz(path: Path, options: ReadOptions) -> Source:
    """Each array is a column. Names like x_train and x_test give a split."""
    if not zipfile.is_zipfile(path):
        raise errors.Error(f"{path} is not an .npz file, or is cut short. {WAY_IN}")
    arrays = {}
    name = None
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
            limits.check_columns(len(archive.infolist()), path)
            _check_size(size, path)
            for member in archive.infolist():
                name = member.filename.removesuffix(".npy")
                arrays[name] = _read_member(archive, member)
    except DAMAGE as error:
        what = "it" if name is None else repr(name)
        raise errors.Error(f"{path}: cannot read {what}: {error}") from None
    return _source(by_split(arrays, options, path), options, path)


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as file:
        if file.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
            return np.array(b"")  # It is no array, and can only be ignored.
        file.seek(0)
        is_first = npy.read_magic(file) == (1, 0)
        header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, _, dtype = header(file)
        size = math.prod(shape) * max(dtype.itemsize, 1)
        if size > member.file_size and not dtype.hasobject:
            raise ValueError(
                f"its shape {shape} needs {size:,} bytes, but it has "
                f"{member.file_size - file.tell():,}. Was it written in full?"
            )
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def _check_size(size: int, path: Path) -> None:
    limits.check_unpacked(size, path.stat().st_size, limits.UNPACKED_ARRAYS, path)
    advice = "An .npz that np.savez wrote is read a few records at a time."
    limits.check_memory(size, path, advice)


def by_split(
    arrays: Mapping[str, T], options: ReadOptions, path: Path
) -> list[dict[str, T]]:
    """The training arrays of an .npz, and any test arrays, by their plain names."""
    splits: dict[str, dict[str, T]] = {}
    for name, values in arrays.items():
        match = _SPLIT.search(name)
        split = (match[1] or match[2]).lower() if match else ""
        splits.setdefault(split, {})[_SPLIT.sub("", name, 1)] = values
    if "train" in splits and all(map(options.ignores, splits.get("", {}))):
        ignored = splits.pop("", {})
        splits = {split: ignored | each for split, each in splits.items()}
    if len(splits) != 1 and splits.keys() != {"train", "test"}:
        raise errors.Error(
            f"{path} holds the arrays [{listing(arrays)}]. Expected names "
            "like x and y, or x_train, y_train, x_test and y_test; leave others "
            "out with --ignore_columns."
        )
    return _train_first(splits)


def is_idx(path: Path) -> bool:
    return bool(_IDX_NAME.fullmatch(path.name))


def read_idx(paths: Sequence[Path], options: ReadOptions) -> Source:
    """Reads a pair of images and labels, and a pair named t10k or test, if any."""
    folder = paths[0].parent
    files: dict[str, dict[str, Path]] = {}
    for path in paths:
        match = _IDX_NAME.fullmatch(path.name)
        assert match
        split = "test" if re.search("t10k|test", match["set"].lower()) else "train"
        name = match["kind"].lower().removesuffix("s")
        other = files.setdefault(split, {}).setdefault(name, path)
        if other.name.removesuffix(".gz") != path.name.removesuffix(".gz"):
            raise errors.Error(f"{other} and {path} are two data sets. Keep one here.")
    for pair in files.values():
        for name in {"image", "label"} - pair.keys():
            (alone,) = pair.values()
            raise errors.Error(f"{alone} has no {name}s file beside it.")
    splits = [
        {name: _read_idx_file(path) for name, path in pair.items()}
        for pair in _train_first(files)
    ]
    return _source(splits, options, folder)


def _train_first(splits: dict[str, T]) -> list[T]:
    return [splits[name] for name in sorted(splits, reverse=True)]


def _source(splits: list[Columns], options: ReadOptions, where: Path) -> Source:
    return Source(*(from_arrays(split, options, where) for split in splits))


def _read_idx_file(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        is_packed = file.read(2) == b"\x1f\x8b"
    try:
        with (gzip.open if is_packed else open)(path, "rb") as content:
            zero, code, rank = struct.unpack(">HBB", content.read(4))
            if zero or code not in _IDX_DTYPES:
                raise errors.Error(
                    f"{path} does not start as an IDX file does. {WAY_IN}"
                )
            shape = struct.unpack(f">{rank}I", content.read(4 * rank))
            dtype = np.dtype(_IDX_DTYPES[code])
            size = math.prod(shape) * dtype.itemsize
            if is_packed:
                _check_size(size, path)
            values = content.read(size + 1 if is_packed else -1)
        if len(values) == size:
            return np.frombuffer(values, dtype).reshape(shape)
    except DAMAGE as error:
        raise errors.Error(f"{path} is damaged or no IDX file: {error}") from None
    raise errors.Error(
        f"{path} holds {'over ' * (len(values) > size)}{min(len(values), size)} bytes "
        f"of values, but its shape {shape} needs {size}. Was it copied in full?"
    )
