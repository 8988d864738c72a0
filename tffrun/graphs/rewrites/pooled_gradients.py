"""Speeds up the gradient of a convolution's bias and ReLU, on a CPU.

Max pooling sends each gradient to one pixel, and zeros to the rest. So the ReLU's mask
and the bias's sum can be taken before that, on a quarter of the numbers.
"""

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder, Replacement
from tffrun.graphs.ir.library import Library, rewrite_scopes


def take_before_unpooling(graph: GraphDef) -> GraphDef:
    """The graph must have its calls inlined, and its identities bypassed."""
    if not any(node.op == "MaxPoolGrad" for node in nodes.everywhere(graph)):
        return graph
    return rewrite_scopes(graph, _rewrite)


def _rewrite(scope: GraphDef, library: Library) -> GraphDef:
    return Builder.replacing(Builder.replacing(scope, library, _mask), library, _sum)


def _mask(builder: Builder, node: NodeDef) -> Replacement | None:
    """The pixel that gets a gradient has the pooled value, and so the same mask."""
    if node.op != "ReluGrad" or not (unpool := _unpooling(builder, node.input[0])):
        return None
    image, pooled, gradient = nodes.data_inputs(unpool)
    pool = builder.by_name[nodes.split(pooled)[0]]
    pools = pool.op == "MaxPool" and nodes.split(pool.input[0]) == nodes.split(image)
    if not pools or nodes.split(node.input[1]) != nodes.split(image):
        return None
    inputs = [gradient, pooled, *nodes.control_inputs(node)]
    moved = builder.add(unpool, f"{node.name}/")
    moved.input[2] = builder.op("ReluGrad", inputs, T=node.attr["T"].type)
    return Replacement([moved.name], moved.name)


def _sum(builder: Builder, node: NodeDef) -> Replacement | None:
    if node.op != "BiasAddGrad" or not _is_channels_last(node):
        return None
    if not (unpool := _unpooling(builder, node.input[0])):
        return None
    inputs = [unpool.input[2], *nodes.control_inputs(node)]
    total = builder.op(node.op, inputs, T=node.attr["T"].type)
    return Replacement([total], total)


def _unpooling(builder: Builder, tensor: str) -> NodeDef | None:
    node = builder.by_name[nodes.split(tensor)[0]]
    is_channels_last = node.op == "MaxPoolGrad" and _is_channels_last(node)
    return node if is_channels_last else None


def _is_channels_last(node: NodeDef) -> bool:
    return nodes.attribute(node, "data_format").s == b"NHWC"
