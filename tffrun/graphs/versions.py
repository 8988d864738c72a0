"""Refuses a graph that a later TensorFlow traced with an option that this one lacks.

TensorFlow ignores an attribute that it does not know, which could change an answer.
"""

import functools

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun import errors
from tffrun.graphs.ir import nodes


def refuse_unknown_attributes(graph: GraphDef) -> None:
    for node in nodes.everywhere(graph):
        for name in set(node.attr) - _known(node.op):
            if not name.startswith("_"):
                raise errors.Error(
                    f"TensorFlow {tf.__version__} has no option {name!r} for the op "
                    f"{node.op}."
                )


@functools.cache
def _known(op: str) -> frozenset[str]:
    return frozenset(attribute.name for attribute in nodes.op_def(op).attr)
