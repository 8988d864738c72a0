"""Reads the records of a `ClientData`'s clients on the driver, when they are sampled.

So a worker needs neither the files nor the Python functions that they come from.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun.compiler import tff_private
from tffrun.execution import datasets, eager, recipes
from tffrun.execution.cache import Cache
from tffrun.graphs import effects
from tffrun.graphs.effects import Effect
from tffrun.plan.values import Dataset

_KEPT_BYTES = 2**28
# A larger client may be endless, so it is left to be read as it trains.
_MOST_BYTES, _MOST_RECORDS, _RECORDS_A_READ = 2**28, 2**20, 512

_ClientData = tff.simulation.datasets.ClientData
# These search the list of all ids, and then call `serializable_dataset_fn`.
_SEARCHING = (
    _ClientData.create_tf_dataset_for_client,
    tff.simulation.datasets.SqlClientData.create_tf_dataset_for_client,
)


class RecordReader:
    """Keeps the clients that were sampled last. Any thread may use it."""

    def __init__(self, data: Any, client_ids: Sequence[str]) -> None:
        self._data, self._ids, self._kept = (
            data,
            frozenset(client_ids),
            Cache(_KEPT_BYTES),
        )
        self._specs = tf.nest.flatten(data.element_type_structure)
        self.element_type = tff.types.tensorflow_to_type(data.element_type_structure)
        tff_private.check_element_containers(self.element_type)

    def dataset(self, client_id: str) -> Dataset:
        if (found := self._kept.get(client_id)) is not None:
            return found
        columns = self._arrays(client_id)
        through_python = is_uncounted = False
        if columns is None:
            plain = self.plain(client_id)
            is_steady, through_python = _nature(plain)
            if not is_steady or (columns := self._read(plain)) is None:
                return datasets.capture(tf.data.experimental.to_variant(plain))[0]
            is_uncounted = (
                type(plain) is not datasets.SLICES and plain.cardinality() < 0
            )
        found = recipes.of_columns(columns)
        if is_uncounted:
            found = dataclasses.replace(found, length=None)
        if not through_python:  # A generator may shuffle or augment.
            self._kept.put(client_id, found, found.nbytes)
        return found

    def plain(self, client_id: str) -> tf.data.Dataset:
        self._check(client_id)
        if type(self._data).create_tf_dataset_for_client in _SEARCHING:
            dataset = self._data.serializable_dataset_fn(client_id)
        else:
            dataset = self._data.create_tf_dataset_for_client(client_id)
        if dataset.element_spec != self._data.element_type_structure:
            found = tff.types.tensorflow_to_type(dataset.element_spec)
            if not self.element_type.is_assignable_from(found):
                raise TypeError(
                    f"The client {client_id!r} has elements of {found}, but the "
                    f"ClientData's are {self.element_type}."
                )
        return dataset

    def _check(self, client_id: str) -> None:
        if client_id not in self._ids:
            raise ValueError(f"The ClientData has no client with the id {client_id!r}.")

    def _arrays(self, client_id: str) -> Sequence[np.ndarray] | None:
        """Returns those that a `TestClientData` holds, if they need no converting."""
        self._check(client_id)
        found = tf.nest.flatten(slices := tff_private.slices_of(self._data, client_id))
        fits = (
            isinstance(each, np.ndarray)
            and each.dtype.kind in "biuf"
            and each.dtype == spec.dtype.as_numpy_dtype
            and each.shape == (len(found[0]), *spec.shape)
            for each, spec in zip(found, self._specs, strict=True)
        )
        if len(found) != len(self._specs) or not all(fits):
            return None
        keys = self._data.element_type_structure
        is_named_alike = not isinstance(slices, dict) or slices.keys() == keys.keys()
        return found if is_named_alike else None

    def _read(self, dataset: tf.data.Dataset) -> Sequence[np.ndarray] | None:
        """Returns the columns, if they can stand for the dataset."""
        specs = tf.nest.flatten(dataset.element_spec)
        if not all(
            isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined()
            for spec in specs
        ):
            return None
        if type(dataset) is datasets.SLICES:
            return list(map(eager.to_array, dataset._tensors))
        if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            return None
        parts = [[np.empty([0, *s.shape], s.dtype.as_numpy_dtype) for s in specs]]
        nbytes = 0
        for batch in dataset.batch(_RECORDS_A_READ):
            parts.append(list(map(eager.to_array, tf.nest.flatten(batch))))
            nbytes += datasets.nbytes(parts[-1])
            if nbytes > _MOST_BYTES or len(parts) * _RECORDS_A_READ > _MOST_RECORDS:
                return None
        return list(map(np.concatenate, zip(*parts, strict=True)))


def _nature(dataset: tf.data.Dataset) -> tuple[bool, bool]:
    """Returns whether its ops give the same each time, and whether they call Python."""
    if type(dataset) is datasets.SLICES:
        return True, False
    serialized = datasets.serialize(tf.data.experimental.to_variant(dataset))
    graph = GraphDef.FromString(serialized)
    found = effects.of(graph).all
    varies = found & ~(Effect.FILES | Effect.PYTHON | Effect.NAMED)
    is_steady = not (
        varies or effects.draws_at_all(graph) or effects.has_variables(graph)
    )
    return is_steady, Effect.PYTHON in found
