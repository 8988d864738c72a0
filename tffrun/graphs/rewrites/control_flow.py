"""Chooses how TensorFlow runs a graph's loops and branches."""

from collections.abc import Iterable

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.library import Library, rewrite_scopes, to_graph

_LOWER = "_lower_using_switch_merge"


def lowered(graph: GraphDef) -> GraphDef:
    """Has loops and branches dissolve into the graph, so they can span devices."""

    def lower(scope: GraphDef, _: Library) -> GraphDef:
        scope = nodes.copy(scope)
        for node in scope.node:
            if node.op in nodes.LOOPS | nodes.BRANCHES:
                node.attr[_LOWER].b = True
        return scope

    return rewrite_scopes(graph, lower)


def functional(graph: GraphDef) -> GraphDef:
    """Keeps loops and branches as function calls, which is faster on one CPU."""

    def keep(scope: GraphDef, library: Library) -> GraphDef:
        scope = nodes.copy(scope)
        for node in scope.node:
            if node.op in nodes.LOOPS | nodes.BRANCHES:
                node.attr[_LOWER].b = False
            if node.op in nodes.LOOPS:
                condition = node.attr["cond"].func
                condition.name = library.add(
                    _cancellable(to_graph(library[condition.name]))
                )
        return scope

    return rewrite_scopes(graph, keep)


def nesting(graph: GraphDef) -> int:
    """Returns how deeply branches, calls and dataset functions nest in `graph`."""
    depths: dict[str, int] = {}

    def depth(callers: Iterable[NodeDef]) -> int:
        return max(
            (
                depths[callee.name] + (node.op not in nodes.LOOPS)
                for node in callers
                for callee in nodes.functions_of(node)
            ),
            default=0,
        )

    for function in Library(graph.library.function).reachable(graph.node):
        depths[function.signature.name] = depth(function.node_def)
    return depth(graph.node)


def _cancellable(condition: GraphDef) -> GraphDef:
    """Adds `LoopCond`, the op through which a lowered loop notices a cancellation."""
    (result,) = nodes.results(condition)
    if result.attr["T"].type == tf.bool:
        condition.node.add(name="tffrun/check", op="LoopCond", input=result.input)
        result.input[0] = "tffrun/check"
    return condition
