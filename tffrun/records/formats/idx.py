"""Reads IDX files, as MNIST comes in them."""

import gzip
import math
import re
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tffrun import errors
from tffrun.records import sheets, split_names
from tffrun.records.formats import npz
from tffrun.records.options import WAY_IN, ReadOptions
from tffrun.records.sheets import Sheet

NAME = re.compile(
    r"(?P<set>.*?)(?P<kind>image|label)s[-._]idx\d[-._]\w+(\.gz)?", re.IGNORECASE
)

_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def deliver(paths: Sequence[Path], options: ReadOptions) -> list[Sheet]:
    """Reads a pair of images and labels, and a pair named t10k or test, if any."""
    folder = paths[0].parent
    files: dict[str, dict[str, Path]] = {}
    for path, match in ((p, NAME.fullmatch(p.name)) for p in paths):
        assert match
        split = split_names.parse(match["set"])[0] or split_names.TRAIN
        other = files.setdefault(split, {}).setdefault(match["kind"].lower(), path)
        if other.name.removesuffix(".gz") != path.name.removesuffix(".gz"):
            raise errors.Error(f"{other} and {path} are two data sets. Keep one here.")
    for pair in files.values():
        for name in {"image", "label"} - pair.keys():
            raise errors.Error(f"{min(pair.values())} has no {name}s file beside it.")
    return [
        sheets.of_arrays(
            {n: _read(p) for n, p in files[split].items()}, options, folder
        )
        for split in split_names.used(files, options, folder)
    ]


def _read(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        is_packed = file.read(2) == b"\x1f\x8b"
    try:
        with (gzip.open if is_packed else open)(path, "rb") as content:
            zero, code, rank = struct.unpack(">HBB", content.read(4))
            if zero or code not in _DTYPES:
                raise errors.Error(
                    f"{path} does not start as an IDX file does. {WAY_IN}"
                )
            shape = struct.unpack(f">{rank}I", content.read(4 * rank))
            dtype = np.dtype(_DTYPES[code])
            size = math.prod(shape) * dtype.itemsize
            if is_packed:
                npz.check_size(size, path)
            values = content.read(size + 1 if is_packed else -1)
        if len(values) == size:
            return np.frombuffer(values, dtype).reshape(shape)
    except npz.DAMAGE as error:
        raise errors.Error(f"{path} is damaged or no IDX file: {error}") from None
    over = "over " if len(values) > size else ""
    raise errors.Error(
        f"{path} holds {over}{min(len(values), size)} bytes of values, but its shape "
        f"{shape} needs {size}. Was it copied in full?"
    )
