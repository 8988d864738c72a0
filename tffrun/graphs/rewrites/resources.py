"""Keeps variables and tables from being shared by name, as a fresh session does."""

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs import effects
from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.library import renamed

# TensorFlow's reserved name for a resource that is made anew each time its op runs,
# and freed with its last handle.
ANONYMOUS = b"cd2c89b7-88b7-44c8-ad83-06c2a9158347"

_TABLES = {
    "HashTableV2": "AnonymousHashTable",
    "MutableHashTableV2": "AnonymousMutableHashTable",
    "MutableHashTableOfTensorsV2": "AnonymousMutableHashTableOfTensors",
    "MutableDenseHashTableV2": "AnonymousMutableDenseHashTable",
}


def names_a_resource(node: NodeDef) -> bool:
    return "shared_name" in node.attr


def with_private_resources(graph: GraphDef) -> GraphDef:
    """Gives each call its own variables, and each load its own other resources."""
    graph = nodes.copy(graph)
    for node in filter(names_a_resource, nodes.everywhere(graph)):
        node.attr["shared_name"].s = ANONYMOUS if node.op == "VarHandleOp" else b""
        if "use_node_name_sharing" in node.attr:
            node.attr["use_node_name_sharing"].b = False
    return renamed(graph)


def with_anonymous_tables(graph: GraphDef) -> GraphDef:
    """Gives each call its own tables, so that the graph can stay loaded.

    A dataset that reads such a table cannot be serialised, so must not be returned. A
    table of constants is filled only once, since filling it again does nothing.
    """
    if not any(n.op in _TABLES for n in nodes.everywhere(graph)):
        return graph
    graph = nodes.copy(graph)
    constant = _constant_tables(graph)
    for position, node in enumerate(nodes.everywhere(graph)):
        # A function may run many times in a call, and fill the one table each time.
        is_nested = position >= len(graph.node) and node.op.startswith("Mutable")
        if position < len(graph.node) and node.name in constant:
            node.attr[effects.CONSTANT].b = True
        elif node.op in _TABLES and not is_nested:
            nodes.change_op(node, _TABLES[node.op])
    return renamed(graph)


def _constant_tables(graph: GraphDef) -> set[str]:
    """Returns none, unless it is plain what goes into every table."""
    by_name, found = {node.name: node for node in graph.node}, set()
    for position, node in enumerate(nodes.everywhere(graph)):
        if node.op.startswith(("LookupTableImport", "InitializeTable")):
            if position >= len(graph.node):
                return set()
            table, *contents = (
                by_name[nodes.origin(tensor, by_name)[0]]
                for tensor in nodes.data_inputs(node)
            )
            ops = [each.op for each in (table, *contents)]
            if ops != ["HashTableV2", "Const", "Const"] or table.name in found:
                return set()
            found.add(table.name)
    return found
