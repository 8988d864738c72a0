"""Keeps large constants of one value, such as a model's zeros, out of memory."""

import math
from collections.abc import Mapping

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder, Replacement
from tffrun.graphs.ir.library import Library

_LARGE = 2**20  # Elements.


def fill_on_demand(graph: GraphDef) -> GraphDef:
    """Makes them on each call. A `Const` holds its tensor while it is loaded."""

    def replace(builder: Builder, node: NodeDef) -> Replacement | None:
        if not _is_large_and_uniform(node):
            return None
        scalar = builder.add(node, "scalar/")
        tensor = scalar.attr["value"].tensor
        shape = [dimension.size for dimension in tensor.tensor_shape.dim]
        tensor.tensor_shape.Clear()
        inputs = [builder.constant(shape, tf.int64), scalar.name]
        filled = builder.op("Fill", inputs, T=tensor.dtype, index_type=tf.int64)
        return Replacement([filled], filled)

    if not any(map(_is_large_and_uniform, graph.node)):
        return graph
    library = Library(graph.library.function)
    return library.close(Builder.replacing(graph, library, replace))


def hide_large_fills(graph: GraphDef) -> GraphDef:
    """Keeps TensorFlow from working them all out, twice over, as it loads the graph.

    It folds nothing that follows a stateful op, which `GuaranteeConst` is.
    """
    by_name = {node.name: node for node in graph.node}

    def replace(builder: Builder, node: NodeDef) -> Replacement | None:
        if not _is_large_fill(node, by_name):
            return None
        shape, value, *waits = node.input
        hidden = builder.op("GuaranteeConst", [value], T=node.attr["T"].type)
        fill = builder.add(node, "hidden/")
        fill.input[:] = shape, hidden, *waits
        return Replacement([fill.name], fill.name)

    if not any(_is_large_fill(node, by_name) for node in graph.node):
        return graph
    library = Library(graph.library.function)
    return library.close(Builder.replacing(graph, library, replace))


def _is_large_fill(node: NodeDef, by_name: Mapping[str, NodeDef]) -> bool:
    if node.op != "Fill":
        return False
    shape = by_name[nodes.split(node.input[0])[0]]
    return (
        shape.op == "Const"
        and math.prod(tf.make_ndarray(shape.attr["value"].tensor).tolist()) >= _LARGE
    )


def _is_large_and_uniform(node: NodeDef) -> bool:
    if node.op != "Const" or nodes.control_inputs(node):
        return False
    tensor = node.attr["value"].tensor
    values = len(tensor.float_val) + len(tensor.double_val) + len(tensor.half_val)
    size = math.prod(dimension.size for dimension in tensor.tensor_shape.dim)
    return values == 1 and size >= _LARGE
