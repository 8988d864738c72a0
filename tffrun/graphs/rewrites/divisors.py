"""Divides a donated tensor without first making a divisor of the same size.

TFF's mean broadcasts the total weight to the shape of each tensor, and then divides.
"""

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder, Replacement
from tffrun.graphs.ir.library import Library


def broadcast_after_dividing(graph: GraphDef) -> GraphDef:
    """A quotient that has the shape already is then neither copied nor filled."""
    by_name = {node.name: node for node in graph.node}

    def replace(builder: Builder, node: NodeDef) -> Replacement | None:
        if node.op != "RealDiv":
            return None
        spread = by_name[nodes.split(node.input[1])[0]]
        if spread.op != "BroadcastTo":
            return None
        dtype, index = node.attr["T"].type, nodes.attribute(spread, "Tidx").type
        divisor, shape, *waits = spread.input
        inputs = [node.input[0], divisor, *waits, *node.input[2:]]
        quotient = builder.op("RealDiv", inputs, T=dtype, device=node.device)
        own = builder.op("Shape", [quotient], T=dtype, out_type=index)
        both = builder.op("BroadcastArgs", [own, shape], T=index)
        result = builder.op("BroadcastTo", [quotient, both], T=dtype, Tidx=index)
        return Replacement([result], result)

    library = Library(graph.library.function)
    return library.close(Builder.replacing(graph, library, replace))
