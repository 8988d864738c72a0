"""Sees that a variable or a table is initialised before it is read.

TFF runs all initializers side by side, so on its own runtime one that reads another's
variable may fail. Here it would be worse, since a private variable that has no value
yet reads as an empty tensor.
"""

import collections

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun import errors
from tffrun.graphs.ir import nodes
from tffrun.graphs.rewrites import resources

_READS = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd"})


def waits(graph: GraphDef, initializer: str) -> dict[str, list[str]]:
    """Returns the control inputs that nodes need while `initializer` runs."""
    by_name = {node.name: node for node in graph.node}
    setters = {}
    for setter in _members(initializer, by_name):
        for name, _ in map(nodes.split, nodes.data_inputs(setter)[:1]):
            if resources.names_a_resource(by_name[name]):
                setters[name] = setter.name

    found = collections.defaultdict(list)
    needed = nodes.ancestors(graph, [nodes.split(initializer)[0]])
    for user in (node for node in graph.node if node.name in needed):
        for name, _ in map(nodes.split, nodes.data_inputs(user)):
            first = setters.get(name, user.name)
            if first != user.name and user.name not in nodes.ancestors(graph, [first]):
                found[user.name].append(nodes.control(first))
    return dict(found)


def refuse_variables_never_set(closed: GraphDef) -> None:
    uses = collections.defaultdict(set)
    for node in closed.node:
        for name, _ in map(nodes.split, nodes.data_inputs(node)):
            uses[name].add(node.op)
    for node in closed.node:
        if node.op == "VarHandleOp" and uses[node.name] and uses[node.name] <= _READS:
            raise errors.Error(
                f"The variable {node.name.partition('/')[2]!r} is read, and nothing "
                "gives it a value. Create it with tf.Variable inside the computation."
            )


def _members(group: str, by_name: dict[str, NodeDef]) -> list[NodeDef]:
    """Returns the nodes that a `tf.group`, or a group of groups, stands for."""
    found, pending = {}, [group]
    while pending:
        node = by_name[nodes.split(pending.pop())[0]]
        if node.name not in found:
            found[node.name] = node
            pending += node.input if node.op == "NoOp" else []
    return list(found.values())
