"""Tells graphs apart by what they compute, and not by what tracing named things."""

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
    return _of_scope(graph.node, Library(graph.library.function), {})


def _of_scope(
    scope: Sequence[NodeDef], library: Library, known: dict[str, bytes]
) -> bytes:
    """`known` has the digests of the functions that were met before."""
    positions = {node.name: position for position, node in enumerate(scope)}
    used = {
        nodes.split(reference)[0]
        for node in scope
        for reference in nodes.data_inputs(node)[: 1 if node.op == "Assert" else None]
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
            if callee.name not in known:
                inner = to_graph(library[callee.name]).node
                known[callee.name] = _of_scope(inner, library, known)
            found.update(known[callee.name])
    return found.digest()
