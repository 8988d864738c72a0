"""Has a pipeline that was traced under a global seed take its shuffles' own seeds.

Tracing picks a seed for each shuffle that names none. Left in the graph, that would
give every client the same order in every round.
"""

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs import effects
from tffrun.graphs.effects import Effect
from tffrun.graphs.ir.builder import Builder
from tffrun.graphs.ir.library import Library


def as_arguments(seeded: GraphDef, unseeded: GraphDef) -> tuple[GraphDef, int]:
    """Returns `seeded` with two more arguments for each such shuffle, and their count.

    `unseeded` is the same function, traced with no global seed.
    """
    library = Library(seeded.library.function)
    builder, count = Builder.editing(seeded, library), 0
    by_name = {node.name: node for node in unseeded.node}
    for node, twin in zip(_shuffles(builder.graph), _shuffles(unseeded), strict=True):
        if Effect.UNSEEDED in effects.of_op(twin, by_name):
            count += 1
            for position in effects.seed_inputs(node.op):
                node.input[position] = builder.add_argument(tf.int64)
    return library.close(builder.graph), count


def _shuffles(graph: GraphDef) -> list[NodeDef]:
    return [node for node in graph.node if effects.seed_inputs(node.op)]
