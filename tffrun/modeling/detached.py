"""Runs what was traced on the user's own network, on variables of another graph.

TFF needs a model with new variables in each graph that it builds. A copy of a Keras
model needs `get_config`, and calling its function again fails if that loads or adapts
weights. So the one network is traced once, as `fit` would trace it, and each graph
calls that trace.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import random_seed

from tffrun import errors
from tffrun.modeling import networks
from tffrun.modeling.networks import Network

_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}

# Makes a copy of a captured tensor in the current graph. It takes the seeds that have
# been drawn for that graph, by the state that each stands in for.
_Copier = Callable[[dict[bytes, tf.Tensor]], tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Detached:
    """A traced function of tensors, which uses `network`'s variables and tables.

    Attributes:
        copiers: One for each tensor that it captures but the weights, by its `id`.
    """

    network: Network
    traced: Any
    copiers: dict[int, _Copier]

    @classmethod
    def of(cls, network: Network, function: Callable, *specs: Any) -> "Detached":
        traceable = tf.function(lambda *given: function(*given), autograph=False)
        with without_seeds():
            traced = traceable.get_concrete_function(*specs)
        weights = set(map(key, network.weights))
        others = (each for each in traced.captured_inputs if id(each) not in weights)
        copiers = {id(each): _copier(each, traced, network) for each in others}
        return cls(network, traced, copiers)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """That of one record's output, for a function that returns one tensor."""
        return tuple(self.traced.structured_outputs.shape[1:])

    def uses(self, variable: tf.Variable) -> bool:
        return key(variable) in self._placeholders

    def may_write(self, variable: tf.Variable) -> bool:
        handle = self._placeholders.get(key(variable))
        return handle is not None and not all(
            _only_reads(op, handle) for op in handle.consumers()
        )

    def bind(
        self, variables: Mapping[int, tf.Variable], *, is_differentiable: bool = False
    ) -> Callable[..., Any]:
        """Returns the function for the current graph.

        Args:
            variables: What stands in for each weight of the network's, by `key`. Any
                other variable that is not among them is copied, as its tables are.
            is_differentiable: Whether a gradient tape is to see through the calls.
        """
        seeds: dict[bytes, tf.Tensor] = {}
        captures = [
            variables[id(each)].handle
            if id(each) in variables
            else self.copiers[id(each)](seeds)
            for each in self.traced.captured_inputs
        ]

        def call(*arguments: Any) -> Any:
            flat = tf.nest.flatten(arguments)
            if is_differentiable:
                for variable in variables.values():
                    variable.read_value()  # A tape watches the variables that are read.
                return self.traced._call_flat(flat, list(map(tf.identity, captures)))
            outputs = tf.raw_ops.StatefulPartitionedCall(
                args=[*flat, *captures],
                Tout=[t.dtype for t in self.traced.outputs],
                f=self.traced,
            )
            for output, known in zip(outputs, self.traced.outputs, strict=True):
                output.set_shape(known.shape)
            return tf.nest.pack_sequence_as(self.traced.structured_outputs, outputs)

        return call

    def in_this_graph(self) -> Any:
        """Calls the function on placeholders and on blank weights, to look at it."""
        weights = self.network.weights
        blanks = {key(weight): blank(weight) for weight in weights}
        specs, _ = self.traced.structured_input_signature
        inputs = [
            tf.compat.v1.placeholder(spec.dtype, spec.shape, f"tffrun_argument_{place}")
            for place, spec in enumerate(tf.nest.flatten(specs))
        ]
        return inputs, self.bind(blanks)(inputs)

    @functools.cached_property
    def _placeholders(self) -> dict[int, tf.Tensor]:
        return {id(outer): inner for outer, inner in self.traced.graph.captures}


def key(variable: tf.Variable) -> int:
    return id(variable.handle)


def counter_keys(network: Network) -> set[int]:
    """Returns the `key` of each variable of the model's own metrics."""
    return {key(v) for metric in network.model.metrics for v in metric.variables}


def blank(like: Any, *, trainable: bool = False) -> tf.Variable:
    """Returns a variable of zeros in the current graph."""
    return tf.Variable(tf.zeros(like.shape, like.dtype), trainable=trainable)


@contextlib.contextmanager
def without_seeds() -> Iterator[None]:
    """Leaves the random ops that this thread traces without a seed.

    A seeded op starts over in each call, so every client would get the same dropout
    masks in every round. The cluster gives an unseeded one a key for each of those.
    """
    thread, get_seed = threading.current_thread(), random_seed.get_seed

    def no_seed(op_seed: Any) -> Any:
        is_ours = threading.current_thread() is thread and not tf.executing_eagerly()
        return (None, None) if is_ours else get_seed(op_seed)

    with mock.patch.object(random_seed, "get_seed", no_seed):
        yield


def _copier(captured: tf.Tensor, traced: Any, network: Network) -> _Copier:
    if captured.dtype != tf.resource:
        return lambda _: tf.constant(captured.numpy(), captured.dtype)
    for variable in traced.variables:
        if variable.handle is captured and networks.is_seed(variable):
            return functools.partial(_generator, variable.numpy())
    for table in tf.train.TrackableView(network.model).descendants():
        is_table = hasattr(table, "export")
        if is_table and getattr(table, "resource_handle", None) is captured:
            keys, values = (each.numpy() for each in table.export())
            order = np.argsort(keys)
            content = keys[order], values[order], table.key_dtype, table.value_dtype
            return lambda _: _table(*content)
    if described := getattr(captured._handle_data, "shape_and_type", None):
        dtype = described[0].dtype
        first = tf.raw_ops.ReadVariableOp(resource=captured, dtype=dtype).numpy()
        if id(captured) in counter_keys(network):
            first = np.zeros_like(first)
        return lambda _: tf.Variable(first, trainable=False).handle
    raise errors.Error(
        "The model uses a resource that is neither a variable nor a lookup table of "
        "one of its layers, so it cannot be sent to a worker."
    )


def _generator(state: np.ndarray, seeds: dict[bytes, tf.Tensor]) -> tf.Tensor:
    """Draws a new state for each client. Generators with one seed still agree."""
    if (name := state.tobytes()) not in seeds:
        most = 1 << (8 * state.itemsize - 2)
        seeds[name] = tf.random.uniform(state.shape, 0, most, state.dtype)
    return tf.Variable(seeds[name], trainable=False).handle


def _table(*content: Any) -> tf.Tensor:
    """Makes a table in the current graph. Each lookup brings its own default value."""
    initializer = tf.lookup.KeyValueTensorInitializer(*content)
    default = tf.zeros([], initializer.value_dtype)
    return tf.lookup.StaticHashTable(initializer, default).resource_handle


def _only_reads(op: tf.Operation, handle: tf.Tensor) -> bool:
    """A call, a loop or a branch lists the resources that it does not write to."""
    marked = op.node_def.attr.get("_read_only_resource_inputs")
    places = {place for place, each in enumerate(op.inputs) if each is handle}
    return op.type in _READS or (marked is not None and places <= set(marked.list.i))
