"""Encodes records that the driver reads, and hands them to the cluster by client."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tffrun.apps.data.records import Records
from tffrun.apps.training.encoding import survey
from tffrun.apps.training.encoding.encoding import Encoding
from tffrun.apps.training.federation import Batching, Clients, Cohort

# Takes ids. Returns those clients' records end to end, and how many each has.
Reader = Callable[[Sequence[str]], tuple[Records, list[int]]]
# `Cluster.client_data`, which keeps what it has read and sent.
Host = Callable[[Any], Any]

# Held-out records go in groups of this many, so that workers share the evaluation.
_GROUP = 2048
_LEAST_BUFFER = 4096


@dataclasses.dataclass(frozen=True)
class Supplier:
    """Makes `Clients` of raw records."""

    encoding: Encoding
    batch_spec: Any
    host: Host

    @classmethod
    def of(
        cls, encoding: Encoding, specs: dict[str, tf.TensorSpec], host: Host
    ) -> "Supplier":
        """Takes the specs of a raw record."""
        one = {name: tf.zeros([1, *s.shape], s.dtype) for name, s in specs.items()}
        batch_spec = tf.nest.map_structure(
            lambda tensor: tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype),
            encoding.encode(one),
        )
        return cls(encoding, batch_spec, host)

    def reading(
        self, ids: Sequence[str], read: Reader, sizes: dict[str, int] | None = None
    ) -> Clients:
        return Clients(ids, sizes, _Encoded(ids, read, self).fetch)

    def at_rows(self, records: Records, rows: dict[str, np.ndarray]) -> Clients:
        def read(ids: Sequence[str]) -> tuple[Records, list[int]]:
            each = [rows[client] for client in ids]
            return records.take(np.concatenate(each)), list(map(len, each))

        sizes = {client: len(each) for client, each in rows.items()}
        return self.reading(list(rows), read, sizes)

    def pooled(self, records: Records) -> Clients:
        rows = np.arange(len(records))
        groups = {str(at): rows[at : at + _GROUP] for at in rows[::_GROUP]}
        return self.at_rows(records, groups)


class _Encoded(tff.simulation.datasets.ClientData):
    """The host asks for clients one by one, and only for those that it lacks.

    Reading and encoding cost much for each call and little for each record, so the
    first client that it asks for brings the rest of the cohort along.
    """

    def __init__(self, ids: Sequence[str], read: Reader, supplier: Supplier) -> None:
        self._ids, self._read, self._supplier = ids, read, supplier
        self._sizes: dict[str, int] = {}  # Of all that were ever read.
        self._to_come: dict[str, None] = {}
        self._ready: dict[str, Any] = {}
        self._batched: dict[tuple[Batching, int], Any] = {}

    @property
    def client_ids(self) -> Sequence[str]:
        return self._ids

    @property
    def element_type_structure(self) -> Any:
        return tf.nest.map_structure(
            lambda spec: tf.TensorSpec(spec.shape[1:], spec.dtype),
            self._supplier.batch_spec,
        )

    @property
    def serializable_dataset_fn(self) -> Any:
        raise NotImplementedError("Only the driver can read these clients.")

    def create_tf_dataset_for_client(self, client_id: str) -> tf.data.Dataset:
        if client_id not in self._ready:
            # The host has those that were read before, unless it is short of room.
            is_short = client_id in self._sizes
            lacking = (c for c in self._to_come if is_short or c not in self._sizes)
            self._encode(list(dict.fromkeys([client_id, *lacking])))
        return tf.data.Dataset.from_tensor_slices(self._ready[client_id])

    def fetch(self, ids: Sequence[str], batching: Batching, _: int | None) -> Cohort:
        """The shuffle has no seed, so that one graph serves every round."""
        if not ids:
            return Cohort({}, [])
        datasets = self._datasets(ids, batching, _LEAST_BUFFER)
        sizes = {client: size for client in ids if (size := self._sizes[client])}
        largest = max(sizes.values(), default=0)
        if largest > _LEAST_BUFFER and (
            batching.is_shuffled or batching.size > _LEAST_BUFFER
        ):
            datasets = self._datasets(ids, batching, 1 << largest.bit_length())
        self._ready = {}
        return Cohort(sizes, [datasets[client] for client in sizes])

    @functools.cached_property
    def _hosted(self) -> Any:
        return self._supplier.host(self)

    def _datasets(
        self, ids: Sequence[str], batching: Batching, buffer: int
    ) -> dict[str, Any]:
        self._to_come = dict.fromkeys(ids)
        if (key := (batching, buffer)) not in self._batched:
            self._batched[key] = self._hosted.preprocess(batching.pipeline(buffer))
        datasets = {}
        for client in ids:
            datasets[client] = self._batched[key].create_tf_dataset_for_client(client)
            del self._to_come[client]
        return datasets

    def _encode(self, ids: list[str]) -> None:
        records, sizes = self._read(ids)
        encoded = self._supplier.encoding.encode(survey.tensors(records))
        ends = np.cumsum(sizes)[:-1]
        pieces = [np.split(leaf.numpy(), ends) for leaf in tf.nest.flatten(encoded)]
        for client, *leaves in zip(ids, *pieces, strict=True):
            self._ready[client] = tf.nest.pack_sequence_as(encoded, leaves)
        self._sizes.update(zip(ids, sizes, strict=True))
