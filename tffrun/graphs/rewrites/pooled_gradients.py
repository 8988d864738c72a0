"""Speeds up the gradient of a convolution's bias and ReLU, on a CPU.

Max pooling sends each gradient to one pixel, and zeros to the rest. So the ReLU's mask
and the bias's sum can be taken before that, on a quarter of the numbers.
"""

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder, Replacement
from tffrun.graphs.ir.library import Library, rewrite_scopes
from tffrun.graphs.ir.replacing import integers_for


def take_before_unpooling(graph: GraphDef) -> GraphDef:
    """The graph must have its calls inlined, and its identities bypassed."""
    if not any("Conv" in node.op for node in nodes.everywhere(graph)):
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
    if node.op != "BiasAddGrad" or nodes.attribute(node, "data_format").s != b"NHWC":
        return None
    gradient, dtype = node.input[0], node.attr["T"].type
    readers = builder.by_name.values()
    if unpool := _unpooling(builder, gradient):
        gradient = unpool.input[2]
    elif any("BackpropFilter" in n.op and gradient in n.input for n in readers):
        # TensorFlow would fuse the two, and oneDNN then adds one number at a time.
        axis = integers_for(builder, node, 0)
        gradient = builder.op("ExpandDims", [gradient, axis], T=dtype)
    else:
        return None
    total = builder.op(node.op, [gradient, *nodes.control_inputs(node)], T=dtype)
    return Replacement([total], total)


def _unpooling(builder: Builder, tensor: str) -> NodeDef | None:
    node = builder.by_name[nodes.split(tensor)[0]]
    return node if node.op == "MaxPoolGrad" else None
