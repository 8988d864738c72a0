"""Simplifies what a loop pushes onto lists on each turn, for its gradient to pop.

With an unknown batch size, a recurrent layer saves the shapes of its intermediates. XLA
needs a shape while it compiles, and cannot follow a value through a list. It does know
the shape of a list's elements. So a shape travels as an empty tensor that has it.

The layer also saves its weights, and the size of its input, which are the same on each
turn. Those go straight to the gradient.
"""

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import carrying, nodes
from tffrun.graphs.ir.builder import Builder
from tffrun.graphs.ir.library import Library, rewrite_scopes, to_graph
from tffrun.graphs.rewrites import loop_state
from tffrun.graphs.staging import variables

_SIZES = frozenset({"TensorListLength", "TensorListElementShape"})
_READS = _SIZES | {"ReadVariableOp"}


def simplify_saved_values(graph: GraphDef) -> GraphDef:
    """The graph must have its calls inlined, and its identities bypassed."""
    return loop_state.drop_unread_loop_state(rewrite_scopes(graph, _rewrite))


def _rewrite(scope: GraphDef, library: Library) -> GraphDef:
    outer = Builder.editing(scope, library)
    loops = [node for node in outer.graph.node if node.op in nodes.LOOPS]
    bodies = {
        loop.name: Builder.editing(
            to_graph(library[loop.attr["body"].func.name]), library
        )
        for loop in loops
    }
    passed: list[tuple[NodeDef, str]] = []
    for backward in loops:
        for at, reference in enumerate(nodes.data_inputs(backward)):
            name, port = nodes.split(reference)
            if name not in bodies or _reads(outer.graph, reference) != 1:
                continue
            forward = outer.by_name[name]
            empty = outer.by_name[nodes.split(forward.input[port])[0]]
            push = _only_user(bodies[name], port, "TensorListPushBack")
            pop = _only_user(bodies[backward.name], at, "TensorListPopBack")
            if not (
                push
                and pop
                and empty.op == "EmptyTensorList"
                and _reads(outer.graph, empty.name) == 1
                and not _reads(outer.graph, f"{backward.name}:{at}")
            ):
                continue
            if _is_a_shape(bodies[name], push.input[1]):
                _forget_element_shape(outer, empty)
                _push_empty(bodies[name], push)
                _pop_empty(bodies[backward.name], pop)
            elif value := _same_each_turn(outer, forward, bodies[name], push.input[1]):
                body = bodies[backward.name]
                argument = body.add_argument(outer.dtype(value))
                body.add_result(argument)
                maker = bodies[name].by_name[nodes.split(push.input[1])[0]]
                if maker.op in _SIZES:  # XLA sees these only where they are used.
                    argument = body.op(maker.op, [argument])
                    body.by_name[argument].attr.MergeFrom(maker.attr)
                _redirect(nodes.consumers(body.graph, pop.name), pop, argument)
                passed.append((backward, value))
    for loop, value in passed:
        loop.input.insert(len(nodes.data_inputs(loop)), value)
        carrying.add_output(loop, "T", outer.dtype(value))
        test = Builder.editing(to_graph(library[loop.attr["cond"].func.name]), library)
        test.add_argument(outer.dtype(value))
        library.replace(loop.attr["cond"].func, test.graph)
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


def _same_each_turn(
    outer: Builder, loop: NodeDef, body: Builder, tensor: str
) -> str | None:
    """Returns a tensor outside a loop that `tensor` equals on every turn, if any.

    For the size of a list, it is that list.
    """
    maker = body.by_name[nodes.split(tensor)[0]]
    given = (
        body.by_name[nodes.split(maker.input[0])[0]] if maker.op in _READS else maker
    )
    if given.op != "_Arg" or given.attr["index"].i in nodes.changed_positions(
        body.graph
    ):
        return None
    value = loop.input[given.attr["index"].i]
    if maker.op != "ReadVariableOp":
        return value
    test = to_graph(outer.library[loop.attr["cond"].func.name])
    if variables.is_written(body.graph, given.name, outer.library) or any(
        nodes.is_stateful(node.op) for node in test.node
    ):
        return None
    # Read where the loop would. Whatever writes it later waits for the loop.
    read = outer.op(maker.op, [value, *map(nodes.control, loop.input)])
    outer.by_name[read].attr.MergeFrom(maker.attr)
    loop.input.append(nodes.control(read))
    return read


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
    _redirect(readers, pop, shape)


def _redirect(readers: list[NodeDef], pop: NodeDef, tensor: str) -> None:
    for reader in readers:
        reader.input[:] = [
            tensor if nodes.split(name) == (pop.name, 1) else name
            for name in reader.input
        ]
