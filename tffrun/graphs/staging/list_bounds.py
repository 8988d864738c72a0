"""Bounds the lists in which a loop saves values for its gradient, as XLA needs.

The bound is read from a condition such as `time < steps`. It may be a guess, since
spare room goes unread, and a push beyond it is an index out of range, which leaves the
client to TensorFlow.
"""

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder
from tffrun.graphs.ir.library import Library, rewrite_scopes, to_graph

_STACKING = frozenset({"Identity", "TensorListPushBack", "TensorListPopBack"})


def only_gradients_read_lists(graph: GraphDef) -> bool:
    """Whether each list that starts empty is only pushed onto and popped.

    XLA takes a list's bound for its length.
    """
    library = Library(graph.library.function)

    return all(
        _is_stack(scope, (node.name, 0), library)
        for scope in (graph, *map(to_graph, graph.library.function))
        for node in scope.node
        if node.op == "EmptyTensorList"
    )


def _is_stack(scope: GraphDef, tensor: tuple[str, int], library: Library) -> bool:
    for user in scope.node:
        for at, reference in enumerate(nodes.data_inputs(user)):
            if nodes.split(reference) != tensor or user.op == "_Retval":
                continue
            if user.op in nodes.LOOPS:
                body = to_graph(library[user.attr["body"].func.name])
                inside = nodes.arguments(body)[at].name, 0
                if not (
                    _is_stack(body, inside, library)
                    and _is_stack(scope, (user.name, at), library)
                ):
                    return False
            elif user.op not in _STACKING or not _is_stack(
                scope, (user.name, 0), library
            ):
                return False
    return True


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
