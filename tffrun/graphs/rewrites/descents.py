"""Updates a weight in one pass over it, where a graph takes a plain step of SGD.

TFF's optimisers write `weight.assign(weight - rate * gradient)`. That passes over the
model twice, which for small batches takes as long as a layer's products do.
"""

import collections

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder, Replacement
from tffrun.graphs.ir.library import Library, rewrite_scopes

_KEEP_SCALARS = frozenset({"Cast", "Identity", "Mul", "RealDiv", "AddV2", "Sub", "Pow"})


def descend_in_place(graph: GraphDef) -> GraphDef:
    """The graph must have its calls inlined, and its identities bypassed."""
    return rewrite_scopes(graph, _rewrite)


def _rewrite(scope: GraphDef, library: Library) -> GraphDef:
    if not any(node.op == "AssignVariableOp" for node in scope.node):
        return scope
    readers: dict[str, list[NodeDef]] = collections.defaultdict(list)
    for node in scope.node:
        for reference in nodes.data_inputs(node):
            readers[nodes.split(reference)[0]].append(node)
    late = nodes.downstream(scope, {"AssignVariableOp"})

    def replace(builder: Builder, assign: NodeDef) -> Replacement | None:
        def maker(reference: str) -> NodeDef:
            return builder.by_name[nodes.split(reference)[0]]

        if assign.op != "AssignVariableOp" or maker(assign.input[1]).op != "Sub":
            return None
        handle, difference = maker(assign.input[0]), maker(assign.input[1])
        read, product = map(maker, difference.input[:2])
        reads = [each for each in readers[handle.name] if each.op == "ReadVariableOp"]
        others = [each.op for each in readers[handle.name] if each not in reads]
        dtype = assign.attr["dtype"].type
        if not (
            handle.op == "_Arg"
            and sorted(others)
            == ["AssignVariableOp", "_Retval"]  # As in a loop's body.
            and read in reads
            and product.op == "Mul"
            and len(readers[difference.name]) == len(readers[product.name]) == 1
            and dtype in (tf.float32, tf.float64)
        ):
            return None
        rate, gradient = product.input[:2]
        if not _is_scalar(builder, rate):
            rate, gradient = gradient, rate
        if not _is_scalar(builder, rate):
            return None

        # TensorFlow would copy a weight that some op has yet to use.
        users = {user.name for each in reads for user in readers[each.name]}
        users -= late | nodes.ancestors(scope, [difference.name])
        waits = [nodes.control(user) for user in sorted(users)]
        for node in (assign, difference, product):
            waits += nodes.control_inputs(node)
        shape = builder.op("Shape", [read.name], T=dtype)
        gradient = builder.op("BroadcastTo", [gradient, shape], T=dtype)
        inputs = [handle.name, rate, gradient, *dict.fromkeys(waits)]
        return Replacement(
            [], builder.op("ResourceApplyGradientDescent", inputs, T=dtype)
        )

    return Builder.replacing(scope, library, replace)


def _is_scalar(builder: Builder, tensor: str) -> bool:
    node = builder.by_name[nodes.split(tensor)[0]]
    if node.op == "_Arg":
        return nodes.shape_of(node) == ()
    if node.op == "Const":
        return not node.attr["value"].tensor.tensor_shape.dim
    inputs = nodes.data_inputs(node)
    return node.op in _KEEP_SCALARS and all(_is_scalar(builder, x) for x in inputs)
