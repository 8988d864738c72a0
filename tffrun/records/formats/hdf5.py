"""Reads TFF's HDF5 files, which have an array at examples/CLIENT/FEATURE."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from tffrun import errors
from tffrun.records import limits, sheets
from tffrun.records.formats import examples, file_bytes
from tffrun.records.options import WAY_IN, ReadOptions
from tffrun.records.sheets import ByClient, Sheet

SUFFIXES = (".h5", ".hdf5", ".hdf")

_LOOKED_AT = 100  # Clients, to estimate the size of all.


def deliver(path: Path, options: ReadOptions) -> ByClient:
    """Opens the file anew for each read."""
    packed = path.stat().st_size

    def read(client: str) -> Sheet | None:
        where = f"{path}, client {client!r}"
        with _clients(path) as clients:
            features = _features(clients, client, path)
            if not (size := sum(each.nbytes for each in features.values())):
                return None
            limits.check_unpacked(size, path, limits.UNPACKED_COLUMNS)
            limits.check_memory(size, where, "Split it into several clients.")
            names = options.named(features, path)
            columns = {
                name: _values(feature, f"{where}: {name!r}", options)
                if options.needs(name)
                else None
                for name, feature in zip(names, features.values(), strict=True)
            }
        return sheets.of_columns(columns, where)

    with _clients(path) as clients:
        ids = sorted(clients)
        sample = ids[:: len(ids) // _LOOKED_AT + 1]
        size = sum(
            f.nbytes for c in sample for f in _features(clients, c, path).values()
        )
    size = size * len(ids) // max(len(sample), 1)
    limits.check_unpacked(size, path, limits.UNPACKED_COLUMNS)
    size = max(size, packed)
    return ByClient(ids, read, str(path), size, lambda: file_bytes.checksum([path]))


@contextlib.contextmanager
def _clients(path: Path) -> Iterator[h5py.Group]:
    try:
        with h5py.File(path, "r") as file:
            if not isinstance(clients := file.get("examples"), h5py.Group):
                raise _other_layout(path)
            yield clients
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise errors.Error(
            f"{path} is not a readable HDF5 file: {error}. {WAY_IN}"
        ) from None


def _features(clients: h5py.Group, client: str, path: Path) -> dict[str, h5py.Dataset]:
    if not isinstance(group := clients[client], h5py.Group):
        raise _other_layout(path)
    features = dict(group.items())
    for name, feature in features.items():
        if not isinstance(name, str) or not isinstance(feature, h5py.Dataset):
            raise _other_layout(path)
    return features


def _values(feature: h5py.Dataset, what: str, options: ReadOptions) -> np.ndarray:
    limits.check_record(feature.shape, what)
    if feature.dtype.hasobject and not h5py.check_string_dtype(feature.dtype):
        raise errors.Error(
            f"{what} has no fixed shape. Leave it out with --ignore_columns. {WAY_IN}"
        )
    return examples.as_images(np.asarray(feature[()]), options.image_size)


def _other_layout(path: Path) -> errors.Error:
    return errors.Error(
        f"{path} does not have TFF's layout, with an array at "
        f"examples/CLIENT/FEATURE. {WAY_IN}"
    )
