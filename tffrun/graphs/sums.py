"""Recognises a graph that only adds its arguments in pairs, as most merges do."""

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.rewrites import inlining

_ADDITIONS = frozenset({"Add", "AddV2"})
_ALLOWED = _ADDITIONS | {"_Arg", "_Retval", "Identity", "NoOp"}


def addends(graph: GraphDef) -> list[tuple[int, int]] | None:
    """Returns the two arguments that each result is the sum of, if it does no more."""
    graph = inlining.inline_calls(graph)
    if any(node.op not in _ALLOWED for node in nodes.live(graph)):
        return None
    by_name = {node.name: node for node in graph.node}

    def maker(reference: str) -> NodeDef:
        return by_name[nodes.origin(reference, by_name)[0]]

    pairs = []
    for result in nodes.results(graph):
        node = maker(result.input[0])
        inputs = list(map(maker, nodes.data_inputs(node)))
        if node.op not in _ADDITIONS or any(each.op != "_Arg" for each in inputs):
            return None
        pairs.append((inputs[0].attr["index"].i, inputs[1].attr["index"].i))
    return pairs
