"""Runs what was traced on the user's own network, on variables of another graph.

TFF needs a model with new variables in each graph that it builds. A copy of a Keras
model needs `get_config`, and calling its function again fails if that loads or adapts
weights. So the one network is traced once, as `fit` would trace it, and each graph
calls that trace.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import keras

from tffrun import errors

_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}


@dataclasses.dataclass(frozen=True)
class Detached:
    """A traced function of tensors, which uses `network`'s variables and tables.

    Attributes:
        copiers: For each tensor that it captures but the weights, by `id`, what makes a
            copy in the current graph.
    """

    network: keras.Model
    traced: Any
    copiers: dict[int, Callable[[], tf.Tensor]]

    @classmethod
    def of(cls, network: keras.Model, function: Callable, *specs: Any) -> "Detached":
        def unseeded(*arguments: Any) -> Any:
            # A global seed would give every client and round the same dropout masks.
            tf.compat.v1.get_default_graph().seed = None
            return function(*arguments)

        traced = tf.function(unseeded, autograph=False).get_concrete_function(*specs)
        weights = {key(v) for v in network.weights if is_weight(v)}
        others = (each for each in traced.captured_inputs if id(each) not in weights)
        return cls(
            network, traced, {id(c): _copier(c, traced, network) for c in others}
        )

    def uses(self, variable: Any) -> bool:
        return self._placeholder(variable) is not None

    def may_write(self, variable: Any) -> bool:
        handle = self._placeholder(variable)
        return handle is not None and not all(
            _only_reads(op, handle) for op in handle.consumers()
        )

    def bind(self, weights: Mapping[int, tf.Variable]) -> Callable[..., Any]:
        """The function for the current graph.

        Args:
            weights: What stands in for a variable of the network's, by `key`. Its other
                variables and its tables are copied.
        """
        captures = [
            weights[id(each)].handle
            if id(each) in weights
            else self.copiers[id(each)]()
            for each in self.traced.captured_inputs
        ]

        def call(*arguments: Any) -> Any:
            outputs = tf.raw_ops.StatefulPartitionedCall(
                args=[*tf.nest.flatten(arguments), *captures],
                Tout=[t.dtype for t in self.traced.outputs],
                f=self.traced,
            )
            for output, known in zip(outputs, self.traced.outputs, strict=True):
                output.set_shape(known.shape)
            return tf.nest.pack_sequence_as(self.traced.structured_outputs, outputs)

        return call

    def _placeholder(self, variable: Any) -> tf.Tensor | None:
        if not is_weight(variable):
            return None
        captures = self.traced.graph.captures
        return next(
            (inner for outer, inner in captures if outer is variable.handle), None
        )


def key(variable: tf.Variable) -> int:
    return id(variable.handle)


def blank(variable: tf.Variable) -> tf.Variable:
    """A variable like it in the current graph, which TFF assigns before any use."""
    zeros = tf.zeros(variable.shape, variable.dtype)
    return tf.Variable(zeros, trainable=variable.trainable)


def is_weight(variable: Any) -> bool:
    """Keras also lists vocabularies, and the states of random generators."""
    return isinstance(variable, tf.Variable) and not _is_generator(variable)


def _is_generator(variable: tf.Variable) -> bool:
    return "StateVar" in variable.name and variable.dtype == tf.int64


def _copier(
    captured: tf.Tensor, traced: Any, network: keras.Model
) -> Callable[[], tf.Tensor]:
    if captured.dtype != tf.resource:
        return functools.partial(tf.constant, captured.numpy(), captured.dtype)
    for variable in (each for each in traced.variables if each.handle is captured):
        first = functools.partial(tf.constant, variable.numpy(), variable.dtype)
        if _is_generator(variable):  # Each client draws its own numbers.
            first = functools.partial(
                tf.random.uniform, variable.shape, 0, 1 << 62, tf.int64
            )
        return lambda: tf.Variable(first(), trainable=False).handle
    for table in tf.train.TrackableView(network).descendants():
        if (
            hasattr(table, "export")
            and getattr(table, "resource_handle", None) is captured
        ):
            keys, values = (each.numpy() for each in table.export())
            order = np.argsort(keys)
            dtypes = table.key_dtype, table.value_dtype
            return functools.partial(_table, keys[order], values[order], *dtypes)
    raise errors.Error(
        "The model uses a resource that is neither a variable nor a lookup table of "
        "one of its layers, so it cannot be sent to a worker."
    )


def _table(*content: Any) -> tf.Tensor:
    """Each lookup brings its own default value."""
    initializer = tf.lookup.KeyValueTensorInitializer(*content)
    default = tf.zeros([], initializer.value_dtype)
    return tf.lookup.StaticHashTable(initializer, default).resource_handle


def _only_reads(op: tf.Operation, handle: tf.Tensor) -> bool:
    """A call, a loop or a branch lists the resources that it does not write to."""
    marked = op.node_def.attr.get("_read_only_resource_inputs")
    places = {place for place, each in enumerate(op.inputs) if each is handle}
    return op.type in _READS or (marked is not None and places <= set(marked.list.i))
