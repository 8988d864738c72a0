"""Encodes records that the driver reads, and hands them to the cluster by client."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tffrun import errors
from tffrun.apps.training.federation import Batching, Clients, Cohort
from tffrun.apps.training.population import Host
from tffrun.modeling.encoding import Encoding
from tffrun.modeling.ranges import Ranges
from tffrun.records.options import Notes
from tffrun.records.records import Records, listing, plain
from tffrun.records.sources import ClientSource
from tffrun.records.stores import Rows

# Held-out records go in groups of this many, so that workers share the evaluation.
_GROUP = 2048
_LEAST_BUFFER = 4096


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Makes `Clients` of raw records. `part` is "training" or "held-out".

    Attributes:
        is_sampled: Whether the survey has not seen all records, so that each client is
            checked when it is read.
    """

    encoding: Encoding
    host: Host
    ranges: Ranges | None
    is_sampled: bool
    _notes: Notes = dataclasses.field(default_factory=Notes)

    def clients(
        self, source: ClientSource, part: str, sizes: dict[str, int] | None
    ) -> Clients:
        read = functools.partial(self._read, source, part)
        return Clients(source.ids, sizes, _Encoded(source.ids, read, self).fetch)

    def in_groups(self, records: Records, part: str, size: int = _GROUP) -> Clients:
        rows = np.arange(len(records))
        groups = {str(at): rows[at : at + size] for at in rows[::size]}
        if not groups:
            return Clients.none()
        source = Rows.of({}, records, None).by_client(groups)
        return self.clients(source, part, {n: len(own) for n, own in groups.items()})

    def check(self, records: Records, part: str) -> None:
        """Refuses ids out of range among records that the survey has seen."""
        if self.ranges and self.ranges.lookups:
            for start in range(0, len(records), _GROUP):
                some = records.take(np.arange(start, min(start + _GROUP, len(records))))
                self._encoded(some, part, is_checked=True)

    def _read(
        self, source: ClientSource, part: str, ids: Sequence[str]
    ) -> tuple[Any, np.ndarray]:
        records, sizes = source.read(ids)
        try:
            return self._encoded(records, part, is_checked=self.is_sampled), sizes
        except errors.Error:
            for client in ids if self.is_sampled else ():
                try:
                    self._encoded(source.read([client])[0], part, is_checked=True)
                except errors.Error as error:
                    raise errors.Error(f"Client {client!r}: {error}") from None
            raise

    def _encoded(self, records: Records, part: str, *, is_checked: bool) -> Any:
        batch = self.encoding.batch(records)
        encoded = self.encoding.encode(batch)
        if is_checked and not np.all(np.asarray(encoded.get("weight", 0)) >= 0):
            raise errors.Error(
                "--weight_column needs a number from 0 up for each record, but "
                f"{self.encoding.weight!r} is empty or negative in a {part} record."
            )
        if is_checked and self.ranges:
            self.ranges.check(batch, encoded, part)
        for name, known in self.encoding.categories.items() if self.is_sampled else ():
            if new := set(map(plain, set(records[name]))).difference(known, [""]):
                self._notes.say(
                    "categories",
                    name,
                    f"Column {name!r} has values that the sample did not, such as "
                    f"{listing(sorted(new), 3)}. Like empty cells, they match no "
                    "category. Raise --survey_clients in a new run to know more.",
                )
        return encoded


class _Encoded(tff.simulation.datasets.ClientData):
    """The host asks for clients one by one, and only for those that it lacks.

    Reading and encoding cost much for each call and little for each record, so the
    first client that it asks for brings the rest of the cohort along.
    """

    def __init__(
        self,
        ids: Sequence[str],
        read: Callable[[Sequence[str]], tuple[Any, np.ndarray]],
        encoder: Encoder,
    ) -> None:
        self._ids, self._read, self._encoder = ids, read, encoder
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
            self._encoder.encoding.batch_spec,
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
        return self._encoder.host(self)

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
        encoded, sizes = self._read(ids)
        ends = np.cumsum(sizes)[:-1]
        pieces = [np.split(leaf.numpy(), ends) for leaf in tf.nest.flatten(encoded)]
        for client, *leaves in zip(ids, *pieces, strict=True):
            self._ready[client] = tf.nest.pack_sequence_as(encoded, leaves)
        self._sizes.update(zip(ids, sizes.tolist(), strict=True))
