"""Drives a learning process: one of TFF's, the user's own, or one with client state.

All have the methods of `Process`. A state is a nest of arrays.
"""

import json
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tffrun import errors
from tffrun.apps.training.federation import Cohort
from tffrun.apps.training.private import noisy_mean
from tffrun.apps.training.settings import Settings
from tffrun.apps.training.stateful import StatefulProcess
from tffrun.modeling import user_code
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


class Noised(Process):
    """Gives `NoisyMean` its noise for each round. No state keeps any."""

    def first_state(self, weights: ModelWeights) -> Any:
        state = super().first_state(weights)
        self._like = state.aggregator
        return state._replace(aggregator=())

    def next(self, state: Any, round_: int, cohort: Cohort) -> tuple[Any, Any]:
        noisy = state._replace(aggregator=noisy_mean.noise_like(self._like))
        state, metrics = super().next(noisy, round_, cohort)
        return state._replace(aggregator=()), metrics


class Own:
    """Takes any `LearningProcess`, and weights like those that it is to have."""

    def __init__(self, process: Any, like: ModelWeights) -> None:
        self._process, self._like = process, like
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


class _State(NamedTuple):
    """`names` is JSON: the `store`, and a `_Name` for each of the `clients`."""

    server: Any
    names: np.ndarray


class _Name(NamedTuple):
    """`places` are those of the state's tensors in the file, if that is at a site."""

    file: str
    places: Sequence[int]


class Stateful:
    """The clients' states are in `folder`, or at the site that holds the client."""

    def __init__(
        self, process: StatefulProcess, like: ModelWeights, folder: Path
    ) -> None:
        self._server, self._folder = Own(process, like), folder
        self._states = ClientStates(folder / "clients")
        parameters = list(process.next.type_signature.parameter)
        member = parameters[1].member
        specs = tff.types.type_to_tf_tensor_specs(member)
        self._first = _first_client_state(process.first_client_state, specs)
        if not tf.nest.flatten(specs):
            raise errors.Error("The clients' state is empty. Return a LearningProcess.")
        copy = tff.tensorflow.computation(
            lambda state: tf.nest.map_structure(tf.identity, state), member
        )

        @tff.federated_computation(*parameters)
        def next_round(server: Any, clients: Any, datasets: Any) -> Any:
            server, metrics, clients = process.next(server, clients, datasets)
            # One pass then gives all parts of a state, and they share a file.
            return server, metrics, tff.federated_map(copy, clients)

        self._next = next_round

    def first_state(self, weights: ModelWeights) -> _State:
        names = {"store": secrets.token_hex(16), "clients": {}}
        return _State(self._server.first_state(weights), _as_leaf(names))

    def next(self, state: _State, round_: int, cohort: Cohort) -> tuple[_State, Any]:
        names, first = json.loads(state.names.item()), tf.nest.flatten(self._first)
        rounds = map(checkpoints.round_of, checkpoints.paths(self._folder))
        store, oldest = names["store"], min(rounds, default=0)
        are_at_sites = getattr(cohort.datasets[0], "is_resident", False)

        def before(client: str, dataset: Any) -> Any:
            file, places = names["clients"].get(client) or _Name("", range(len(first)))
            if are_at_sites:
                leaves = dataset.kept(
                    first, file, places, store=store, round_=round_, oldest=oldest
                )
            else:
                leaves = self._states.read(store, client, file) if file else first
            return tf.nest.pack_sequence_as(self._first, leaves)

        def name_of(client: str, after: Any) -> _Name:
            leaves = tf.nest.flatten(after)
            if are_at_sites:
                return _Name(leaves[0].name, [leaf.index for leaf in leaves])
            return _Name(self._states.write(store, client, round_, oldest, leaves), [])

        given = list(map(before, cohort.sizes, cohort.datasets))
        server, metrics, after = _plain(
            tuple(self._next(state.server, given, cohort.datasets))
        )
        names["clients"].update(
            zip(cohort.sizes, map(name_of, cohort.sizes, after), strict=True)
        )
        return _State(server, _as_leaf(names)), metrics

    def weights(self, state: _State) -> ModelWeights:
        return self._server.weights(state.server)

    def with_weights(self, state: _State, weights: ModelWeights) -> _State:
        return state._replace(server=self._server.with_weights(state.server, weights))


def driving(process: Any, like: ModelWeights, folder: Path, settings: Settings) -> Any:
    """Returns the one of these classes that suits `process`."""
    if settings.samples_in_secret:
        return Noised(process)
    if not isinstance(process, StatefulProcess):
        return Own(process, like) if settings.has_own_algorithm else Process(process)
    with user_code.explained("The StatefulProcess cannot be used"):
        return Stateful(process, like, folder)


def sums_in(metrics: Any) -> Any:
    """Returns the model's sums from among a round's metrics, or None."""
    if isinstance(metrics, Mapping) and {RECORDS, "loss", "labels"} <= metrics.keys():
        return metrics
    if not isinstance(metrics, Mapping | tuple | list):
        return None
    parts = metrics.values() if isinstance(metrics, Mapping) else metrics
    return next(filter(None, map(sums_in, parts)), None)


def _as_leaf(names: Any) -> np.ndarray:
    return np.array(json.dumps(names).encode())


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
