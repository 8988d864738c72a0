"""Swaps in oneDNN's kernels for convolutions, pooling and products of matrices.

TensorFlow does that itself only in a flat graph, which it schedules op by op over its
threads. Those evict each other's data, and each builds its own copy of every kernel. So
a client is faster if it runs op after op on one thread, with the kernels named
outright. They are TensorFlow's private ops, so check them with each new version of it.
"""

import re

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.util import _pywrap_util_port

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder, Replacement
from tffrun.graphs.ir.library import Library, rewrite_scopes

_CONVOLUTIONS = re.compile(
    "(Conv2D|DepthwiseConv2dNative)(Backprop(Input|Filter))?"
    "|Conv3D(Backprop(Input|Filter)V2)?"
)
_POOLS = re.compile("(Max|Avg)Pool(3D)?(Grad)?")


def would_miss_any(graph: GraphDef) -> bool:
    """Whether it has a convolution that is best left to TensorFlow's own choice."""
    convolutions = (n for n in nodes.everywhere(graph) if _CONVOLUTIONS.fullmatch(n.op))
    return not all(map(_is_usual, convolutions))


def with_onednn_ops(graph: GraphDef) -> GraphDef:
    """It changes nothing where oneDNN is turned off."""
    if not _pywrap_util_port.IsMklEnabled():
        return graph
    return rewrite_scopes(graph, _rewrite)


def _rewrite(scope: GraphDef, library: Library) -> GraphDef:
    def fuse(builder: Builder, node: NodeDef) -> Replacement | None:
        return _fused(builder, scope, node)

    scope = Builder.replacing(scope, library, fuse)
    by_name = {node.name: node for node in scope.node}
    for node in scope.node:
        if (_CONVOLUTIONS.fullmatch(node.op) and _is_usual(node)) or (
            node.op == "MatMul" and node.attr["T"].type == tf.float32
        ):
            _rename(node, node.op)
    pools = [n for n in scope.node if _POOLS.fullmatch(n.op) and _is_usual(n)]
    for node in filter(_pools_pixels, pools):
        if not re.fullmatch("MaxPool(3D)?Grad", node.op):
            _rename(node, node.op)
        elif _is_gradient_of(node, pool := by_name[nodes.split(node.input[1])[0]]):
            # The forward op notes which pixels it took, in a second output.
            node.input.insert(3, f"{pool.name}:1")
            node.attr["workspace_enabled"].b = pool.attr["workspace_enabled"].b = True
            _rename(node, node.op)
    return scope


def _fused(builder: Builder, scope: GraphDef, last: NodeDef) -> Replacement | None:
    """Returns one op for a convolution, its bias, and any ReLU that follows."""

    def only_reader(node: NodeDef) -> str:
        readers = nodes.consumers(scope, node.name)
        return readers[0].op if len(readers) == 1 else ""

    def maker(node: NodeDef) -> NodeDef:
        return builder.by_name[nodes.split(node.input[0])[0]]

    bias = maker(last) if last.op == "Relu" else last
    if bias.op != "BiasAdd" or (convolution := maker(bias)).op != "Conv2D":
        return None
    if not (
        _is_usual(convolution)
        and only_reader(convolution)
        and (only_reader(bias) == "Relu") == (last.op == "Relu")
        and _attributes(bias, "data_format") == _attributes(convolution, "data_format")
    ):
        return None
    fused = builder.add(convolution, f"{last.name}/")
    parts = (convolution, bias, last)
    waits = (wait for part in parts for wait in nodes.control_inputs(part))
    fused.input[2:] = [bias.input[1], *dict.fromkeys(waits)]
    fused.attr["fused_ops"].list.s.extend([b"BiasAdd", b"Relu"][: 1 + (last != bias)])
    fused.attr["TArgs"].list.type.append(fused.attr["T"].type)
    fused.attr["num_args"].i = 1
    _rename(fused, "FusedConv2D")
    return Replacement([fused.name], fused.name)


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
        gradient.op == f"{pool.op.removeprefix('_MklNative')}Grad"
        and nodes.split(gradient.input[0]) == nodes.split(pool.input[0])
        and _attributes(gradient, *names) == _attributes(pool, *names)
    )


def _attributes(node: NodeDef, *names: str) -> list[object]:
    return [nodes.attribute(node, name) for name in names]
