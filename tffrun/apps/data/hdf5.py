"""Reads TFF's HDF5 files, which have an array at examples/CLIENT/FEATURE."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from tffrun import errors
from tffrun.apps.data import by_client, limits
from tffrun.apps.data.records import WAY_IN, Columns, ReadOptions, column_name

SUFFIXES = (".h5", ".hdf5", ".hdf")

_LOOKED_AT = 100  # Clients, to estimate the size of all.


def split(path: Path, options: ReadOptions) -> by_client.Split:
    """Opens the file anew for each read."""
    packed = path.stat().st_size

    def check(size: int) -> int:
        limits.check_unpacked(size, packed, limits.UNPACKED_COLUMNS, path)
        return size

    def read(client: str) -> Columns:
        with _examples(path) as examples:
            features = _features(examples, client, path)
            size = check(sum(feature.nbytes for feature in features.values()))
            where = f"{path}, client {client!r}"
            limits.check_memory(size, where, "Split it into several clients.")
            if not size:
                return {}
            return {n: _values(f, n, options, where) for n, f in features.items()}

    with _examples(path) as examples:
        ids = sorted(examples)
        sample = ids[:: len(ids) // _LOOKED_AT + 1]
        size = sum(
            f.nbytes for c in sample for f in _features(examples, c, path).values()
        )
    size = check(size * len(ids) // max(len(sample), 1))
    return by_client.Split(path, ids, read, max(size, packed))


@contextlib.contextmanager
def _examples(path: Path) -> Iterator[h5py.Group]:
    try:
        with h5py.File(path, "r") as file:
            if not isinstance(examples := file.get("examples"), h5py.Group):
                raise _other_layout(path)
            yield examples
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise errors.Error(
            f"{path} is not a readable HDF5 file: {error}. {WAY_IN}"
        ) from None


def _features(examples: h5py.Group, client: str, path: Path) -> dict[str, h5py.Dataset]:
    if not isinstance(group := examples[client], h5py.Group):
        raise _other_layout(path)
    features = dict(group.items())
    for name, feature in features.items():
        if not isinstance(name, str) or not isinstance(feature, h5py.Dataset):
            raise _other_layout(path)
    return features


def _values(
    feature: h5py.Dataset, name: str, options: ReadOptions, where: str
) -> np.ndarray:
    if not options.needs(column_name(name)):
        return np.empty(0)
    limits.check_record(feature.shape, f"{where}: {name!r}")
    if feature.dtype.hasobject and not h5py.check_string_dtype(feature.dtype):
        raise errors.Error(
            f"{where}: {name!r} has no fixed shape. Leave it out with "
            f"--ignore_columns. {WAY_IN}"
        )
    return by_client.as_images(np.asarray(feature[()]), options.image_size)


def _other_layout(path: Path) -> errors.Error:
    return errors.Error(
        f"{path} does not have TFF's layout, with an array at "
        f"examples/CLIENT/FEATURE. {WAY_IN}"
    )
