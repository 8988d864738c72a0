"""Puts datasets on the host, and variables and maths on a device.

A resource or a variant cannot move between devices. So the nodes that touch one
form a group, through loops and branches too, and a group goes to the device only
if all of it can.

Other values form groups too, as identities, loops and branches hand them on. One
stays on the host if it is a loop's int32 state, or belongs to a node that is pinned.
"""

import collections
import dataclasses
from collections.abc import Hashable, Iterable

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.library import Library, to_graph
from tffrun.graphs.rewrites import control_flow, host_steps, inlining
from tffrun.graphs.rewrites.kernels import Kernels

_HANDLES = (tf.resource, tf.variant)
_BOOKKEEPING = (tf.int32, tf.bool)
_HOST_GROUP = "host"


def place(graph: GraphDef, device: str, kernels: Kernels) -> GraphDef:
    """Gives each node of `graph`, whose calls are inlined, the host or `device`.

    A node that has the host already keeps it.
    """
    if any(node.op == "VariableV2" for node in graph.node):
        # A device would get its copy of a TensorFlow 1 variable at once, even for a
        # node that waits for the variable to change.
        return _all_on_host(graph)
    library = Library(graph.library.function)
    placer = _Placer(library, device, kernels)
    scope = placer.survey(nodes.copy(graph))
    for argument in nodes.arguments(graph):
        if argument.attr["T"].type in _HANDLES:
            placer.join(scope.tensor(argument.name), _HOST_GROUP)
    return host_steps.pin_unplaced_steps(library.close(placer.assign(scope)))


def _all_on_host(graph: GraphDef) -> GraphDef:
    graph = nodes.copy(graph)
    for node in graph.node:
        if node.op not in ("_Arg", "_Retval"):
            node.device = nodes.HOST
    return host_steps.pin_unplaced_steps(graph)


def is_dataset_op(op: str) -> bool:
    return "Dataset" in op or "Iterator" in op or op.startswith("Dummy")


@dataclasses.dataclass(eq=False)
class _Scope:
    """A graph, and a scope of its own for each function that it repeats or picks."""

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

    def tensors(self, node: NodeDef) -> list[str]:
        return nodes.data_inputs(node) + self.outputs(node)

    def arguments(self) -> list[str]:
        return [node.name for node in nodes.arguments(self.graph)]

    def results(self) -> list[str]:
        return [node.input[0] for node in nodes.results(self.graph)]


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

    def _keep_on_host(self, scope: _Scope, tensors: Iterable[str]) -> None:
        for tensor in tensors:
            self.join(scope.tensor(tensor), _HOST_GROUP)

    def survey(self, graph: GraphDef) -> _Scope:
        dtypes = {n.name: [out.dtype for out in nodes.outputs(n)] for n in graph.node}
        scope = _Scope(graph, dtypes)
        for node in graph.node:
            if node.op in nodes.LOOPS | nodes.BRANCHES:
                self._survey_control_flow(scope, node)
            elif node.op == "ReduceDataset":
                self._survey_reduce(scope, node)
            elif node.op not in ("_Arg", "_Retval"):
                self._survey_op(scope, node)
        return scope

    def _survey_op(self, scope: _Scope, node: NodeDef) -> None:
        tensors, is_pinned = scope.tensors(node), node.device == nodes.HOST
        can_hold = all(self._kernels.can_hold(scope.dtype(t)) for t in tensors)
        for tensor in tensors:
            dtype = tf.as_dtype(scope.dtype(tensor))
            # A pinned node may read a weight, which must not follow it to the host.
            shares_home = dtype.is_integer if is_pinned else node.op == "Identity"
            if dtype in _HANDLES or shares_home:
                self.join(scope.tensor(tensor), (scope, node.name))
        if is_pinned:
            self._keep_on_host(scope, scope.outputs(node))
        if (
            is_pinned
            or is_dataset_op(node.op)
            or _has_int32_list(node)
            or not (can_hold and self._kernels.can_run(node))
        ):
            self.join((scope, node.name), _HOST_GROUP)

    def _survey_control_flow(self, scope: _Scope, node: NodeDef) -> None:
        inputs = nodes.data_inputs(node)[0 if node.op in nodes.LOOPS else 1 :]
        outputs = scope.outputs(node)

        def link(outer: list[str], child: _Scope, inner: list[str]) -> None:
            for outside, inside in zip(outer, inner, strict=True):
                self.join(scope.tensor(outside), child.tensor(inside))

        scope.children[node.name] = []
        for callee in nodes.functions_of(node):
            child = self.survey(to_graph(self._library[callee.name]))
            scope.children[node.name].append(child)
            link(inputs, child, child.arguments())
            if node.op in nodes.BRANCHES or callee == node.attr["body"].func:
                link(outputs, child, child.results())
        if node.op in nodes.LOOPS:
            link(inputs, scope, outputs)
            self._keep_on_host(scope, (t for t in inputs if scope.dtype(t) == tf.int32))

    def _survey_reduce(self, scope: _Scope, node: NodeDef) -> None:
        """A reduce runs on the host, but its step may use variables on the device."""
        step = self._library.close(to_graph(self._library[node.attr["f"].func.name]))
        step = control_flow.lowered(inlining.inline_calls(step))
        self._library.include(step.library.function)
        child = self.survey(GraphDef(node=step.node))
        scope.children[node.name] = [child]

        inputs, arguments = nodes.data_inputs(node), child.arguments()
        for _ in node.attr["Targuments"].list.type:
            outside, inside = inputs.pop(), arguments.pop()
            if scope.dtype(outside) in _HANDLES:
                self.join(scope.tensor(outside), child.tensor(inside))
            if scope.dtype(outside) == tf.variant:
                self._keep_on_host(scope, [outside])
        for where, tensors in [
            (scope, inputs + scope.outputs(node)),
            (child, arguments + child.results()),
        ]:
            self._keep_on_host(
                where, (t for t in tensors if where.dtype(t) in _HANDLES)
            )
        self.join((scope, node.name), _HOST_GROUP)

    def assign(self, scope: _Scope) -> GraphDef:
        on_host = self._nodes_on_host(scope)
        for node in list(scope.graph.node):
            children = scope.children.get(node.name, [])
            flags = {"_tf_data_function": True} if node.op == "ReduceDataset" else {}
            for callee, child in zip(nodes.functions_of(node), children, strict=False):
                callee.name = self._library.add(self.assign(child), **flags)
            if node.op in nodes.LOOPS | nodes.BRANCHES:
                self._assign_control_flow(scope, node, on_host)
            elif node.op not in ("_Arg", "_Retval"):
                node.device = nodes.HOST if node.name in on_host else self._device
        return scope.graph

    def _nodes_on_host(self, scope: _Scope) -> set[str]:
        """Returns those in the host's group, and the bookkeeping that follows them.

        A loop's test, for one, would otherwise go to the device and come back.
        """
        graph = scope.graph
        found = {node.name for node in graph.node if self._on_host((scope, node.name))}
        if any(node.op in nodes.SWITCHES for node in graph.node):
            return found  # TensorFlow 1's loops must not be split where they turn.
        constants = {node.name for node in graph.node if node.op == "Const"}
        readers = collections.defaultdict(list)
        for node in graph.node:
            for tensor in nodes.data_inputs(node):
                readers[nodes.split(tensor)[0]].append(node)

        def follows(node: NodeDef) -> bool:
            if node.name in found or node.name in scope.children:
                return False
            if any(scope.dtype(t) not in _BOOKKEEPING for t in scope.tensors(node)):
                return False
            sources = {
                tensor: name
                for tensor in nodes.data_inputs(node)
                if (name := nodes.split(tensor)[0]) not in constants
            }
            return bool(sources) and all(
                name in found or self._on_host(scope.tensor(tensor))
                for tensor, name in sources.items()
            )

        pending = list(graph.node)
        while pending:
            if follows(node := pending.pop()):
                found.add(node.name)
                pending += readers[node.name]
        return found | {
            name
            for name in constants
            if self._on_host(scope.tensor(name))
            or (readers[name] and all(node.name in found for node in readers[name]))
        }

    def _assign_control_flow(
        self, scope: _Scope, node: NodeDef, on_host: set[str]
    ) -> None:
        def stays(tensor: str) -> bool:
            can_hold = self._kernels.can_hold(scope.dtype(tensor))
            return not can_hold or self._on_host(scope.tensor(tensor))

        # Loop state lives where its first value was made, whatever the loop's own
        # device. Unless that is the device, it crosses both ways on every step.
        for position, tensor in enumerate(nodes.data_inputs(node)):
            is_choice = node.op in nodes.BRANCHES and position == 0
            is_kept = stays(tensor) or (is_choice and nodes.split(tensor)[0] in on_host)
            first = scope.graph.node.add(
                name=f"{node.name}/input.{position}",
                op="Identity",
                input=[tensor],
                device=nodes.HOST if is_kept else self._device,
            )
            first.attr["T"].type = scope.dtype(tensor)
            node.input[position] = first.name
        if node.op in nodes.BRANCHES:
            # Its results meet on one device. A counter can cross, and a dataset cannot.
            is_bound = any(
                stays(tensor) and not tf.as_dtype(scope.dtype(tensor)).is_integer
                for tensor in scope.outputs(node)
            )
            node.device = nodes.HOST if is_bound else self._device


def _has_int32_list(node: NodeDef) -> bool:
    """A GPU keeps int32 tensors in the host's memory, but a list's in its own."""
    return "element_dtype" in node.attr and node.attr["element_dtype"].type == tf.int32
