"""Reads a TFF `ClientData` on the driver, a client at a time.

Its datasets may lean on the driver's files or Python functions, which a worker on
another host does not have.
"""

import logging
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import cachetools
import numpy as np

from tffrun import errors
from tffrun.records import sheets, stores
from tffrun.records.options import ReadOptions
from tffrun.records.records import digest
from tffrun.records.sheets import ByClient, Delivery, Sheet

_log = logging.getLogger(__name__)

_RECORDS_A_READ = 4096
_MOST_CLIENTS = 1000  # To read before the first round, at a few milliseconds each.
_CACHED_BYTES = 32 << 20
_BYTES_AN_ARRAY = 400  # What Python adds to its values.
_READ_TWICE = 5

_Arrays = dict[str, np.ndarray]


def deliver(data: Any, options: ReadOptions, where: str) -> Sequence[Delivery]:
    """Takes a `ClientData` of single records, or a pair to train and to test on."""
    is_pair = isinstance(data, tuple | list) and len(data) == 2
    splits = [_Split(each, options, where) for each in (data if is_pair else [data])]
    if found := _read_if_small(splits, options.most_bytes):
        return found
    deliveries = [
        ByClient(list(split.ids), split.read, where, math.inf) for split in splits
    ]
    if options.most_bytes is None or splits[0].is_steady():
        return deliveries
    _log.warning(
        "%s is read whole, because a client's records or their order change from one "
        "read to the next. Leave the shuffling to the run.",
        where,
    )
    return list(map(stores.whole, deliveries))


def _read_if_small(splits: list["_Split"], room: int | None) -> list[Sheet] | None:
    """Reads the splits whole, and gives up once they take over `room` bytes."""
    if room is None or any(len(split.ids) > _MOST_CLIENTS for split in splits):
        return None
    found = []
    for split in splits:
        read = {}
        for client in split.ids:
            read[client] = sheet = split.read(client)
            if (room := room - _footprint(sheet)) < 0:
                return None
        found.append(stores.whole(ByClient(list(read), read.get, split.where, 0)))
    return found


class _Split:
    """One `ClientData`. The thread of the next round reads it beside the main one."""

    def __init__(self, data: Any, options: ReadOptions, where: str) -> None:
        import tensorflow as tf
        import tensorflow_federated as tff

        base = tff.simulation.datasets.ClientData
        if not isinstance(data, base):
            raise errors.Error(
                f"{where} is or returned a {type(data).__name__}. Expected a "
                "DataFrame, arrays (x, y), a tff.simulation.datasets.ClientData, or a "
                "pair of those."
            )
        self.where, self._options = where, options
        self._specs = dict(_fields(data.element_type_structure, where))
        for name, spec in self._specs.items():
            if not isinstance(spec, tf.TensorSpec) or not spec.shape.is_fully_defined():
                raise errors.Error(
                    f"{where}: {name!r} is {spec}. Expected single records of a fixed "
                    "shape, not batches."
                )
        self.ids = {str(client): client for client in data.client_ids}
        self._dataset = data.create_tf_dataset_for_client
        if type(data).create_tf_dataset_for_client is base.create_tf_dataset_for_client:
            # The same, without a search through all the ids.
            self._dataset = data.serializable_dataset_fn
        # A client's training records and held-out ones are asked for one after another.
        cache: Any = cachetools.LRUCache(_CACHED_BYTES, _footprint)
        self.read = cachetools.cached(cache, lock=threading.Lock())(self._sheet)

    def is_steady(self) -> bool:
        """Whether reads agree. If not, one would train on what another holds out."""
        return all(
            digest(self._arrays(client).values())
            == digest(self._arrays(client).values())
            for client in list(self.ids)[:_READ_TWICE]
        )

    def _sheet(self, client: str) -> Sheet | None:
        if not (arrays := self._arrays(client)):
            return None
        where = f"{self.where}, client {client!r}"
        return sheets.of_arrays(arrays, self._options, where)

    def _arrays(self, client: str) -> _Arrays:
        try:
            batches = list(self._batches(client))
        except errors.Error:
            raise
        except Exception as error:
            raise errors.Error(
                f"{self.where}: client {client!r} cannot be read. "
                f"{type(error).__name__}: {getattr(error, 'message', error)}"
            ) from error
        if not batches:
            return {}
        return {n: np.concatenate([batch[n] for batch in batches]) for n in self._specs}

    def _batches(self, client: str) -> Iterator[_Arrays]:
        import tensorflow as tf

        dataset = self._dataset(self.ids[client])
        found = dict(_fields(dataset.element_spec, self.where))
        if _shapes(found) != _shapes(self._specs):
            raise errors.Error(
                f"{self.where}: client {client!r} has records of the shapes "
                f"{_shapes(found)}, and the others {_shapes(self._specs)}."
            )
        count = int(dataset.cardinality())
        if count == tf.data.INFINITE_CARDINALITY:
            raise errors.Error(f"{self.where}: client {client!r} repeats without end.")
        # Starting an iterator takes milliseconds, and ending its autotuner many more.
        if count > 0:
            batches = [dataset.batch(count).get_single_element()]
        else:
            options = tf.data.Options()
            options.autotune.enabled = False
            batches = dataset.batch(_RECORDS_A_READ).with_options(options)
        for batch in batches:
            yield {name: v.numpy() for name, v in _fields(batch, self.where)}


def _shapes(specs: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(spec.shape) for name, spec in specs.items()}


def _footprint(sheet: Sheet | None) -> int:
    arrays = [v for v in sheet.columns.values() if v is not None] if sheet else []
    return sum(array.nbytes for array in arrays) + _BYTES_AN_ARRAY * (len(arrays) + 1)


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
