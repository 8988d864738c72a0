"""Swaps single nodes for others, wherever in a graph they are."""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder, Replacement
from tffrun.graphs.ir.library import Library, to_function, to_graph


def replace_everywhere(
    graph: GraphDef,
    matches: Callable[[NodeDef], bool],
    replace: Callable[[Builder, NodeDef], Replacement],
) -> GraphDef:
    """Swaps each node that `matches`, in loops, calls and dataset functions too.

    Functions keep their attributes.
    """
    if not any(map(matches, nodes.everywhere(graph))):
        return graph
    graph = nodes.copy(graph)
    library, names = Library(), dict[str, str]()

    def follow(callers: Iterable[NodeDef]) -> None:
        for node in callers:
            for callee in nodes.functions_of(node):
                callee.name = names[callee.name]

    def swap(scope: GraphDef) -> GraphDef:
        return Builder.replacing(
            scope,
            library,
            lambda builder, node: replace(builder, node) if matches(node) else None,
        )

    for original in Library(graph.library.function).reachable(graph.node):
        name, function = original.signature.name, original
        follow(original.node_def)
        if any(map(matches, original.node_def)):
            function = to_function(swap(to_graph(original)))
            function.attr.MergeFrom(original.attr)
        names[name] = library.insert(function)
    follow(graph.node)
    return library.close(swap(graph))


def integers_for(builder: Builder, node: NodeDef, value: Any) -> str:
    """Adds an int32 constant on the device of `node`, for what replaces that node.

    It waits for the node's first input, so as to be in the same TensorFlow 1 loop.
    """
    tensor, wait = tf.make_tensor_proto(value, tf.int32), nodes.control(node.input[0])
    return builder.op("Const", [wait], value=tensor, dtype=tf.int32, device=node.device)
