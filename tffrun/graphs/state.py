"""What a graph can carry from one call to the next, and how to prevent it."""

from collections.abc import Iterable

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun import errors
from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.library import Library, renamed

# TensorFlow's reserved name for a resource that is made anew each time its op runs,
# and freed with its last handle.
_ANONYMOUS = b"cd2c89b7-88b7-44c8-ad83-06c2a9158347"

_TABLES = {
    "HashTableV2": "AnonymousHashTable",
    "MutableHashTableV2": "AnonymousMutableHashTable",
    "MutableHashTableOfTensorsV2": "AnonymousMutableHashTableOfTensors",
    "MutableDenseHashTableV2": "AnonymousMutableDenseHashTable",
}
_OWN_STATE = ("Var", "ReadVariable", "Assign", "Resource", "Anonymous", "LookupTable")
_CALLBACKS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})


def names_a_resource(node: NodeDef) -> bool:
    return "shared_name" in node.attr


def with_private_resources(graph: GraphDef) -> GraphDef:
    """Gives each call of a traced graph its own variables.

    Any other named resource becomes private to one load of the graph, which
    `outlives_a_call` then reports.
    """
    graph = nodes.copy(graph)
    for node in filter(names_a_resource, nodes.everywhere(graph)):
        node.attr["shared_name"].s = _ANONYMOUS if node.op == "VarHandleOp" else b""
        if "use_node_name_sharing" in node.attr:
            node.attr["use_node_name_sharing"].b = False
    return renamed(graph)


def with_anonymous_tables(graph: GraphDef) -> GraphDef:
    """Gives each call its own tables, so that the graph can stay loaded.

    A dataset that reads such a table cannot be serialised, so must not be returned.
    """
    if not any(n.op in _TABLES for n in nodes.everywhere(graph)):
        return graph
    graph = nodes.copy(graph)
    for node in nodes.everywhere(graph):
        if node.op in _TABLES:
            node.op = _TABLES[node.op]
            known = {attr.name for attr in nodes.op_def(node.op).attr}
            for name in set(node.attr) - known:
                del node.attr[name]
    return renamed(graph)


def outlives_a_call(callers: Iterable[NodeDef], library: Library) -> bool:
    """Whether a loaded kernel of these nodes remembers earlier calls.

    A seeded random op does: it goes on through its sequence. Within the function
    of a dataset op it does not, as `tf.data` loads that afresh for each pass.
    """
    for node in callers:
        if _is_seeded(node) or (names_a_resource(node) and node.op != "VarHandleOp"):
            return True
        if node.op in nodes.CALLS | nodes.LOOPS | nodes.BRANCHES and any(
            outlives_a_call(library[callee.name].node_def, library)
            for callee in nodes.functions_of(node)
        ):
            return True
    return False


def is_self_contained(graph: GraphDef) -> bool:
    """Whether a call touches only its own variables and tables: no file, no log."""

    def keeps_to_itself(node: NodeDef) -> bool:
        if not nodes.is_stateful(node.op):
            return "File" not in node.op
        return (
            node.op in {"Assert", *nodes.CALLS, *nodes.LOOPS, *nodes.BRANCHES}
            or node.op.startswith(_OWN_STATE)
            or is_random(node)
        )

    return all(map(keeps_to_itself, nodes.everywhere(graph)))


def is_random(node: NodeDef) -> bool:
    """Whether `node` draws from a generator of its own."""
    return "seed2" in node.attr


def _is_seeded(node: NodeDef) -> bool:
    return is_random(node) and bool(
        nodes.attribute(node, "seed").i or node.attr["seed2"].i
    )


def refuse_callbacks(graph: GraphDef) -> None:
    """Raises if `graph` calls back into the Python process that traced it."""
    for node in nodes.everywhere(graph):
        if node.op in _CALLBACKS:
            raise errors.Error(
                f"The graph calls Python through the op {node.op} (node "
                f"{node.name!r}), which comes from tf.py_function, tf.numpy_function "
                "or Dataset.from_generator. Python code cannot travel in a graph. "
                "Write that step in TensorFlow ops, or run it first and pass its "
                "results to Dataset.from_tensor_slices."
            )
