"""Bounds the lists in which a loop saves values for its gradient, as XLA needs.

The bound is read from a condition such as `time < steps`. It may be a guess, since a
push beyond it is an index out of range, and so leaves the client to TensorFlow.
"""

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder
from tffrun.graphs.ir.library import Library, rewrite_scopes, to_graph


def bound_lists(graph: GraphDef) -> GraphDef:
    """The graph must have its calls inlined, and its identities bypassed."""
    return rewrite_scopes(graph, _rewrite)


def _rewrite(scope: GraphDef, library: Library) -> GraphDef:
    builder = Builder.editing(scope, library)
    for loop in [node for node in builder.graph.node if node.op in nodes.LOOPS]:
        sources = (builder.by_name[nodes.split(i)[0]] for i in nodes.data_inputs(loop))
        unbounded = [
            node
            for node in sources
            if node.op == "EmptyTensorList"
            and nodes.scalar(node.input[1], builder.by_name) == -1
        ]
        if unbounded and (turns := _turns(builder, loop)):
            for node in unbounded:
                node.input[1] = turns
    return builder.graph


def _turns(builder: Builder, loop: NodeDef) -> str | None:
    test = to_graph(builder.library[loop.attr["cond"].func.name])
    outside = dict(
        zip((a.name for a in nodes.arguments(test)), loop.input, strict=False)
    )
    by_name = {node.name: node for node in test.node}
    less = by_name[nodes.source(test, 0)[0]]
    if less.op != "Less" or less.attr["T"].type != tf.int32:
        return None
    counter, limit = (nodes.split(reference)[0] for reference in less.input[:2])
    if (fixed := nodes.scalar(limit, by_name)) is not None:
        outside[limit] = builder.constant(fixed, tf.int32)
    if not {counter, limit} <= outside.keys():
        return None
    return builder.op("Sub", [outside[limit], outside[counter]], T=tf.int32)
