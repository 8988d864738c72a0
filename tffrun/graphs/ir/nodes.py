"""Reads the nodes of a graph: their edges, types and functions."""

import collections
import functools
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2, op_def_pb2
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.framework import op_def_registry

from tffrun import errors

HOST = "/device:CPU:0"
EFFECTS = "tffrun/effects"
CONTROL = -1

CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
LOOPS = frozenset({"While", "StatelessWhile"})
BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})

# TensorFlow 1's control flow, which TFF's compiler also makes. A node that waits for
# one of these may run many times, or never.
ENTERS = frozenset({"Enter", "RefEnter"})
SWITCHES = ENTERS | {"Switch", "RefSwitch", "_SwitchN"}


class Output(NamedTuple):
    """One output of a node, as a `FunctionDef` names it."""

    argument: str
    position: int
    dtype: int


def split(reference: str) -> tuple[str, int]:
    """Returns the node and the port that an entry of `NodeDef.input` names."""
    if reference.startswith("^"):
        return reference[1:], CONTROL
    name, _, port = reference.partition(":")
    return name, int(port or 0)


def control(reference: str) -> str:
    """Returns the input that waits for the node of `reference`."""
    return "^" + split(reference)[0]


def data_inputs(node: NodeDef) -> list[str]:
    return [name for name in node.input if not name.startswith("^")]


def control_inputs(node: NodeDef) -> list[str]:
    return [name for name in node.input if name.startswith("^")]


@functools.cache
def op_def(op: str) -> op_def_pb2.OpDef:
    definition = op_def_registry.get(op)
    if definition is None:
        raise errors.Error(
            f"TensorFlow {tf.__version__} has no op named {op!r}. If it is from a "
            "custom op library, which workers do not load, express it in "
            "TensorFlow's own ops."
        )
    return definition


@functools.cache
def is_stateful(op: str) -> bool:
    """Whether TensorFlow keeps the op in order. What it does is for `effects`."""
    return op not in ("_Arg", "_Retval") and op_def(op).is_stateful


def attribute(node: NodeDef, name: str) -> attr_value_pb2.AttrValue:
    """Returns an attribute of `node`, or the op's default for it."""
    if name in node.attr:
        return node.attr[name]
    return next(a.default_value for a in op_def(node.op).attr if a.name == name)


def outputs(node: NodeDef) -> list[Output]:
    found: list[Output] = []
    for argument in op_def(node.op).output_arg:
        if argument.type_list_attr:
            dtypes = list(attribute(node, argument.type_list_attr).list.type)
        else:
            dtypes = [argument.type or attribute(node, argument.type_attr).type]
            if argument.number_attr:
                dtypes *= attribute(node, argument.number_attr).i
        found += (Output(argument.name, *entry) for entry in enumerate(dtypes))
    return found


def functions_of(node: NodeDef) -> Iterator[attr_value_pb2.NameAttrList]:
    """Yields the attributes by which `node` names functions, ready to be edited."""
    for name in function_attributes(node.op):
        if name in node.attr:
            value = node.attr[name]
            yield from [value.func] if value.HasField("func") else value.list.func


@functools.cache
def function_attributes(op: str) -> tuple[str, ...]:
    return tuple(a.name for a in op_def(op).attr if "func" in a.type)


def arguments(graph: GraphDef) -> list[NodeDef]:
    return _in_order(graph, "_Arg")


def results(graph: GraphDef) -> list[NodeDef]:
    return _in_order(graph, "_Retval")


def shape_of(argument: NodeDef) -> tuple[int | None, ...] | None:
    """Returns what is known of an argument's shape, with None for the rest."""
    if "_output_shapes" not in argument.attr:
        return None
    shape = tf.TensorShape(argument.attr["_output_shapes"].list.shape[0])
    return None if shape.rank is None else tuple(shape.as_list())


def source(graph: GraphDef, position: int) -> tuple[str, int]:
    """Returns the node and the port that a result is, past any identities."""
    return origin(results(graph)[position].input[0], {n.name: n for n in graph.node})


def changed_positions(body: GraphDef) -> list[int]:
    """Returns where a loop's body gives something other than what it was given."""
    by_name = {node.name: node for node in body.node}
    pairs = zip(arguments(body), results(body), strict=False)
    return [
        position
        for position, (argument, result) in enumerate(pairs)
        if origin(result.input[0], by_name) != (argument.name, 0)
    ]


def origin(reference: str, by_name: Mapping[str, NodeDef]) -> tuple[str, int]:
    """Returns the node and the port that a tensor is, past any identities."""
    name, port = split(reference)
    if by_name[name].op == "Identity":
        return origin(by_name[name].input[0], by_name)
    return name, port


def _in_order(graph: GraphDef, op: str) -> list[NodeDef]:
    found = [node for node in graph.node if node.op == op]
    return sorted(found, key=lambda node: node.attr["index"].i)


def everywhere(graph: GraphDef) -> Iterator[NodeDef]:
    """Yields the nodes of `graph` and of every function in its library."""
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def ancestors(graph: GraphDef, names: Iterable[str]) -> set[str]:
    """Returns `names`, and the names of all the nodes that they wait for."""
    inputs = {node.name: node.input for node in graph.node}
    found, pending = set(), list(names)
    while pending:
        name = pending.pop()
        if name not in found:
            found.add(name)
            pending += (split(reference)[0] for reference in inputs[name])
    return found


def downstream(graph: GraphDef, ops: Set[str]) -> set[str]:
    """Returns the names of the nodes that wait for any node with one of `ops`."""
    pending = [node.name for node in graph.node if node.op in ops]
    readers = collections.defaultdict(list)
    for node in graph.node if pending else ():
        for reference in node.input:
            readers[split(reference)[0]].append(node.name)
    found: set[str] = set()
    while pending:
        new = set(readers[pending.pop()]) - found
        found |= new
        pending += new
    return found


def first_effects(graph: GraphDef) -> set[str]:
    """Returns nodes to hold back, in order to hold back every effect of `graph`.

    Nothing in a TensorFlow 1 loop may wait for a node outside, but its entry may.
    """
    effects = {n.name for n in graph.node if n.op in ENTERS or is_stateful(n.op)}
    return effects - downstream(graph, ENTERS)


def live(graph: GraphDef) -> list[NodeDef]:
    """Returns the arguments, and the nodes that a result or an effect needs."""
    needed = ancestors(
        graph,
        (
            node.name
            for node in graph.node
            if node.op in ("_Arg", "_Retval") or node.name == EFFECTS
        ),
    )
    return [node for node in graph.node if node.name in needed]


def consumers(graph: GraphDef, name: str) -> list[NodeDef]:
    """Returns the nodes that read an output of node `name`, once for each read."""
    return [
        node
        for node in graph.node
        for reference in data_inputs(node)
        if split(reference)[0] == name
    ]


def copy(graph: GraphDef) -> GraphDef:
    duplicate = GraphDef()
    duplicate.CopyFrom(graph)
    return duplicate


def makes_dataset(node: NodeDef) -> bool:
    """Whether `node` describes a dataset, whose functions run when it is read."""
    return "Dataset" in node.op and [
        output.type for output in op_def(node.op).output_arg
    ] == [tf.variant]


def returned_datasets(graph: GraphDef) -> set[str]:
    """Returns the names of the nodes whose variants flow into the results."""
    by_name = {node.name: node for node in graph.node}
    found, pending = set(), results(graph)
    while pending:
        for name, port in map(split, data_inputs(pending.pop())):
            if name not in found and outputs(by_name[name])[port].dtype == tf.variant:
                found.add(name)
                pending.append(by_name[name])
    return found


def scalar(reference: str, by_name: Mapping[str, NodeDef]) -> Any:
    """Returns the value of a constant scalar in a graph or a function, or else None."""
    node = by_name.get(reference.partition(":")[0])
    while node is not None and node.op == "Identity":
        node = by_name.get(node.input[0].partition(":")[0])
    if node is None or node.op != "Const" or node.attr["value"].tensor.tensor_shape.dim:
        return None
    return tf.make_ndarray(node.attr["value"].tensor).item()


def change_op(node: NodeDef, op: str, **sources: str) -> None:
    """Keeps the attributes that `op` has. `sources` name those it calls otherwise."""
    before = NodeDef(op=node.op, attr=node.attr)
    known = {each.name for each in op_def(node.op).attr}
    node.op = op
    node.ClearField("attr")
    for name in (each.name for each in op_def(op).attr):
        source = sources[name] if sources.get(name) in known else name
        if source in known:
            node.attr[name].CopyFrom(attribute(before, source))
