"""Handles to the clients of a TFF `ClientData`, which are cheap to make each round.

A handle is the client's records, which are read once, and a graph that preprocesses
them, which is traced once. Where that would not give the plain dataset's elements, the
handle is the plain dataset.
"""

import dataclasses
import functools
import logging
import zlib
from typing import Any, Protocol

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from tensorflow.python.eager import context

from tffrun import errors
from tffrun.compiler import tff_private
from tffrun.driver import handles
from tffrun.driver.handles import DatasetHandle, Preprocess
from tffrun.driver.records import RecordReader
from tffrun.execution import datasets, recipes
from tffrun.graphs import effects
from tffrun.graphs.effects import Effect
from tffrun.graphs.rewrites import shuffle_seeds
from tffrun.plan.blob import Blob
from tffrun.plan.values import Dataset

_log = logging.getLogger(__name__)


class _Source(Protocol):
    @property
    def element_type(self) -> tff.Type: ...

    def dataset(self, client_id: str) -> Dataset: ...

    def plain(self, client_id: str) -> tf.data.Dataset: ...


class DriverClientData:
    """A `ClientData`'s clients, used like it. Any thread may use it.

    Attributes:
        client_ids: Those of the `ClientData`, in its order.
    """

    def __init__(self, client_ids: list[str], source: _Source) -> None:
        self.client_ids, self._source = client_ids, source

    @property
    def element_type_structure(self) -> Any:
        return tff.types.type_to_tf_tensor_specs(self._source.element_type)

    def create_tf_dataset_for_client(self, client_id: str) -> DatasetHandle:
        """Reads the client's records, unless they were read lately."""
        name = client_id if isinstance(client_id, bytes) else str(client_id).encode()
        dataset = self._source.dataset(client_id)
        at_home = dataclasses.replace(dataset, home=zlib.crc32(name))
        return DatasetHandle(at_home, self._source.element_type, client_id)

    def preprocess(self, preprocess_fn: Preprocess) -> "DriverClientData":
        """Traces `preprocess_fn` once, for the workers to apply to each client."""
        source = _Preprocessed(self._source, preprocess_fn, self.client_ids[0])
        return DriverClientData(self.client_ids, source)


def wrap(data: Any) -> DriverClientData:
    if isinstance(data, DriverClientData):
        return data
    if not isinstance(data, tff.simulation.datasets.ClientData):
        raise TypeError(
            "client_data takes a tff.simulation.datasets.ClientData, not a "
            f"{type(data).__name__}."
        )
    if parts := tff_private.preprocessing_of(data):
        return wrap(parts[0]).preprocess(parts[1])
    if not (client_ids := list(data.client_ids)):
        raise errors.Error("The ClientData has no clients.")
    return DriverClientData(client_ids, RecordReader(data, client_ids))


class _Preprocessed:
    def __init__(self, source: _Source, function: Preprocess, anyone: str) -> None:
        self._source, self._function = source, function
        self._under_seed = functools.lru_cache(1)(self._trace_under_seed)
        self._graph: Blob | None = None
        try:
            self._traced, self.element_type = handles.trace(
                function, source.element_type
            )
            found = effects.of(self._traced)
            if found.when_called & ~Effect.NAMED:
                raise errors.Error("It reads or draws while it builds the pipeline.")
        except Exception as error:
            # If the function itself is at fault, this says so in its own words.
            spec = self.plain(anyone).element_spec
            self.element_type = tff.types.tensorflow_to_type(spec)
            _log.warning(
                "The preprocessing %s cannot be traced once, so it runs for each "
                "client, which is slower: %s",
                getattr(function, "__name__", ""),
                errors.describe(error).partition("\n")[0],
            )
        else:
            self._graph = Blob(self._traced.SerializeToString(deterministic=True))
            self._draws = effects.draws_at_all(self._traced)
            self._counts = any(n.op == "DatasetCardinality" for n in self._traced.node)

    def dataset(self, client_id: str) -> Dataset:
        if self._graph is None:
            return self._captured(client_id)
        source, graph, seeds = self._source.dataset(client_id), self._graph, []
        if self._counts and source.length is None:  # Reading it has changed that.
            return self._captured(client_id)
        if self._draws and (seed := context.global_seed()) is not None:
            graph, shuffles = self._under_seed(seed)
            seeds = [
                each for _ in range(shuffles) for each in tf.compat.v1.get_seed(None)
            ]
        return recipes.made_by(graph, [source, *(np.array(s, np.int64) for s in seeds)])

    def plain(self, client_id: str) -> tf.data.Dataset:
        dataset = self._function(self._source.plain(client_id))
        if not isinstance(dataset, tf.data.Dataset):
            kind = type(dataset).__name__
            raise TypeError(f"preprocess_fn must return a dataset, not a {kind}.")
        return dataset

    def _captured(self, client_id: str) -> Dataset:
        variant = tf.data.experimental.to_variant(self.plain(client_id))
        return datasets.capture(variant)[0]

    def _trace_under_seed(self, seed: int) -> tuple[Blob, int]:
        """A global seed gives a plain shuffle new seeds each time that it is made."""
        seeded, _ = handles.trace(self._function, self._source.element_type, seed)
        graph, shuffles = shuffle_seeds.as_arguments(seeded, self._traced)
        return Blob(graph.SerializeToString(deterministic=True)), shuffles
