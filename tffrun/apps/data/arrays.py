"""Reads files of arrays: NumPy's .npz, and IDX as MNIST comes in it."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from tffrun import errors
from tffrun.apps.data.records import Columns, ReadOptions, Source, from_arrays, listing

T = TypeVar("T")

_SPLIT = re.compile(r"^(train|test)_|_(train|test)$", re.IGNORECASE)
_IDX_NAME = re.compile(
    r"(?P<set>.*?)(?P<kind>images|labels)[-._]idx\d[-._]\w+(\.gz)?", re.IGNORECASE
)
_IDX_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_DAMAGE = (ValueError, EOFError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error)


def read_npz(path: Path, options: ReadOptions) -> Source:
    """Each array is a column. Names like x_train and x_test give a split."""
    if not zipfile.is_zipfile(path):
        raise errors.Error(f"{path} is not an .npz file, or is cut short.")
    arrays = {}
    with np.load(path, allow_pickle=False) as archive:
        for name in archive.files:
            try:
                arrays[name] = np.asarray(archive[name])
            except _DAMAGE as error:
                raise errors.Error(f"{path}: cannot read {name!r}: {error}") from None
    return _source(by_split(arrays, options, path), options, path)


def by_split(
    arrays: Mapping[str, T], options: ReadOptions, path: Path
) -> list[dict[str, T]]:
    """The training arrays of an .npz, and any test arrays, by their plain names."""
    splits: dict[str, dict[str, T]] = {}
    for name, values in arrays.items():
        match = _SPLIT.search(name)
        split = (match[1] or match[2]).lower() if match else ""
        splits.setdefault(split, {})[_SPLIT.sub("", name, 1)] = values
    if "train" in splits and splits.get("", {}).keys() <= {*options.ignore_columns}:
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
    content = path.read_bytes()
    try:
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        zero, code, rank = struct.unpack_from(">HBB", content)
        shape = struct.unpack_from(f">{rank}I", content, 4)
    except (*_DAMAGE, struct.error) as error:
        raise errors.Error(f"{path} is damaged or no IDX file: {error}") from None
    if zero or code not in _IDX_DTYPES:
        raise errors.Error(f"{path} does not start as an IDX file does.")
    dtype = np.dtype(_IDX_DTYPES[code])
    start = 4 + 4 * rank
    size = math.prod(shape) * dtype.itemsize
    if len(content) - start != size:
        raise errors.Error(
            f"{path} holds {len(content) - start} bytes of values, but its shape "
            f"{shape} needs {size}. Was it copied in full?"
        )
    return np.frombuffer(content, dtype, offset=start).reshape(shape)
