"""Puts datasets on the host, and variables and maths on a device.

A resource or a variant cannot move between devices. So the nodes that touch one
form a group, through loops and branches too, and a group goes to the device only
if all of it can.
"""

import dataclasses
from collections.abc import Hashable

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.library import Library, to_graph
from tffrun.graphs.rewrites.kernels import Kernels

_HANDLES = (tf.resource, tf.variant)
_HOST_GROUP = "host"


def place(graph: GraphDef, device: str, kernels: Kernels) -> GraphDef:
    """Gives each node of `graph`, whose calls are inlined, the host or `device`."""
    library = Library(graph.library.function)
    placer = _Placer(library, device, kernels)
    scope = placer.survey(nodes.copy(graph))
    for argument in nodes.arguments(graph):
        if argument.attr["T"].type in _HANDLES:
            placer.join(scope.tensor(argument.name), _HOST_GROUP)
    return library.close(placer.assign(scope))


def is_dataset_op(op: str) -> bool:
    return "Dataset" in op or "Iterator" in op or op.startswith("Dummy")


@dataclasses.dataclass(eq=False)
class _Scope:
    """A graph, and a scope of its own for each function of its loops and branches."""

    graph: GraphDef
    dtypes: dict[str, list[int]]
    children: dict[str, list["_Scope"]] = dataclasses.field(default_factory=dict)

    def tensor(self, reference: str) -> Hashable:
        return self, *nodes.split(reference)

    def dtype(self, reference: str) -> int:
        name, port = nodes.split(reference)
        return self.dtypes[name][port]

    def outputs(self, node: NodeDef) -> list[str]:
        return [f"{node.name}:{port}" for port in range(len(self.dtypes[node.name]))]


class _Placer:
    """Finds the groups, as disjoint sets of nodes and tensors, then places them."""

    def __init__(self, library: Library, device: str, kernels: Kernels) -> None:
        self._library = library
        self._device = device
        self._kernels = kernels
        self._parents: dict[Hashable, Hashable] = {}

    def join(self, first: Hashable, second: Hashable) -> None:
        self._parents[self._root(first)] = self._root(second)

    def _root(self, member: Hashable) -> Hashable:
        while (parent := self._parents.setdefault(member, member)) != member:
            self._parents[member] = member = self._parents.setdefault(parent, parent)
        return member

    def _on_host(self, member: Hashable) -> bool:
        return self._root(member) == self._root(_HOST_GROUP)

    def survey(self, graph: GraphDef) -> _Scope:
        dtypes = {n.name: [out.dtype for out in nodes.outputs(n)] for n in graph.node}
        scope = _Scope(graph, dtypes)
        for node in graph.node:
            if node.op in nodes.LOOPS | nodes.BRANCHES:
                self._survey_control_flow(scope, node)
            elif node.op not in ("_Arg", "_Retval"):
                self._survey_op(scope, node)
        return scope

    def _survey_op(self, scope: _Scope, node: NodeDef) -> None:
        tensors = nodes.data_inputs(node) + scope.outputs(node)
        for tensor in tensors:
            if scope.dtype(tensor) in _HANDLES:
                self.join(scope.tensor(tensor), (scope, node.name))
        if (
            node.device == nodes.HOST
            or is_dataset_op(node.op)
            or not self._kernels.can_run(node)
            or not all(self._kernels.can_hold(scope.dtype(t)) for t in tensors)
        ):
            self.join((scope, node.name), _HOST_GROUP)

    def _survey_control_flow(self, scope: _Scope, node: NodeDef) -> None:
        inputs = nodes.data_inputs(node)[0 if node.op in nodes.LOOPS else 1 :]
        outputs = scope.outputs(node)

        def link(outer: list[str], child: _Scope, inner: list[str]) -> None:
            for outside, inside in zip(outer, inner, strict=True):
                if scope.dtype(outside) in _HANDLES:
                    self.join(scope.tensor(outside), child.tensor(inside))

        scope.children[node.name] = []
        for callee in nodes.functions_of(node):
            child = self.survey(to_graph(self._library[callee.name]))
            scope.children[node.name].append(child)
            link(inputs, child, [a.name for a in nodes.arguments(child.graph)])
            if node.op in nodes.BRANCHES or callee == node.attr["body"].func:
                link(outputs, child, [r.input[0] for r in nodes.results(child.graph)])
        if node.op in nodes.LOOPS:
            link(inputs, scope, outputs)

    def assign(self, scope: _Scope) -> GraphDef:
        pinned = {node.name for node in scope.graph.node if node.device == nodes.HOST}
        for node in list(scope.graph.node):
            if node.name in scope.children:
                callees = nodes.functions_of(node)
                for callee, child in zip(
                    callees, scope.children[node.name], strict=True
                ):
                    callee.name = self._library.add(self.assign(child))
                self._assign_control_flow(scope, node, pinned)
            elif node.op not in ("_Arg", "_Retval"):
                on_host = self._on_host((scope, node.name))
                node.device = nodes.HOST if on_host else self._device
        return scope.graph

    def _assign_control_flow(
        self, scope: _Scope, node: NodeDef, pinned: set[str]
    ) -> None:
        def home(tensor: str) -> str:
            stays = (
                nodes.split(tensor)[0] in pinned
                or not self._kernels.can_hold(scope.dtype(tensor))
                or self._on_host(scope.tensor(tensor))
            )
            return nodes.HOST if stays else self._device

        # Loop state lives where its first value was made, whatever the loop's own
        # device. Unless that is the device, it crosses both ways on every step.
        for position, tensor in enumerate(nodes.data_inputs(node)):
            first = scope.graph.node.add(
                name=f"{node.name}/input.{position}",
                op="Identity",
                input=[tensor],
                device=home(tensor),
            )
            first.attr["T"].type = scope.dtype(tensor)
            node.input[position] = first.name
        if node.op in nodes.BRANCHES:
            homes = {home(tensor) for tensor in scope.outputs(node)}
            node.device = nodes.HOST if nodes.HOST in homes else self._device
