"""Lets a graph use up an argument, so that a result can take its memory.

A call holds its arguments until it ends. A variable can let go of its value sooner.
"""

from collections.abc import Collection

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir.builder import Builder, Replacement
from tffrun.graphs.ir.library import Library


def take_from_variables(graph: GraphDef, positions: Collection[int]) -> GraphDef:
    """Takes these numeric arguments in variables of any shape, which it empties."""

    def replace(builder: Builder, node: NodeDef) -> Replacement | None:
        if node.op != "_Arg" or (index := node.attr["index"].i) not in positions:
            return None
        dtype = node.attr["T"].type
        variable = builder.op("_Arg", T=tf.resource, index=index)
        value = builder.op("ReadVariableOp", [variable], dtype=dtype)
        inputs = [variable, builder.constant([], dtype), f"^{value}"]
        emptied = builder.op("AssignVariableOp", inputs, dtype=dtype)
        taken = builder.after(value, [emptied])
        return Replacement([taken], taken)

    if not positions:
        return graph
    library = Library(graph.library.function)
    return library.close(Builder.replacing(graph, library, replace))
