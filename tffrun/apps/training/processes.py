"""Drives a learning process: one of TFF's, the user's own, or one with client state.

`Process` hides how each keeps its weights. Its state is a nest of arrays.
"""

import json
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tffrun import errors
from tffrun.apps.training.federation import Cohort
from tffrun.apps.training.stateful import StatefulProcess
from tffrun.modeling.steps import RECORDS
from tffrun.modeling.weights import ModelWeights
from tffrun.runs import checkpoints
from tffrun.runs.client_states import ClientStates


class Process:
    """Takes what one of TFF's builders returns, whose state is known."""

    def __init__(self, process: Any) -> None:
        self._process = process

    def first_state(self, weights: ModelWeights) -> Any:
        return self.with_weights(self._process.initialize(), weights)

    def next(self, state: Any, round_: int, cohort: Cohort) -> tuple[Any, Any]:
        """Returns the new state, and the process's metrics."""
        return self._process.next(state, cohort.datasets)

    def weights(self, state: Any) -> ModelWeights:
        return state.global_model_weights

    def with_weights(self, state: Any, weights: ModelWeights) -> Any:
        return state._replace(global_model_weights=weights)


class Own(Process):
    """Takes any `LearningProcess`, and weights like those that it is to have."""

    def __init__(self, process: Any, like: ModelWeights) -> None:
        super().__init__(process)
        self._like = like
        self._last: tuple[Any, Any] = None, None

    def first_state(self, weights: ModelWeights) -> Any:
        state = self.with_weights(self._process.initialize(), weights)
        pairs = zip(*map(tf.nest.flatten, (self.weights(state), weights)), strict=True)
        if not all(np.array_equal(got, given) for got, given in pairs):
            raise errors.Error(
                "The algorithm's get_model_weights does not return what its "
                "set_model_weights was given."
            )
        return state

    def next(self, state: Any, round_: int, cohort: Cohort) -> tuple[Any, Any]:
        return _plain(tuple(self._process.next(state, cohort.datasets)))

    def weights(self, state: Any) -> ModelWeights:
        if self._last[0] is not state:  # Each call of a computation copies them.
            leaves = tf.nest.flatten(_plain(self._process.get_model_weights(state)))
            if len(leaves) != len(tf.nest.flatten(self._like)):
                raise errors.Error(
                    "The algorithm's get_model_weights must return ModelWeights, with "
                    "the model's non-trainable variables too."
                )
            self._last = state, tf.nest.pack_sequence_as(self._like, leaves)
        return self._last[1]

    def with_weights(self, state: Any, weights: ModelWeights) -> Any:
        wanted = getattr(self._process.set_model_weights, "type_signature", None)
        is_flat = wanted and isinstance(wanted.parameter[1][0], tff.TensorType)
        given = tf.nest.flatten(weights) if is_flat else weights
        return _plain(self._process.set_model_weights(state, given))


class Stateful(Process):
    """Its state is the server's, and JSON with the name of each client's state.

    The clients' states are in `folder`, or at the site that holds the client.
    """

    def __init__(
        self, process: StatefulProcess, like: ModelWeights, folder: Path
    ) -> None:
        super().__init__(process)
        self._server, self._folder = Own(process, like), folder
        self._states = ClientStates(folder / "clients")
        parameters = list(process.next.type_signature.parameter)
        member = parameters[1].member
        specs = tff.types.type_to_tf_tensor_specs(member)
        self._first = _first_client_state(process.first_client_state, specs)
        copy = tff.tensorflow.computation(
            lambda state: tf.nest.map_structure(tf.identity, state), member
        )

        @tff.federated_computation(*parameters)
        def next_round(server: Any, clients: Any, datasets: Any) -> Any:
            server, metrics, clients = process.next(server, clients, datasets)
            # One pass then gives all parts of a state, and they share a file.
            return server, metrics, tff.federated_map(copy, clients)

        self._next = next_round

    def first_state(self, weights: ModelWeights) -> Any:
        names = {"store": secrets.token_hex(16), "clients": {}}
        return self._server.first_state(weights), np.array(json.dumps(names).encode())

    def next(self, state: Any, round_: int, cohort: Cohort) -> tuple[Any, Any]:
        names = json.loads(state[1].item())
        store, first = names["store"], tf.nest.flatten(self._first)
        oldest = min(
            map(checkpoints.round_of, checkpoints.paths(self._folder)), default=0
        )
        before = []
        for client, dataset in zip(cohort.sizes, cohort.datasets, strict=True):
            name, places = names["clients"].get(client, ("", range(len(first))))
            if getattr(dataset, "is_resident", False):
                leaves = [
                    dataset.kept(store, round_, oldest, name, place, value)
                    for place, value in zip(places, first, strict=True)
                ]
            else:
                leaves = self._states.read(store, client, name) if name else first
            before.append(tf.nest.pack_sequence_as(self._first, leaves))

        server, metrics, after = _plain(
            tuple(self._next(state[0], before, cohort.datasets))
        )
        for client, dataset, own in zip(
            cohort.sizes, cohort.datasets, after, strict=True
        ):
            leaves = tf.nest.flatten(own)
            if getattr(dataset, "is_resident", False):
                names["clients"][client] = leaves[0].name, [x.index for x in leaves]
            else:
                arrays = list(map(np.asarray, leaves))
                name = self._states.write(store, client, round_, oldest, arrays)
                names["clients"][client] = name, []
        return (server, np.array(json.dumps(names).encode())), metrics

    def weights(self, state: Any) -> ModelWeights:
        return self._server.weights(state[0])

    def with_weights(self, state: Any, weights: ModelWeights) -> Any:
        return self._server.with_weights(state[0], weights), state[1]


def sums_in(metrics: Any) -> Any:
    """Returns the model's sums from among a round's metrics, or None."""
    if isinstance(metrics, Mapping) and {RECORDS, "loss", "labels"} <= metrics.keys():
        return metrics
    if not isinstance(metrics, Mapping | tuple | list):
        return None
    parts = metrics.values() if isinstance(metrics, Mapping) else metrics
    return next(filter(None, map(sums_in, parts)), None)


def _first_client_state(given: Any, specs: Any) -> Any:
    flat = tf.nest.flatten(specs)
    values = (
        [tf.zeros(s.shape, s.dtype) for s in flat]
        if given is None
        else tf.nest.flatten(given)
    )
    pairs = zip(values, flat, strict=True)
    arrays = [np.asarray(value, spec.dtype.as_numpy_dtype) for value, spec in pairs]
    return tf.nest.pack_sequence_as(specs, arrays)


def _plain(value: Any) -> Any:
    """TFF returns a `Struct` where it knows of no Python container."""

    def convert(leaf: Any) -> Any:
        is_struct = isinstance(leaf, tff.structure.Struct)
        return _plain(tff.structure.to_odict_or_tuple(leaf)) if is_struct else leaf

    return tf.nest.map_structure(convert, value)
