"""Keeps apart the seeded generators that TFF's own runtime keeps apart.

A kernel holds its generator, and TensorFlow loads one set of kernels for each name of
a function. Functions here are named after their content, so those that must not share
a generator are given a number.
"""

import itertools
from collections.abc import Iterable

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs import effects
from tffrun.graphs.effects import Effect
from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.library import Library

_NUMBER = "_tffrun_generator"


def one_for_each_name(graph: GraphDef) -> GraphDef:
    """Numbers the functions of a traced graph, before they lose their names."""
    if not any(effects.is_sampler(node.op) for node in nodes.everywhere(graph)):
        return graph
    graph = nodes.copy(graph)
    library = Library(graph.library.function)
    analysis = effects.Analysis(library)
    for number, function in enumerate(library.reachable(graph.node)):
        if Effect.SEEDED in analysis.of_function(function.signature.name).all:
            function.attr[_NUMBER].i = number
    return graph


def one_for_each_use(graph: GraphDef) -> GraphDef:
    """Gives each call, loop and branch that has a seeded draw a function of its own."""
    library, numbers = Library(graph.library.function), itertools.count()
    analysis = effects.Analysis(library)
    if Effect.SEEDED not in analysis.of_scope(graph.node).when_called:
        return graph

    def separate(scope: Iterable[NodeDef]) -> None:
        for node in scope:
            for callee in () if nodes.makes_dataset(node) else nodes.functions_of(node):
                if Effect.SEEDED in analysis.of_function(callee.name).when_called:
                    if node.op in nodes.LOOPS:  # Turns would race for its numbers.
                        node.attr["parallel_iterations"].i = 1
                    function = FunctionDef()
                    function.CopyFrom(library[callee.name])
                    function.attr[_NUMBER].i = next(numbers)
                    separate(function.node_def)
                    callee.name = library.insert(function)

    graph = nodes.copy(graph)
    separate(graph.node)
    return library.close(graph)
