"""Builds closed graphs, node by node and out of other graphs."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.library import Library

Shape = Sequence[int | None] | None


@dataclasses.dataclass(frozen=True)
class Replacement:
    """The tensors that stand in for a node's outputs, and the node to wait for."""

    outputs: Sequence[str]
    done: str


class Builder:
    """A graph under construction. Tensors are named as in `NodeDef.input`."""

    def __init__(self, library: Library | None = None) -> None:
        self.library = library or Library()
        self.graph = GraphDef()
        self.by_name: dict[str, NodeDef] = {}
        self._reserved: set[str] = set()
        self._numbers = itertools.count()
        self._positions = itertools.count()

    def add(self, original: NodeDef, prefix: str = "") -> NodeDef:
        """Adds a copy of a node under `prefix`, and returns it to be edited."""
        node = self.graph.node.add()
        node.CopyFrom(original)
        node.name = prefix + original.name
        if node.op in nodes.ENTERS:
            node.attr["frame_name"].s = prefix.encode() + node.attr["frame_name"].s
        self.by_name[node.name] = node
        return node

    def op(
        self, op: str, inputs: Iterable[str] = (), *, device: str = "", **attrs: Any
    ) -> str:
        """Adds a node, and returns its name, which also names its first output."""
        node = self.add(NodeDef(name=self._name(op), op=op, device=device))
        node.input.extend(inputs)
        for definition in nodes.op_def(op).attr:
            if definition.name in attrs:
                value = attrs.pop(definition.name)
                node.attr[definition.name].CopyFrom(_encode(definition.type, value))
            elif definition.HasField("default_value"):
                node.attr[definition.name].CopyFrom(definition.default_value)
        for name, flag in attrs.items():
            node.attr[name].b = flag
        return node.name

    def constant(self, value: Any, dtype: tf.DType | int, *, device: str = "") -> str:
        tensor = tf.make_tensor_proto(value, tf.as_dtype(dtype))
        return self.op("Const", value=tensor, dtype=dtype, device=device)

    def argument(self, dtype: tf.DType | int, shape: Shape = None) -> str:
        name = self.op("_Arg", T=dtype, index=next(self._positions))
        if shape is not None:
            shapes = _encode("list(shape)", [shape])
            self.by_name[name].attr["_output_shapes"].CopyFrom(shapes)
        return name

    def add_argument(self, dtype: tf.DType | int, index: int | None = None) -> str:
        """Gives a graph that is being edited a new argument, by default its last."""
        arguments = nodes.arguments(self.graph)
        index = len(arguments) if index is None else index
        for later in arguments[index:]:
            later.attr["index"].i += 1
        return self.op("_Arg", T=dtype, index=index)

    def add_result(self, tensor: str) -> None:
        index = len(nodes.results(self.graph))
        self.op("_Retval", [tensor], T=self.dtype(tensor), index=index)

    def dtype(self, tensor: str) -> int:
        name, port = nodes.split(tensor)
        return nodes.outputs(self.by_name[name])[port].dtype

    def after(self, tensor: str, waits: Iterable[str], *, device: str = "") -> str:
        """Returns a copy of `tensor` that is ready once the nodes `waits` have run."""
        inputs = [tensor, *map(nodes.control, waits)]
        return self.op("Identity", inputs, T=self.dtype(tensor), device=device)

    def inline(
        self, callee: GraphDef, inputs: Sequence[str], waits: Sequence[str] = ()
    ) -> Replacement:
        """Copies in a closed graph, to run as a call of it would.

        Its effects start when all `inputs` and `waits` are ready, and its outputs
        wait for its effects.
        """
        self.library.include(callee.library.function)
        prefix = self._name("call") + "/"
        waits = [nodes.control(name) for name in waits]
        start = self.op("NoOp", dict.fromkeys([*map(nodes.control, inputs), *waits]))
        bound = {}
        for node, tensor in zip(nodes.arguments(callee), inputs, strict=True):
            dtype = node.attr["T"].type
            bound[node.name] = (
                self.op("Identity", [tensor, *waits], T=dtype) if waits else tensor
            )

        def rename(reference: str) -> str:
            name, port = nodes.split(reference)
            if port == nodes.CONTROL:
                return nodes.control(bound.get(name, prefix + name))
            return bound.get(name, prefix + reference)

        effects, first = list(waits), nodes.first_effects(callee)
        conditional = nodes.downstream(callee, nodes.SWITCHES)
        for original in nodes.live(callee):
            if original.op in ("_Arg", "_Retval"):
                continue
            node = self.add(original, prefix)
            node.input[:] = map(rename, original.input)
            if original.name in first:
                node.input.append(nodes.control(start))
            if (original.name == nodes.EFFECTS and original.input) or (
                nodes.is_stateful(node.op) and original.name not in conditional
            ):
                effects.append(nodes.control(node.name))

        done = self.op("NoOp", effects)
        gate = [nodes.control(done)] if effects else []
        outputs = [
            self.op("Identity", [rename(node.input[0]), *gate], T=node.attr["T"].type)
            for node in nodes.results(callee)
        ]
        return Replacement(outputs, done)

    def finish(self, outputs: Iterable[str], effects: Iterable[str] = ()) -> GraphDef:
        """Returns the closed graph, with the functions that it calls."""
        for index, tensor in enumerate(outputs):
            self.op("_Retval", [tensor], T=self.dtype(tensor), index=index)
        waits = map(nodes.control, effects)
        self.graph.node.add(name=nodes.EFFECTS, op="NoOp", input=waits)
        return self.library.close(self.graph)

    @classmethod
    def editing(cls, graph: GraphDef, library: Library) -> "Builder":
        """Returns a builder that starts with a copy of the nodes of `graph`."""
        builder = cls(library)
        builder._reserved.update(node.name.partition("/")[0] for node in graph.node)
        for node in graph.node:
            builder.add(node)
        return builder

    @classmethod
    def replacing(
        cls,
        graph: GraphDef,
        library: Library,
        replace: Callable[["Builder", NodeDef], Replacement | None],
    ) -> GraphDef:
        """Returns `graph` with each node kept, or swapped for what `replace` builds."""
        builder = cls(library)
        builder.by_name.update((node.name, node) for node in graph.node)
        builder._reserved.update(node.name.partition("/")[0] for node in graph.node)
        replaced = {}
        for node in graph.node:
            if (replacement := replace(builder, node)) is None:
                builder.add(node)
            else:
                replaced[node.name] = replacement

        def redirect(reference: str) -> str:
            name, port = nodes.split(reference)
            if name not in replaced:
                return reference
            if port == nodes.CONTROL:
                return nodes.control(replaced[name].done)
            return replaced[name].outputs[port]

        if replaced:
            for node in builder.graph.node:
                node.input[:] = map(redirect, list(node.input))
        return builder.graph

    def _name(self, stem: str) -> str:
        while True:
            name = f"{stem.lstrip('_')}.{next(self._numbers)}"
            if name not in self._reserved:
                return name


def _encode(kind: str, value: Any) -> AttrValue:
    match kind:
        case "type":
            return AttrValue(type=tf.as_dtype(value).as_datatype_enum)
        case "list(type)":
            dtypes = [tf.as_dtype(dtype).as_datatype_enum for dtype in value]
            return AttrValue(list={"type": dtypes})
        case "list(shape)":
            shapes = [tf.TensorShape(shape).as_proto() for shape in value]
            return AttrValue(list={"shape": shapes})
        case "shape":
            return AttrValue(shape=tf.TensorShape(value).as_proto())
        case "func":
            return AttrValue(func={"name": value})
        case "string":
            return AttrValue(s=value)
        case "int":
            return AttrValue(i=value)
        case "bool":
            return AttrValue(b=value)
        case "tensor":
            return AttrValue(tensor=value)
    raise NotImplementedError(f"An attribute of type {kind}.")
