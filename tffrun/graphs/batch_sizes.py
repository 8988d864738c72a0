"""Finds the batch sizes that a graph's pipelines name."""

import re

from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun.graphs.ir import nodes

_BATCHING = re.compile(r"(Padded|Parallel)?BatchDataset(V2)?")


def named_in(graph: GraphDef) -> frozenset[int]:
    found = set()
    for scope in (graph.node, *(each.node_def for each in graph.library.function)):
        if batching := [node for node in scope if _BATCHING.fullmatch(node.op)]:
            by_name = {node.name: node for node in scope}
            found |= {nodes.scalar(node.input[1], by_name) for node in batching}
    return frozenset(size for size in found if size and size > 0)


def arguments_of(graph: GraphDef) -> list[int]:
    """Returns the positions of the arguments that are batch sizes."""
    sizes = {
        nodes.split(node.input[1])[0]
        for node in graph.node
        if _BATCHING.fullmatch(node.op)
    }
    return [at for at, node in enumerate(nodes.arguments(graph)) if node.name in sizes]
