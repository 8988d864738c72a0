"""The digest by which a site approves a computation.

It covers each graph that a pass or its records' preprocessing runs, and how they are
wired. Of an input, which the driver chooses, it covers only the dtype and the rank.
"""

import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.library import Library
from tffrun.records.selection import Selection
from tffrun.transport import passes
from tffrun.transport import protocol_pb2 as pb
from tffrun_worker.guard import canonical


def of_json(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def of_question(selection: str, question: str, is_comparison: bool) -> str:
    """Of a private survey it covers the unit. The noise is an input, and is charged."""
    content = json.loads(question) if selection and question else {}
    if privacy := content.get("privacy"):
        content["privacy"] = privacy["by_client"]
    return of_json([selection and _without_noise(selection), content, is_comparison])


def of_shard(shard: pb.Shard, of_blob: Callable[[pb.BlobRef], str]) -> str:
    """It is the same for any number of clients, if all are given the same kinds."""

    def kind(value: pb.Value) -> Any:
        if value.HasField("tensor"):
            return value.tensor.dtype, len(value.tensor.shape)
        if value.HasField("resident"):
            resident = value.resident
            transforms = list(map(of_blob, resident.transforms))
            text = resident.selection and _without_noise(resident.selection)
            return text, transforms, bool(resident.name), resident.is_kept
        return (
            "the client's state" if value.HasField("kept") else "the driver's dataset"
        )

    routines = [(of_blob(r.graph), [*r.inputs]) for r in passes.routines_of(shard)]
    clients = {json.dumps(list(map(kind, each.values))) for each in shard.clients}
    shared = list(map(kind, shard.shared))
    return of_json([routines, shard.num_results, shared, sorted(clients)])


@functools.lru_cache(64)
def _without_noise(selection: str) -> str:
    return str(Selection.parse(selection).without_noise)


def of_graph(graph: GraphDef) -> str:
    """Takes a graph that `canonical.numbered` gave."""
    return of_json(_Describer(graph).of_scope(graph.node, ()))


class _Describer:
    """Describes the scopes of one graph, and each of its functions only once."""

    def __init__(self, graph: GraphDef) -> None:
        self._library = Library(graph.library.function)
        self._known: dict[str, str] = {}

    def of_function(self, name: str) -> str:
        if name in self._known:
            return self._known[name]
        function, signature = self._library[name], OpDef()
        signature.CopyFrom(function.signature)
        signature.name = ""
        self._known[name] = of_json(
            [
                signature.SerializeToString().hex(),
                _attributes(function.attr),
                {at: _attributes(each.attr) for at, each in function.arg_attr.items()},
                dict(function.resource_arg_unique_id),
                dict(function.ret),
                dict(function.control_ret),
                self.of_scope(function.node_def, function.ret.values()),
            ]
        )
        return self._known[name]

    def of_scope(self, scope: Iterable[NodeDef], results: Iterable[str]) -> list[Any]:
        # An assertion's message quotes tensors' names, and stays at the site.
        read = {reference.partition(":")[0] for reference in results}
        for node in scope:
            inputs = nodes.data_inputs(node)[: 1 if node.op == "Assert" else None]
            read.update(reference.partition(":")[0] for reference in inputs)
        return [
            [
                node.name,
                node.op,
                list(node.input),
                _attributes(node.attr, *_left_out(node, node.name in read)),
                _type_of_input(node),
                [
                    (self.of_function(callee.name), _attributes(callee.attr))
                    for callee in nodes.functions_of(node)
                ],
            ]
            for node in scope
        ]


def _left_out(node: NodeDef, is_read: bool) -> tuple[str, ...]:
    is_text = node.op == "Const" and node.attr["dtype"].type == tf.string
    if canonical.is_input(node) or (is_text and not is_read):
        return ("value",)
    return nodes.function_attributes(node.op)


def _type_of_input(node: NodeDef) -> tuple[int, int] | None:
    if not canonical.is_input(node):
        return None
    tensor = node.attr["value"].tensor
    return tensor.dtype, len(tensor.tensor_shape.dim)


def _attributes(attributes: Mapping[str, AttrValue], *left_out: str) -> dict[str, str]:
    """Protobuf's libraries write a map in different orders, so each value is alone."""
    return {
        name: ""
        if name in left_out
        else hashlib.sha256(value.SerializeToString()).hexdigest()
        for name, value in attributes.items()
    }
