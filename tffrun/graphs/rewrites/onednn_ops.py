"""Swaps in oneDNN's kernels for convolutions, pooling and products of matrices.

TensorFlow does that itself only in a flat graph, which it schedules op by op over its
threads. Those evict each other's data, and each builds its own copy of every kernel. So
a client is faster if it runs op after op on one thread, with the kernels named
outright. They are TensorFlow's private ops, so check them with each new version of it.
"""

import functools
import re

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.util import _pywrap_util_port

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder, Replacement
from tffrun.graphs.ir.library import Library, rewrite_scopes
from tffrun.graphs.rewrites import branches

_CONVOLUTIONS = re.compile(
    "(Conv2D|DepthwiseConv2dNative)(Backprop(Input|Filter))?"
    "|Conv3D(Backprop(Input|Filter)V2)?"
)
_POOLS = re.compile("MaxPool(3D)?|AvgPool(3D)?(Grad)?")


def would_miss_any(graph: GraphDef) -> bool:
    """Whether it has a convolution that is best left to TensorFlow's own choice."""
    convolutions = (n for n in nodes.everywhere(graph) if _CONVOLUTIONS.fullmatch(n.op))
    return not all(map(_is_usual, convolutions))


def with_onednn_ops(graph: GraphDef) -> GraphDef:
    """For a graph that runs op after op. It does nothing if oneDNN is turned off."""
    if not _pywrap_util_port.IsMklEnabled():
        return graph
    return branches.branches_to_loops(rewrite_scopes(graph, _rewrite))


def _rewrite(scope: GraphDef, library: Library) -> GraphDef:
    scope = Builder.replacing(scope, library, functools.partial(_with_bias, scope))
    for node in scope.node:
        if node.op == "MatMul" and node.attr["T"].type == tf.float32:
            _rename(node, node.op)
        is_pool = _POOLS.fullmatch(node.op) and _pools_pixels(node)
        if (is_pool or _CONVOLUTIONS.fullmatch(node.op)) and _is_usual(node):
            _rename(node, node.op)
    return Builder.replacing(scope, library, _unpooling)


def _with_bias(scope: GraphDef, builder: Builder, bias: NodeDef) -> Replacement | None:
    """Returns one op for a convolution and its bias.

    A ReLU is not fused in, as oneDNN's would turn a NaN into 0.
    """
    if bias.op != "BiasAdd":
        return None
    convolution = builder.by_name[nodes.split(bias.input[0])[0]]
    if not (
        convolution.op == "Conv2D"
        and _is_usual(convolution)
        and len(nodes.consumers(scope, convolution.name)) == 1
        and _attributes(bias, "data_format") == _attributes(convolution, "data_format")
    ):
        return None
    fused = builder.add(convolution, f"{bias.name}/")
    fused.input[2:] = [*bias.input[1:], *nodes.control_inputs(convolution)]
    fused.attr["fused_ops"].list.s.append(b"BiasAdd")
    fused.attr["TArgs"].list.type.append(fused.attr["T"].type)
    fused.attr["num_args"].i = 1
    _rename(fused, "FusedConv2D")
    return Replacement([fused.name], fused.name)


def _unpooling(builder: Builder, node: NodeDef) -> Replacement | None:
    """Max pooling's gradient reads which pixels were taken, from a second output."""
    if node.op not in ("MaxPoolGrad", "MaxPool3DGrad"):
        return None
    pool = builder.by_name[nodes.split(node.input[1])[0]]
    if not _is_gradient_of(node, pool):
        return None
    pool.attr["workspace_enabled"].b = True
    inputs = [*nodes.data_inputs(node), f"{pool.name}:1"]
    dtypes = list(map(builder.dtype, inputs))

    quick, empty = Builder(builder.library), Builder(builder.library)
    gradient = quick.add(node, "quick/")
    gradient.input[:] = map(quick.argument, dtypes)
    gradient.attr["workspace_enabled"].b = True
    _rename(gradient, node.op)
    # On an empty batch that kernel ends the process.
    image, *_ = map(empty.argument, dtypes)
    zeros = empty.op("ZerosLike", [image], T=tf.float32)
    size = builder.op("Size", [inputs[2]], T=tf.float32, out_type=tf.int64)
    is_any = builder.op("Greater", [size, builder.constant(0, tf.int64)], T=tf.int64)
    branch = builder.op(
        "StatelessIf",
        [is_any, *inputs, *nodes.control_inputs(node)],
        Tcond=tf.bool,
        Tin=dtypes,
        Tout=[tf.float32],
        then_branch=builder.library.add(quick.finish([gradient.name])),
        else_branch=builder.library.add(empty.finish([zeros])),
    )
    return Replacement([branch], branch)


def _rename(node: NodeDef, op: str) -> None:
    node.op = "_MklMatMul" if op == "MatMul" else f"_MklNative{op}"
    node.attr["_kernel"].s = b"MklNameChangeOp"


def _is_usual(node: NodeDef) -> bool:
    is_float = nodes.attribute(node, "T").type == tf.float32
    return is_float and node.attr["padding"].s != b"EXPLICIT"


def _pools_pixels(pool: NodeDef) -> bool:
    """oneDNN does not pool across the batch or the channels."""
    channels = -1 if nodes.attribute(pool, "data_format").s.endswith(b"C") else 1
    windows = (pool.attr[name].list.i for name in ("ksize", "strides"))
    return all(each[0] == each[channels] == 1 for each in windows)


def _is_gradient_of(gradient: NodeDef, pool: NodeDef) -> bool:
    names = "ksize", "strides", "padding", "data_format"
    return (
        f"_MklNative{gradient.op}" == f"{pool.op}Grad"
        and nodes.split(gradient.input[0]) == nodes.split(pool.input[0])
        and _attributes(gradient, *names) == _attributes(pool, *names)
    )


def _attributes(node: NodeDef, *names: str) -> list[object]:
    return [nodes.attribute(node, name) for name in names]
