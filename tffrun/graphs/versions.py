"""Lets a graph from one version of TensorFlow run on another, or says why it cannot.

TensorFlow ignores an attribute that it does not know, which could change an answer. So
a graph sheds the later attributes that mean nothing, and any other is refused.
"""

import functools

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun import errors
from tffrun.graphs.ir import nodes

# Both sets hold attributes that ops have gained since TensorFlow 2.14.
HINTS = frozenset(
    {"debug_name", "grad_a", "grad_b", "grad_x", "grad_y", "sparse_gradient"}
    | {"force_synchronous", "use_unbounded_threadpool"}
)
"""These change no result."""
UNLESS_SET = frozenset({"bad_indices_policy", "Tshape"})
"""At their defaults, these mean what the op did without them."""


def shed_later_attributes(graph: GraphDef) -> None:
    for node in nodes.everywhere(graph):
        for name, default in _later(node.op):
            if name in node.attr and (name in HINTS or node.attr[name] == default):
                del node.attr[name]


def refuse_unknown_attributes(graph: GraphDef) -> None:
    for node in nodes.everywhere(graph):
        for name in set(node.attr) - _known(node.op):
            if not name.startswith("_"):
                raise errors.Error(
                    f"TensorFlow {tf.__version__} has no option {name!r} for the op "
                    f"{node.op}."
                )


@functools.cache
def _later(op: str) -> list[tuple[str, object]]:
    later = HINTS | UNLESS_SET
    if op != "TensorListGetItem":
        later -= {"Tshape"}  # Other ops have always had one.
    return [(a.name, a.default_value) for a in nodes.op_def(op).attr if a.name in later]


@functools.cache
def _known(op: str) -> frozenset[str]:
    return frozenset(attribute.name for attribute in nodes.op_def(op).attr)
