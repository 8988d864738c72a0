"""Keeps batch and layer normalisation off TensorFlow's oneDNN kernels.

Those keep the number of channels, and pointers to the statistics, in the kernel, which
all calls of a graph share. Calls at once then read each other's statistics, or write
past their outputs. Layer normalisation makes each example a channel, so a short batch
is enough for that.

They take four dimensions only. With five, TensorFlow runs its own kernel, as stock
TFF does.
"""

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder, Replacement
from tffrun.graphs.ir.replacing import integers_for, replace_everywhere

_FORWARD = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
_BACKWARD = ("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3")
# Each format with a depth, and the axis of that depth.
_WITH_DEPTH = {b"NHWC": (b"NDHWC", 1), b"NCHW": (b"NCDHW", 2)}


def normalize_in_five_dimensions(graph: GraphDef) -> GraphDef:
    """Gives the images of each fused batch norm on the host a depth of one."""
    return replace_everywhere(graph, _has_four_dimensions, _with_depth)


def _has_four_dimensions(node: NodeDef) -> bool:
    return (
        node.op in _FORWARD + _BACKWARD
        and node.device in ("", nodes.HOST)
        and nodes.attribute(node, "data_format").s in _WITH_DEPTH
    )


def _with_depth(builder: Builder, node: NodeDef) -> Replacement:
    data_format, axis = _WITH_DEPTH[nodes.attribute(node, "data_format").s]
    dtype, device, inputs = node.attr["T"].type, node.device, nodes.data_inputs(node)
    is_forward = node.op in _FORWARD

    depth = integers_for(builder, node, axis)
    for position in range(1 if is_forward else 2):
        inputs[position] = builder.op(
            "ExpandDims", [inputs[position], depth], T=dtype, device=device
        )
    if node.op in _BACKWARD[:-1]:
        inputs.append(inputs[-1])  # The third reserve space, which only a GPU reads.

    deep = builder.add(node, "deep/")
    deep.op = (_FORWARD if is_forward else _BACKWARD)[-1]  # No other takes a depth.
    deep.input[:] = inputs + nodes.control_inputs(node)
    deep.attr["data_format"].s = data_format
    deep.attr["U"].type = tf.float32.as_datatype_enum
    deep.attr.pop("_output_shapes", None)

    flat = builder.op("Squeeze", [deep.name], T=dtype, device=device)
    builder.graph.node[-1].attr["squeeze_dims"].list.i.append(axis)
    others = (f"{deep.name}:{port}" for port in range(1, len(nodes.outputs(node))))
    return Replacement([flat, *others], deep.name)
