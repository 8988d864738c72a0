"""Writes two ops that Keras's metrics use in terms of others, which can be compiled.

A use that is not of the usual form stays, and is then refused.
"""

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder, Replacement
from tffrun.graphs.ir.library import Library, rewrite_scopes

_MAX_K = 32


def with_substitutes(graph: GraphDef) -> GraphDef:
    """Only for lowering: it adds checks. Identities must be bypassed."""

    def replace(builder: Builder, node: NodeDef) -> Replacement | None:
        if node.op == "Size":
            return _size_of_difference(builder, node)
        return _top_k(builder, node) if node.op == "TopKV2" else None

    def rewrite(scope: GraphDef, library: Library) -> GraphDef:
        return Builder.replacing(scope, library, replace)

    return rewrite_scopes(graph, rewrite)


def _size_of_difference(builder: Builder, size: NodeDef) -> Replacement | None:
    """With sample weights, a metric counts the axes whose size is not a valid one."""
    name, port = nodes.split(size.input[0])
    sets = builder.by_name[name]
    if sets.op != "DenseToDenseSetOperation" or port != 1:
        return None
    first = builder.by_name[nodes.split(sets.input[0])[0]]
    if not (
        sets.attr["set_operation"].s == b"a-b"
        and first.op == "ExpandDims"  # So each of its sets has one member.
        and nodes.scalar(first.input[1], builder.by_name) == -1
    ):
        return None
    dtype, last = nodes.outputs(size)[0].dtype, builder.constant(-1, tf.int32)
    differs = builder.op("NotEqual", sets.input, T=sets.attr["T"].type)
    left = builder.op("All", [differs, last])
    ones = builder.op("Cast", [left], SrcT=tf.bool, DstT=dtype)
    flat = builder.op("Reshape", [ones, builder.constant([-1], tf.int32)], T=dtype)
    count = builder.op("Sum", [flat, last, *nodes.control_inputs(size)], T=dtype)
    return Replacement([count], count)


def _top_k(builder: Builder, node: NodeDef) -> Replacement | None:
    """Takes the largest out, k times. Of equal ones, both ops take the first."""
    k, dtype = nodes.scalar(node.input[1], builder.by_name), node.attr["T"].type
    if not (k and k <= _MAX_K and tf.as_dtype(dtype).is_floating):
        return None
    inputs = [node.input[0], *nodes.control_inputs(node)]
    left = builder.op("CheckNumerics", inputs, T=dtype, message=b"")
    kind, last = nodes.outputs(node)[1].dtype, builder.constant(-1, tf.int32)
    bounds = (builder.constant([each], tf.int32) for each in (-1, 0, 1))
    inputs = [builder.op("Shape", [left], T=dtype), *bounds]
    width = builder.op(
        "StridedSlice", inputs, T=tf.int32, Index=tf.int32, shrink_axis_mask=1
    )
    values, places = [], []
    for _ in range(k):
        largest = builder.op("Max", [left, last], T=dtype)
        # It is infinite if there are fewer than k, for which TensorFlow raises.
        values.append(builder.op("CheckNumerics", [largest], T=dtype, message=b""))
        places.append(builder.op("ArgMax", [left, last], T=dtype, output_type=kind))
        yes, no = (builder.constant(each, tf.bool) for each in (True, False))
        taken = builder.op("OneHot", [places[-1], width, yes, no], T=tf.bool, TI=kind)
        least = builder.constant(float("-inf"), dtype)
        left = builder.op("SelectV2", [taken, least, left], T=dtype)
    outputs = [
        builder.op("Pack", each, N=k, T=builder.dtype(each[0]), axis=-1)
        for each in (values, places)
    ]
    return Replacement(outputs, outputs[0])
