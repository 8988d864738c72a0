"""Reads a TFF `ClientData` on the driver: all of it, or a client at a time.

Its datasets may lean on the driver's files or Python functions, which a worker on
another host does not have.
"""

import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import cachetools
import numpy as np

from tffrun import errors
from tffrun.apps.data import array_dates
from tffrun.apps.data.array_records import from_arrays
from tffrun.apps.data.records import Columns, ReadOptions, Records, Source
from tffrun.apps.data.stored import StoredClients, StoredSource

_log = logging.getLogger(__name__)

_RECORDS_A_READ = 4096
_MOST_CLIENTS = 1000  # To read before the first round, at a few milliseconds each.
_CACHED_BYTES = 32 << 20
_BYTES_AN_ARRAY = 400  # What Python adds to its values.
_READ_TWICE = 5


def read(data: Any, options: ReadOptions, where: str) -> Source:
    """Reads a `ClientData` of single records, or a pair to train and to test on."""
    splits = _splits(data, where)
    source = Source(*(split.joined(list(split), options) for split in splits))
    return array_dates.in_source(source, options, where)


def read_or_leave(
    data: Any, options: ReadOptions, where: str, most_bytes: int
) -> Source | StoredSource:
    """Leaves the clients unread if they are many, or have over `most_bytes`."""
    if options.client_column:  # Any client may hold any owner's records.
        return read(data, options, where)
    splits = _splits(data, where)
    if source := _read_if_small(splits, options, most_bytes):
        return array_dates.in_source(source, options, where)
    stored = [split.stored(options) for split in splits]
    if not splits[0].is_steady():
        _log.warning(
            "%s is read whole, because a client's records or their order change from "
            "one read to the next. Leave the shuffling to the run.",
            where,
        )
        return read(data, options, where)
    first = list(map(str, list(splits[0].ids)[:_READ_TWICE]))
    return array_dates.in_stored(StoredSource(*stored), options, where, first)


class _Split:
    """One `ClientData`. Iterating over it reads each client, and gives its id too."""

    def __init__(self, data: Any, where: str) -> None:
        import tensorflow as tf
        import tensorflow_federated as tff

        base = tff.simulation.datasets.ClientData
        if not isinstance(data, base):
            raise errors.Error(
                f"{where} returned a {type(data).__name__}. Expected a "
                "tff.simulation.datasets.ClientData, or a pair of them."
            )
        self._where = where
        self._specs = dict(_fields(data.element_type_structure, where))
        for name, spec in self._specs.items():
            if not isinstance(spec, tf.TensorSpec) or not spec.shape.is_fully_defined():
                raise errors.Error(
                    f"{where}: {name!r} is {spec}. Expected single records of a fixed "
                    "shape, not batches."
                )
        self.ids = data.client_ids
        self._dataset = data.create_tf_dataset_for_client
        if type(data).create_tf_dataset_for_client is base.create_tf_dataset_for_client:
            # The same, without a search through all the ids.
            self._dataset = data.serializable_dataset_fn

    def __iter__(self) -> Iterator[tuple[str, Columns]]:
        for client in self.ids:
            for batch in self._batches(client):
                yield str(client), batch

    def joined(
        self, batches: list[tuple[str, Columns]], options: ReadOptions
    ) -> Records:
        """Takes what iterating gave."""
        if not batches:
            raise errors.Error(f"{self._where} holds no records.")
        sizes = [len(Records(batch)) for _, batch in batches]
        owners = np.array([client for client, _ in batches], object).repeat(sizes)
        arrays = _concatenated([batch for _, batch in batches])
        return from_arrays(arrays, options, self._where).owned_by(owners)

    def stored(self, options: ReadOptions) -> StoredClients:
        ids = {str(client): client for client in self.ids}
        blank = {
            name: np.zeros([1, *spec.shape], spec.dtype.as_numpy_dtype)
            for name, spec in self._specs.items()
        }
        form = from_arrays(blank, options, self._where).take(slice(0))
        checked = dataclasses.replace(options, names_are_optional=True)

        # A client's training records and held-out ones are asked for one after another.
        @cachetools.cached(cachetools.LRUCache(_CACHED_BYTES, _footprint))
        def read(client: str) -> Records:
            if not (batches := list(self._batches(ids[client]))):
                return form
            where = f"{self._where}, client {client!r}"
            return from_arrays(_concatenated(batches), checked, where)

        return StoredClients(sorted(ids), read, form)

    def is_steady(self) -> bool:
        """If not, one read would train on a record that another holds out."""

        def content(client: Any) -> list[bytes]:
            return [
                repr(v.tolist()).encode() if v.dtype == object else v.tobytes()
                for batch in self._batches(client)
                for v in batch.values()
            ]

        return all(content(c) == content(c) for c in list(self.ids)[:_READ_TWICE])

    def _batches(self, client: Any) -> Iterator[Columns]:
        try:
            yield from self._read(client)
        except errors.Error:
            raise
        except Exception as error:
            raise errors.Error(
                f"{self._where}: client {client!r} cannot be read. "
                f"{type(error).__name__}: {getattr(error, 'message', error)}"
            ) from error

    def _read(self, client: Any) -> Iterator[Columns]:
        import tensorflow as tf

        dataset = self._dataset(client)
        found = dict(_fields(dataset.element_spec, self._where))
        if _shapes(found) != _shapes(self._specs):
            raise errors.Error(
                f"{self._where}: client {client!r} has records of the shapes "
                f"{_shapes(found)}, and the others {_shapes(self._specs)}."
            )
        count = int(dataset.cardinality())
        if count == tf.data.INFINITE_CARDINALITY:
            raise errors.Error(f"{self._where}: client {client!r} repeats without end.")
        # Starting an iterator takes milliseconds, and ending its autotuner many more.
        if count > 0:
            batches = [dataset.batch(count).get_single_element()]
        else:
            options = tf.data.Options()
            options.autotune.enabled = False
            batches = dataset.batch(_RECORDS_A_READ).with_options(options)
        for batch in batches:
            yield {name: v.numpy() for name, v in _fields(batch, self._where)}


def _splits(data: Any, where: str) -> list[_Split]:
    is_pair = isinstance(data, tuple | list) and len(data) == 2
    return [_Split(split, where) for split in (data if is_pair else [data])]


def _read_if_small(
    splits: list[_Split], options: ReadOptions, most_bytes: int
) -> Source | None:
    if any(len(split.ids) > _MOST_CLIENTS for split in splits):
        return None
    parts = []
    for split in splits:
        batches = []
        for client, batch in split:
            batches.append((client, batch))
            if (most_bytes := most_bytes - Records(batch).nbytes) < 0:
                return None
        parts.append(split.joined(batches, options))
    return Source(*parts)


def _concatenated(batches: list[Columns]) -> Columns:
    """Takes each column out of `batches`, so that one at a time is held twice."""
    return {n: np.concatenate([b.pop(n) for b in batches]) for n in list(batches[0])}


def _shapes(specs: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(spec.shape) for name, spec in specs.items()}


def _footprint(records: Records) -> int:
    return records.nbytes + _BYTES_AN_ARRAY * len(records.columns)


def _fields(element: Any, where: str) -> Iterator[tuple[str, Any]]:
    """The leaves of nested dicts under their own keys. A pair is `x` and `y`."""
    if hasattr(element, "_asdict"):
        element = element._asdict()
    if isinstance(element, tuple) and len(element) == 2:
        element = dict(zip("xy", element, strict=True))
    if not isinstance(element, Mapping):
        raise errors.Error(f"{where}: a record must be a dict or a pair (x, y).")
    for name, value in element.items():
        if isinstance(value, Mapping):
            yield from _fields(value, where)
        else:
            yield name, value
