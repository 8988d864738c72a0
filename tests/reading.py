"""Reads data as a run does, and gives all of its records at once."""

import dataclasses

import numpy as np

from tffrun.apps import reading
from tffrun.records.options import ReadOptions
from tffrun.records.stores import Rows


@dataclasses.dataclass
class Whole:
    schema: dict
    columns: dict
    owners: np.ndarray | None

    @classmethod
    def of(cls, store):
        if store is None:
            return None
        if isinstance(store, Rows):
            records, owners = store.read(np.arange(store.count), None), store.owners
        else:
            records, sizes = store.read(store.ids)
            owners = np.repeat(np.array(store.ids, object), sizes)
        return cls(store.schema, records.columns(store.schema), owners)

    @property
    def lists(self):
        return {name: values.tolist() for name, values in self.columns.items()}


@dataclasses.dataclass
class Splits:
    train: Whole
    test: Whole | None


def opened(data, **options):
    return reading.open_data(data, ReadOptions(**options))


def read(data, **options):
    found = opened(data, **options)
    return Splits(Whole.of(found.train), Whole.of(found.test))


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
