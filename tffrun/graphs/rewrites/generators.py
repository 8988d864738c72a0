"""Has draws share a seeded generator just where they do on TFF's own runtime.

A kernel holds its generator, and TensorFlow loads one set of kernels for each name of
a function. Functions here are named after their content, so those that must not share
a generator are given a number.

That runtime inlines every call, except those made by a function that `tf.data` runs.
So only there do two calls of one `tf.function` share its generators.
"""

import collections
import itertools
from collections.abc import Iterable, Iterator

from tensorflow.core.framework.attr_value_pb2 import NameAttrList
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs import effects
from tffrun.graphs.effects import Effect
from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.library import Library, renamed

_NUMBER = "_tffrun_generator"
_SHARED = "_tffrun_shared_generator"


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
    for node in nodes.everywhere(graph):
        if nodes.makes_dataset(node) or node.op == "ReduceDataset":
            for callee in nodes.functions_of(node):
                _share(list(_calls(library[callee.name], library)), library, analysis)
    return library.close(graph)


def apart_from(other: GraphDef, graph: GraphDef) -> GraphDef:
    """Numbers the functions of `graph` after those of `other`, for joining the two."""
    taken = [f.attr[_NUMBER].i for f in other.library.function if _NUMBER in f.attr]
    if not taken:
        return graph
    graph = nodes.copy(graph)
    for function in graph.library.function:
        if _NUMBER in function.attr:
            function.attr[_NUMBER].i += max(taken) + 1
    return renamed(graph)


def is_shared(function: FunctionDef) -> bool:
    """Whether its calls share a generator, and so must stay calls, in `tf.data`."""
    return _SHARED in function.attr


def one_for_each_use(graph: GraphDef) -> GraphDef:
    """Gives each call, loop and branch that has a seeded draw a function of its own."""
    library, numbers = Library(graph.library.function), itertools.count()
    analysis = effects.Analysis(library)
    if Effect.SEEDED not in analysis.of_scope(graph.node).all:
        return graph

    graph = nodes.copy(graph)
    _separate(graph.node, library, analysis, numbers)
    return library.close(graph)


def _separate(
    scope: Iterable[NodeDef],
    library: Library,
    analysis: effects.Analysis,
    numbers: Iterator[int],
) -> None:
    for node in scope:
        for callee in () if nodes.makes_dataset(node) else nodes.functions_of(node):
            found = analysis.of_function(callee.name).all
            if Effect.SEEDED in found and not is_shared(library[callee.name]):
                if node.op in nodes.LOOPS:  # Turns would race for its numbers.
                    node.attr["parallel_iterations"].i = 1
                function = _copy(library[callee.name])
                function.attr[_NUMBER].i = next(numbers)
                _separate(function.node_def, library, analysis, numbers)
                callee.name = library.insert(function)


def _calls(function: FunctionDef, library: Library) -> Iterator[NameAttrList]:
    """Yields the callees of `function`, with those of its loops and branches."""
    for node in function.node_def:
        for callee in nodes.functions_of(node):
            if node.op in nodes.CALLS:
                yield callee
            elif node.op in nodes.LOOPS | nodes.BRANCHES:
                yield from _calls(library[callee.name], library)


def _share(
    callees: list[NameAttrList], library: Library, analysis: effects.Analysis
) -> None:
    counts = collections.Counter(callee.name for callee in callees)
    for callee in callees:
        found = analysis.of_function(callee.name).when_called
        if counts[callee.name] > 1 and Effect.SEEDED in found:
            function = _copy(library[callee.name])
            # TensorFlow's optimiser would give each call a copy.
            for flag in (_SHARED, "_noinline", "_nospecialize"):
                function.attr[flag].b = True
            callee.name = library.insert(function)


def _copy(function: FunctionDef) -> FunctionDef:
    duplicate = FunctionDef()
    duplicate.CopyFrom(function)
    return duplicate
