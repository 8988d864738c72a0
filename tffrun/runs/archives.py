"""Named tensors in an .npz file, which is read without unpickling anything.

NumPy pads strings with NUL bytes, and drops all of those when it reads one. A string
may end in NULs of its own, as a serialised tensor can, so its length is stored too.
"""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tffrun.runs import atomic

_LENGTHS = "lengths_of_"


def as_array(tensor: Any) -> np.ndarray:
    return np.asarray(tensor, object if isinstance(tensor, bytes) else None)


def write(path: Path, tensors: Mapping[str, Any]) -> None:
    arrays: dict[str, Any] = {}
    for name, tensor in tensors.items():
        array = arrays[name] = as_array(tensor)
        if array.dtype == object:
            arrays[name] = array.astype(bytes)
            arrays[_LENGTHS + name] = np.fromiter(map(len, array.flat), np.int64)
    archive = io.BytesIO()  # `savez` does not clean up after a failed write.
    np.savez(archive, **arrays)
    with atomic.replacing(path) as draft:
        draft.write_bytes(archive.getbuffer())


def read(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        arrays = dict(archive)
    for key in [key for key in arrays if key.startswith(_LENGTHS)]:
        name = key.removeprefix(_LENGTHS)
        pairs = zip(arrays[name].flat, arrays.pop(key), strict=True)
        strings = [string.ljust(length, b"\0") for string, length in pairs]
        arrays[name] = np.array(strings, object).reshape(arrays[name].shape)
    return arrays
