"""Tells graphs apart by what they compute, and not by what tracing named things."""

import functools
import hashlib
from collections.abc import Sequence

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.library import Library, to_graph

_LABELS = ("metadata", "debug_name")


def digest(graph: GraphDef) -> bytes:
    """Returns a hash of ops, attributes and data edges, the same for each tracing.

    It leaves out the messages of assertions, which quote the names of tensors.
    """
    library = Library(graph.library.function)

    @functools.cache
    def of_function(name: str) -> bytes:
        return of_scope(to_graph(library[name]).node)

    def of_scope(scope: Sequence[NodeDef]) -> bytes:
        positions = {node.name: position for position, node in enumerate(scope)}
        used = {
            nodes.split(reference)[0]
            for node in scope
            for reference in nodes.data_inputs(node)[
                : 1 if node.op == "Assert" else None
            ]
        }
        found = hashlib.sha256()
        for node in scope:
            edges = map(nodes.split, nodes.data_inputs(node))
            found.update(f"{node.op}{[(positions[n], p) for n, p in edges]}".encode())
            is_text = node.op == "Const" and node.attr["dtype"].type == tf.string
            skipped = (*_LABELS, *nodes.function_attributes(node.op))
            for name in sorted(node.attr) if node.name in used or not is_text else ():
                if not (name.startswith("_") or name in skipped):
                    found.update(node.attr[name].SerializeToString(deterministic=True))
            for callee in nodes.functions_of(node):
                found.update(of_function(callee.name))
        return found.digest()

    return of_scope(graph.node)
