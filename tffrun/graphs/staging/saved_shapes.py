"""Lets XLA see the shapes that a loop saves for its gradient.

With an unknown batch size, a recurrent layer pushes the shapes of its intermediates
onto lists, and its gradient pops them. XLA needs a shape while it compiles, and cannot
follow a value through a list. It does know the shape of a list's elements. So a shape
travels as an empty tensor that has it.
"""

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder
from tffrun.graphs.ir.library import Library, rewrite_scopes, to_graph


def save_shapes_as_empty_tensors(graph: GraphDef) -> GraphDef:
    """The graph must have its calls inlined, and its identities bypassed."""
    return rewrite_scopes(graph, _rewrite)


def _rewrite(scope: GraphDef, library: Library) -> GraphDef:
    outer = Builder.editing(scope, library)
    loops = [node for node in outer.graph.node if node.op in nodes.LOOPS]
    bodies = {
        loop.name: Builder.editing(
            to_graph(library[loop.attr["body"].func.name]), library
        )
        for loop in loops
    }
    for backward in loops:
        for at, reference in enumerate(nodes.data_inputs(backward)):
            name, port = nodes.split(reference)
            if name not in bodies or _reads(outer.graph, reference) != 1:
                continue
            forward = outer.by_name[name]
            empty = outer.by_name[nodes.split(forward.input[port])[0]]
            push = _only_user(bodies[name], port, "TensorListPushBack")
            pop = _only_user(bodies[backward.name], at, "TensorListPopBack")
            if (
                push
                and pop
                and empty.op == "EmptyTensorList"
                and _reads(outer.graph, empty.name) == 1
                and not _reads(outer.graph, f"{backward.name}:{at}")
                and _is_a_shape(bodies[name], push.input[1])
            ):
                _forget_element_shape(outer, empty)
                _push_empty(bodies[name], push)
                _pop_empty(bodies[backward.name], pop)
    for loop in loops:
        library.replace(loop.attr["body"].func, bodies[loop.name].graph)
    return outer.graph


def _reads(scope: GraphDef, tensor: str) -> int:
    wanted = nodes.split(tensor)
    return sum(nodes.split(name) == wanted for n in scope.node for name in n.input)


def _only_user(body: Builder, at: int, op: str) -> NodeDef | None:
    """Returns the node through which alone a list passes on each turn."""
    users = nodes.consumers(body.graph, nodes.arguments(body.graph)[at].name)
    if [user.op for user in users] != [op] or _reads(body.graph, users[0].name) != 1:
        return None
    return users[0] if nodes.source(body.graph, at) == (users[0].name, 0) else None


def _is_a_shape(body: Builder, tensor: str) -> bool:
    maker = body.by_name[nodes.split(tensor)[0]]
    return maker.op in ("Shape", "ShapeN") and body.dtype(tensor) == tf.int32


def _forget_element_shape(builder: Builder, empty: NodeDef) -> None:
    empty.input[0] = builder.constant(-1, empty.attr["shape_type"].type)


def _push_empty(body: Builder, push: NodeDef) -> None:
    zero = body.constant(0, tf.int32)
    parts = [body.constant([0], tf.int32), push.input[1], zero]
    shape = body.op("ConcatV2", parts, N=2, T=tf.int32)
    push.input[1] = body.op("Fill", [shape, zero], T=tf.int32)


def _pop_empty(body: Builder, pop: NodeDef) -> None:
    readers = nodes.consumers(body.graph, pop.name)
    pop.input[1] = body.constant(-1, tf.int32)
    whole = body.op("Shape", [f"{pop.name}:1"], T=tf.int32)
    bounds = body.constant([1], tf.int32), body.constant([-1], tf.int32)
    shape = body.op("Slice", [whole, *bounds], T=tf.int32, Index=tf.int32)
    for reader in readers:
        reader.input[:] = [
            shape if nodes.split(name) == (pop.name, 1) else name
            for name in reader.input
        ]
