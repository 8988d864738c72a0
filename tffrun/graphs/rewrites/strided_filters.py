"""Keeps the gradient of a strided 1x1 filter away from a heap overflow in oneDNN.

Where the strides divide the image's height and width, oneDNN gathers the pixels that
such a filter reads into a scratch buffer. It sizes that by the channels, but for the
filter's gradient steps through it by the vector width. With fewer channels than that,
a thread writes past the buffer, or over another thread's part of it.

The filter never reads the last row of such an image. Without that row the stride does
not divide, and oneDNN uses the kernel that it has for all other sizes.
"""

import functools

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder, Replacement
from tffrun.graphs.ir.replacing import integers_for, replace_everywhere

_GRADIENTS = ("Conv2DBackpropFilter", "DepthwiseConv2dNativeBackpropFilter")
# A filter is safe with this height, width or number of input channels. oneDNN's widest
# vector holds 16 channels. The number of output channels does not matter.
_SAFE_FROM = [2, 2, 16, tf.int32.max]


def crop_unread_edges(graph: GraphDef) -> GraphDef:
    """Drops that row, or column, from each such gradient on the host.

    A graph need not say what size its filters are, so the choice is made as it runs.
    Every other image passes through without a copy.
    """
    return replace_everywhere(graph, _may_overflow, _cropped)


def _may_overflow(node: NodeDef) -> bool:
    return (
        node.op in _GRADIENTS
        and node.device in ("", nodes.HOST)
        and not any(nodes.attribute(node, "explicit_paddings").list.i)
        and max(node.attr["strides"].list.i) > 1
    )


def _cropped(builder: Builder, node: NodeDef) -> Replacement:
    images, filter_shape, _ = nodes.data_inputs(node)
    dtype, strides = node.attr["T"].type, list(node.attr["strides"].list.i)
    axis = next(axis for axis, stride in enumerate(strides) if stride > 1)
    op = functools.partial(builder.op, device=node.device, T=tf.int32)
    integers = functools.partial(integers_for, builder, node)

    shape, zero = op("Shape", [images], T=dtype), integers(0)
    # On each axis, `excess` is 0 if the filter is small and the stride divides it.
    excess = op("Sum", [op("FloorDiv", [filter_shape, integers(_SAFE_FROM)]), zero])
    excess = op("AddV2", [excess, op("FloorMod", [shape, integers(strides)])])
    edge = integers([int(each == axis) for each in range(len(strides))])
    # An empty axis gets a size of -1, which stands for all of it.
    shorter = op("Sub", [shape, edge])
    size = op("SelectV2", [op("Equal", [excess, zero]), shorter, shape])
    origin = integers([0] * len(strides))

    gradient = builder.add(node, "cropped/")
    gradient.input[0] = op("Slice", [images, origin, size], T=dtype, Index=tf.int32)
    return Replacement([gradient.name], gradient.name)
