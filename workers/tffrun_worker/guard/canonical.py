"""Rids a graph of all that its digest leaves out, so that what runs is what was hashed.

That is the labels that tracing takes from counters, the settings of the driver's host,
and the hints by which a graph could steer TensorFlow or tffrun.
"""

import re
from collections.abc import Iterable, MutableMapping, Sequence

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import library, nodes
from tffrun.graphs.rewrites import resources

INPUT = "tffrun_input"
"""A constant of this name is an input, whose value is the driver's to choose."""

_IS_INPUT = re.compile(rf"(.*/)?{INPUT}(_\d+)?")
_HINTS_KEPT = re.compile(
    r"_(output_shapes|noinline|nospecialize|tf_data_function|XlaMustCompile)"
    r"|_tffrun_(generator|shared_generator|never_repeats)"
)
_DROPPED = {"metadata", "debug_name", "config", "config_proto", "executor_type"}


def is_input(node: NodeDef) -> bool:
    return node.op == "Const" and bool(_IS_INPUT.fullmatch(node.name))


def cleaned(graph: GraphDef) -> GraphDef:
    """Returns the live part, with resources that no other graph can name.

    It uses `graph` up, and may raise anything if that is not well formed.
    """
    graph.DiscardUnknownFields()
    _refuse_namesakes(f.signature.name for f in graph.library.function)
    _refuse_namesakes(node.name for node in graph.node)
    for function in graph.library.function:
        _refuse_namesakes(_names(function))
        for owner in (function, *function.arg_attr.values()):
            _keep(owner.attr, ())
    for node in nodes.everywhere(graph):
        for field, _ in node.ListFields():
            if field.name not in ("name", "op", "input", "attr"):
                node.ClearField(field.name)
        _keep(node.attr, [name for name in node.attr if not name.startswith("_")])
        for callee in nodes.functions_of(node):
            _keep(callee.attr, ())
        if any(each.name == "shared_name" for each in nodes.op_def(node.op).attr):
            node.attr["shared_name"].s = b""  # Left out, it would be one for all.
        if is_input(node) and "_output_shapes" in node.attr:
            del node.attr["_output_shapes"]
    return resources.with_private_resources(graph)


def numbered(graph: GraphDef) -> GraphDef:
    """Names each node of a cleaned graph after its place. It uses `graph` up."""
    _number(graph.node, {})
    for function in graph.library.function:
        signature = function.signature
        names = {each.name: f"a{at}" for at, each in enumerate(signature.input_arg)}
        _number(function.node_def, names)
        results = [function.ret[each.name] for each in signature.output_arg]
        waits = sorted({names[name] for name in function.control_ret.values()})
        function.ret.clear()
        function.control_ret.clear()
        for argument in signature.input_arg:
            argument.name = names[argument.name]
        for at, result in enumerate(signature.output_arg):
            result.name = f"r{at}"
            function.ret[result.name] = _renamed(results[at], names)
        signature.control_output[:] = [f"c{at}" for at in range(len(waits))]
        function.control_ret.update(zip(signature.control_output, waits, strict=True))
    return library.renamed(graph)


def _number(scope: Sequence[NodeDef], names: dict[str, str]) -> None:
    for at, node in enumerate(scope):
        number = f"n{at}/{INPUT}" if is_input(node) else f"n{at}"
        names[node.name] = nodes.EFFECTS if node.name == nodes.EFFECTS else number
    for node in scope:
        data = [_renamed(each, names) for each in nodes.data_inputs(node)]
        waits = {"^" + names[each[1:]] for each in nodes.control_inputs(node)}
        node.name, node.input[:] = names[node.name], data + sorted(waits)


def _renamed(reference: str, names: dict[str, str]) -> str:
    name, colon, output = reference.partition(":")
    return names[name] + colon + output


def _keep(attributes: MutableMapping[str, AttrValue], own: Sequence[str]) -> None:
    for name in list(attributes):
        if name in _DROPPED or not (name in own or _HINTS_KEPT.fullmatch(name)):
            del attributes[name]


def _names(function: FunctionDef) -> list[str]:
    return [each.name for each in (*function.signature.input_arg, *function.node_def)]


def _refuse_namesakes(names: Iterable[str]) -> None:
    found = list(names)
    if len(set(found)) < len(found) or any(
        ":" in name or "^" in name for name in found
    ):
        raise ValueError("Its names are ambiguous.")
