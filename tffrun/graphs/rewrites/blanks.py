"""Puts the zeros and empty texts that a graph will be called with into the graph.

They change what it does: zero seeds mean unseeded, and no file name means memory.
"""

from collections.abc import Collection

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir.builder import Builder, Replacement
from tffrun.graphs.ir.library import Library


def with_blanks(graph: GraphDef, positions: Collection[int]) -> GraphDef:
    """Reads these scalar arguments as 0, or as empty. It still takes them."""

    def replace(builder: Builder, node: NodeDef) -> Replacement | None:
        if node.op != "_Arg" or node.attr["index"].i not in positions:
            return None
        dtype = builder.add(node, "unread/").attr["T"].type
        blank = builder.constant(b"" if dtype == tf.string else 0, dtype)
        return Replacement([blank], blank)

    if not positions:
        return graph
    library = Library(graph.library.function)
    return library.close(Builder.replacing(graph, library, replace))
