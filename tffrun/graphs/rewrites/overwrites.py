"""Drops a variable's initial value when it is overwritten before anyone reads it."""

import graphlib

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.library import Library


def drop_overwritten_assignments(graph: GraphDef) -> GraphDef:
    """Drops a variable's first assignment if its next use is another assignment.

    A client's model draws random weights, and then loads the server's.
    """
    if any(node.op == "NextIteration" for node in graph.node):
        return graph  # A TensorFlow 1 loop is a cycle, so its nodes have no order.
    graph = nodes.copy(graph)
    order = _Order(graph)
    readers: dict[str, list[NodeDef]] = {}
    for node in graph.node:
        for reference in nodes.data_inputs(node):
            readers.setdefault(nodes.split(reference)[0], []).append(node)

    for variable in graph.node:
        if variable.op == "VarHandleOp":
            users = sorted(_uses(variable.name, readers), key=order.rank)
            if (
                [user.op for user in users[:2]] == ["AssignVariableOp"] * 2
                and order.precedes(users[0], users[1])
                and all(order.precedes(users[1], user) for user in users[2:])
            ):
                users[0].op = "NoOp"
                users[0].input[:] = nodes.control_inputs(users[0])
                users[0].ClearField("attr")
    return Library(graph.library.function).close(graph)


def _uses(name: str, readers: dict[str, list[NodeDef]]) -> list[NodeDef]:
    """Returns the nodes that read `name`, directly or through identities."""
    found = []
    for reader in readers.get(name, []):
        found += _uses(reader.name, readers) if reader.op == "Identity" else [reader]
    return found


class _Order:
    """Which nodes of a graph are sure to run before which."""

    def __init__(self, graph: GraphDef) -> None:
        inputs = {n.name: [nodes.split(i)[0] for i in n.input] for n in graph.node}
        self._ranks: dict[str, int] = {}
        self._earlier: dict[str, int] = {}  # A bit for each ancestor, by its rank.
        for rank, name in enumerate(graphlib.TopologicalSorter(inputs).static_order()):
            self._ranks[name], self._earlier[name] = rank, 0
            for source in inputs[name]:
                self._earlier[name] |= self._earlier[source] | 1 << self._ranks[source]

    def rank(self, node: NodeDef) -> int:
        return self._ranks[node.name]

    def precedes(self, first: NodeDef, second: NodeDef) -> bool:
        return bool(self._earlier[second.name] >> self.rank(first) & 1)
