"""Keeps the step of a `ReduceDataset` on the host, unless it has been placed.

Other functions run where their caller does. A reduce's goes to the process's first
GPU, whichever device the rest of the graph is on.
"""

from collections.abc import Iterable

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.library import Library


def pin_unplaced_steps(graph: GraphDef) -> GraphDef:
    """Gives the host to each node of a reduce's step that has no device."""
    if not any(node.op == "ReduceDataset" for node in nodes.everywhere(graph)):
        return graph
    library = Library(graph.library.function)

    pinned = GraphDef(node=graph.node)
    _pin(pinned.node, library, in_step=False)
    return library.close(pinned)


def _pin(callers: Iterable[NodeDef], library: Library, *, in_step: bool) -> None:
    for node in callers:
        if in_step and not node.device:
            node.device = nodes.HOST
        pins = node.op == "ReduceDataset" or (in_step and node.device == nodes.HOST)
        for callee in nodes.functions_of(node):
            function = FunctionDef()
            function.CopyFrom(library[callee.name])
            _pin(function.node_def, library, in_step=pins)
            callee.name = library.insert(function)
