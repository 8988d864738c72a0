"""Drops the values that a loop carries and nobody reads.

The gradient of a recurrent layer saves every intermediate of every step, and also
finds the slope of the layer's input. Training needs only some of that.
"""

from collections.abc import Sequence

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.library import Library, rewrite_scopes, to_graph


def drop_unread_loop_state(graph: GraphDef) -> GraphDef:
    return rewrite_scopes(graph, _drop)


def _drop(scope: GraphDef, library: Library) -> GraphDef:
    scope = GraphDef(node=nodes.live(scope))
    for loop in scope.node:
        if loop.op in nodes.LOOPS and _narrow(scope, loop, library):
            return _drop(scope, library)  # An earlier loop may have fed that state.
    return scope


def _narrow(scope: GraphDef, loop: NodeDef, library: Library) -> bool:
    """Edits `loop` and its readers, and returns whether anything was dropped."""
    condition = to_graph(library[loop.attr["cond"].func.name])
    body = to_graph(library[loop.attr["body"].func.name])
    reads = [
        (node, position, port)
        for node in scope.node
        for position, (name, port) in enumerate(map(nodes.split, node.input))
        if name == loop.name and port != nodes.CONTROL
    ]
    needed = {port for *_, port in reads} | _arguments_for(condition, [0])
    while more := _arguments_for(body, sorted(needed)) - needed:
        needed |= more
    inputs, kept = nodes.data_inputs(loop), sorted(needed)
    if not 0 < len(kept) < len(inputs):
        return False

    for node, position, port in reads:
        node.input[position] = f"{loop.name}:{kept.index(port)}"
    loop.input[:] = [*(inputs[port] for port in kept), *nodes.control_inputs(loop)]
    dtypes, shapes = loop.attr["T"].list.type, loop.attr["output_shapes"].list.shape
    for port in reversed(range(len(inputs))):
        if port not in needed:
            del dtypes[port], shapes[port : port + 1]
    loop.attr["cond"].func.name = library.add(_keep(condition, kept, [0]))
    loop.attr["body"].func.name = library.add(_keep(body, kept, kept))
    return True


def _arguments_for(function: GraphDef, results: Sequence[int]) -> set[int]:
    """Returns the arguments that these results, or the function's effects, need."""
    all_results = nodes.results(function)
    roots = [nodes.EFFECTS, *(all_results[index].name for index in results)]
    needed = nodes.ancestors(function, roots)
    return {
        i for i, node in enumerate(nodes.arguments(function)) if node.name in needed
    }


def _keep(
    function: GraphDef, arguments: Sequence[int], results: Sequence[int]
) -> GraphDef:
    narrowed = GraphDef()
    for node in function.node:
        kept = {"_Arg": arguments, "_Retval": results}.get(node.op)
        if kept is None:
            narrowed.node.append(node)
        elif (index := node.attr["index"].i) in kept:
            narrowed.node.append(node)
            narrowed.node[-1].attr["index"].i = kept.index(index)
    return narrowed
