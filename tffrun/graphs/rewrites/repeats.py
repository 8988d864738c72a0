"""Makes one call of several, since a call takes longer than a small client's maths."""

from collections.abc import Sequence

from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder

Carried = Sequence[tuple[int, int]]
"""Pairs of positions: an argument, and the result of the call before that it takes."""


def repeated(graph: GraphDef, times: int, carried: Carried = ()) -> GraphDef:
    """Returns a graph that takes each call's arguments in turn, and gives its results.

    A carried argument is read for the first call only.
    """
    builder = Builder()
    dtypes = [argument.attr["T"].type for argument in nodes.arguments(graph)]
    results: list[str] = []
    effects, call = [], None
    for _ in range(times):
        inputs = [builder.argument(dtype) for dtype in dtypes]
        if call:
            for argument, result in carried:
                inputs[argument] = call.outputs[result]
        call = builder.inline(graph, inputs)
        results += call.outputs
        effects.append(call.done)
    return builder.finish(results, effects)
