"""Tells models, losses and algorithms apart by the ops that they run.

So an edit to the user's code is noticed, and a new name or a new comment is not.
"""

import importlib.metadata
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import message
from tensorflow.core.framework.graph_pb2 import GraphDef

import tffrun
from tffrun.graphs.ir import nodes, outline
from tffrun.modeling.detached import Detached
from tffrun.modeling.networks import Network
from tffrun.modeling.values import GIVEN
from tffrun.records.records import digest

_LIBRARIES = ("keras", "keras-hub", "tensorflow", "tf-keras")
# Raise it when a change to tffrun gives other ops or other first weights.
_TRACING = 2
_WIDTH = 257


def of_trace(*functions: Detached) -> str:
    with tf.Graph().as_default() as graph:
        for function in functions:
            function.in_this_graph()
    return digest([_of_graph(graph.as_graph_def())])


def of_computations(protos: list[Any], values: Any) -> str:
    """Takes computations that TFF has serialised, and a nest of values beside them."""
    arrays = [np.asarray(each) for each in tf.nest.flatten(values) if each is not None]
    return digest([*(part for proto in protos for part in _parts(proto)), *arrays])


def of_weights(network: Network) -> str:
    """Returns their norm and three projections, which rounding hardly changes."""
    rng, found = np.random.default_rng(0), np.zeros(4)
    for weight in network.weights:
        if weight.dtype.is_floating:
            values = weight.numpy().astype(np.float64).ravel()
            values = np.nan_to_num(values, posinf=0, neginf=0)
            rows = np.pad(values, (0, -len(values) % _WIDTH)).reshape(-1, _WIDTH)
            signs = rng.choice([-1.0, 1.0], len(rows))
            found += [values @ values, *(signs @ rows @ rng.normal(size=(_WIDTH, 3)))]
    return " ".join(f"{each:.9g}" for each in [found[0] ** 0.5, *found[1:]])


def versions() -> str:
    """Names the libraries whose next version may trace the same code to other ops."""
    found = (d for n in _LIBRARIES for d in importlib.metadata.distributions(name=n))
    ours = f"tffrun {tffrun.__version__}+{_TRACING}"
    return ", ".join([*sorted({f"{d.name} {d.version}" for d in found}), ours])


def _parts(proto: message.Message) -> Iterator[str]:
    for field, value in proto.ListFields():
        yield field.name
        for each in value if field.is_repeated else [value]:
            if field.name == "graph_def":
                yield _of_graph(GraphDef.FromString(each.value))
            elif isinstance(each, message.Message):
                yield from _parts(each)
            elif field.name != "cache_key":
                yield repr(each)


def _of_graph(graph: GraphDef) -> str:
    """Leaves out what follows from the data, the host and tables' random names."""
    for node in nodes.everywhere(graph):
        for name in ("shared_name", "config_proto"):
            node.attr.pop(name, None)
        if GIVEN in node.name:
            node.attr.pop("value", None)
    return outline.digest(graph).hex()
