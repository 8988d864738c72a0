"""Cuts a client's graph into stages, at its loops over datasets.

A graph may run in any order that its edges allow. So all that a loop waits for runs
before it, and all else after it.
"""

import graphlib
import itertools
from collections.abc import Iterable, Sequence

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun import errors
from tffrun.graphs import effects
from tffrun.graphs.effects import Effect
from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder
from tffrun.graphs.ir.library import Library, to_graph
from tffrun.graphs.rewrites import generators, identities, inlining, loop_state, loops
from tffrun.graphs.staging import iterators, obstacles, scans, variables
from tffrun.graphs.staging.variables import Binding
from tffrun.plan.blob import Blob
from tffrun.plan.stages import Call, Component, Loop, Reading, Repeat, Script, Stage

_TENSORFLOW_1 = nodes.SWITCHES | {"VariableV2"}


class Uncuttable(errors.Error):
    """The message says what is in the way."""


def cut(graph: GraphDef) -> Script:
    """Takes a graph whose draws are stateless, as `pipeline.begin` leaves it."""
    found = effects.of(graph)
    for node in nodes.everywhere(graph):
        if node.op in _TENSORFLOW_1:
            raise Uncuttable(f"It has TensorFlow 1's op {node.op}.")
    # A client may have to run again on TensorFlow, and datasets are read early.
    outside = found.when_called & effects.OUTSIDE
    if outside or found.when_read & effects.OUTSIDE & ~Effect.FILES:
        raise Uncuttable(f"It has the op {_first_outside(graph)}.")
    if any(map(generators.is_shared, graph.library.function)):
        raise Uncuttable("Two calls in it share a seeded generator.")
    if any(result.attr["T"].type == tf.variant for result in nodes.results(graph)):
        raise Uncuttable("It returns a dataset.")
    graph = iterators.iterators_to_reduces(scans.fuse_scans(_tidy(graph)))
    return _Cutter(graph, is_nested=False).script()


def _first_outside(graph: GraphDef) -> str:
    scopes = graph.node, *(function.node_def for function in graph.library.function)
    for scope in scopes:
        by_name = {node.name: node for node in scope}
        for node in scope:
            if effects.of_op(node, by_name) & effects.OUTSIDE:
                return node.op
    raise AssertionError


def _tidy(graph: GraphDef) -> GraphDef:
    graph = identities.bypass_identities(inlining.inline_calls(graph))
    return loop_state.drop_unread_loop_state(graph)


def _with_constants_as_values(graph: GraphDef, library: Library) -> GraphDef:
    """Has a stage make each constant that is a result, or starts a loop's state.

    Other constants are copied into the stages that read them, for XLA to see.
    """
    builder = Builder.editing(graph, library)
    for node in list(builder.graph.node):
        positions: Iterable[int] = [0] if node.op == "_Retval" else []
        if node.op == "ReduceDataset":
            positions = range(1, 1 + len(node.attr["Tstate"].list.type))
        elif node.op in nodes.LOOPS:
            body = to_graph(library[node.attr["body"].func.name])
            positions = nodes.changed_positions(body)
        for at in positions:
            if builder.by_name[nodes.split(node.input[at])[0]].op == "Const":
                node.input[at] = builder.after(node.input[at], [])
    return builder.graph


def _blob(graph: GraphDef) -> Blob:
    return Blob(graph.SerializeToString(deterministic=True))


class _Cutter:
    def __init__(self, graph: GraphDef, *, is_nested: bool) -> None:
        self._library = Library(graph.library.function)
        self._graph = graph = _with_constants_as_values(graph, self._library)
        self._is_nested = is_nested
        self._analysis = effects.Analysis(self._library)
        self._by_name = {node.name: node for node in graph.node}
        self._stages: list[Stage] = []
        self._held: dict[str, str] = {}  # The name of each set variable's value.
        self._numbers = itertools.count()
        inputs = {n.name: [nodes.split(i)[0] for i in n.input] for n in graph.node}
        self._left = {  # The nodes that no stage has yet, in an order that can run.
            name: self._by_name[name]
            for name in graphlib.TopologicalSorter(inputs).static_order()
            if self._by_name[name].op not in ("_Arg", "Const", "VarHandleOp")
        }

    def script(self) -> Script:
        for node in list(self._left.values()):
            found = self._analysis.of_node(node, self._by_name).when_called
            if self._is_nested and found & effects.REMEMBERED:
                raise Uncuttable(f"It repeats the op {node.op}, which holds state.")
            if Effect.READS in found:
                self._calls(self._needed_by([node]) - {node.name})
                del self._left[node.name]
                self._stages.append(self._loop_or_repeat(node))
        results = nodes.results(self._graph)
        self._calls({name for name, n in self._left.items() if n.op != "_Retval"})
        return Script(
            tuple(_name(node.name) for node in nodes.arguments(self._graph)),
            tuple(self._stages),
            tuple(self._value(result.input[0]) for result in results),
        )

    def _needed_by(self, ends: Iterable[NodeDef]) -> set[str]:
        return nodes.ancestors(self._graph, (n.name for n in ends)) & self._left.keys()

    def _origin(self, reference: str) -> Binding:
        """Follows a tensor back through the loops and identities that pass it on."""
        name, port = nodes.split(reference)
        node = self._by_name[name]
        if node.op in ("Const", "VarHandleOp"):
            return Binding(None, node)
        is_handle = nodes.outputs(node)[port].dtype in (tf.resource, tf.variant)
        if node.op == "Identity" and is_handle:
            return self._origin(node.input[0])
        if node.op in nodes.LOOPS and is_handle:
            body = to_graph(self._library[node.attr["body"].func.name])
            if port not in nodes.changed_positions(body):
                return self._origin(node.input[port])
        return Binding(_name(reference))

    def _bound(self, reference: str) -> Binding:
        origin = self._origin(reference)
        if origin.node and origin.is_variable:
            return Binding(self._held.get(origin.node.name), origin.node)
        return origin

    def _bind(self, references: Sequence[str]) -> list[Binding]:
        bindings = list(map(self._bound, references))
        handles = [b.node.name for b in bindings if b.node and b.is_variable]
        if len(set(handles)) < len(handles):
            raise Uncuttable("A function in it is given one variable twice.")
        return bindings

    def _new_values(self, bindings: Iterable[Binding]) -> list[str]:
        """Names the values that these variables hold from now on."""
        names = {b.node.name: f"held {next(self._numbers)}" for b in bindings if b.node}
        self._held |= names
        return list(names.values())

    def _calls(self, names: set[str]) -> None:
        """Adds a call for all up to what XLA cannot do, and one for the rest."""
        found = {
            name: obstacle
            for name, node in self._left.items()
            if name in names and (obstacle := self._obstacle(node))
        }
        for node in map(self._left.__getitem__, found):
            origins = map(self._origin, nodes.data_inputs(node))
            gives = (output.dtype for output in nodes.outputs(node))
            if tf.variant in gives and any(each.is_variable for each in origins):
                raise Uncuttable(
                    f"Its {node.op} takes a variable, which steps may change."
                )
        on_host = self._needed_by(self._left[name] for name in found)
        self._call(on_host, next(iter(found.values()), ""))
        self._call(names - on_host, "")

    def _obstacle(self, node: NodeDef) -> str:
        if node.op == "Identity" and node.attr["T"].type == tf.variant:
            return ""
        for reference in nodes.data_inputs(node):
            name, port = nodes.split(reference)
            is_resource = nodes.outputs(self._by_name[name])[port].dtype == tf.resource
            if is_resource and not self._origin(reference).is_variable:
                return f"the op {node.op} on a table"
        return obstacles.of_node(node, self._library)

    def _call(self, names: set[str], obstacle: str) -> None:
        members = [self._left.pop(name) for name in list(self._left) if name in names]
        if all(member.op == "NoOp" for member in members):
            return
        later = [
            self._origin(reference)
            for node in self._left.values()
            for reference in nodes.data_inputs(node)
        ]
        outputs = list(
            dict.fromkeys(
                b.name for b in later if b.name and nodes.split(b.name)[0] in names
            )
        )
        function, references = self._function(members, outputs)
        bindings, arguments = self._bind(references), nodes.arguments(function)
        needed = {b.node.name for b in later if b.node}
        written = [
            at
            for at, binding in enumerate(bindings)
            if binding.node
            and binding.is_variable
            and binding.node.name in needed
            and variables.is_written(function, arguments[at].name, self._library)
        ]
        takes = [at for at, binding in enumerate(bindings) if binding.name]
        graph = variables.purified(
            function, self._library, bindings, takes, range(len(outputs)), written
        )
        inputs = tuple(bindings[at].name or "" for at in takes)
        outputs += self._new_values(bindings[at] for at in written)
        self._stages.append(Call(_blob(graph), inputs, tuple(outputs), obstacle))

    def _function(
        self, members: Sequence[NodeDef], outputs: Sequence[str]
    ) -> tuple[GraphDef, list[str]]:
        """Returns a graph of these nodes, and the tensors that its arguments are."""
        builder, names = Builder(self._library), {member.name for member in members}
        arguments: dict[str, str] = {}

        def inside(reference: str) -> str:
            name, port = nodes.split(reference)
            if name in names:
                return "^" * (port == nodes.CONTROL) + "in/" + reference.lstrip("^")
            origin = self._origin(reference)
            key = origin.node.name if origin.node else _name(origin.name or "")
            if key not in arguments:
                dtype = nodes.outputs(self._by_name[name])[port].dtype
                arguments[key] = builder.argument(dtype)
            return arguments[key]

        for member in members:
            waits = (w for w in nodes.control_inputs(member) if w[1:] in names)
            kept = [*nodes.data_inputs(member), *waits]
            builder.add(member, "in/").input[:] = map(inside, kept)
        ends = [f"in/{m.name}" for m in members if nodes.is_stateful(m.op)]
        return builder.finish(map(inside, outputs), ends), list(arguments)

    def _loop_or_repeat(self, node: NodeDef) -> Loop | Repeat:
        if node.op == "ReduceDataset":
            return self._loop(node)
        if node.op in nodes.LOOPS:
            return self._repeat(node)
        raise Uncuttable(
            f"It reads a dataset through the op {node.op}, and not in a plain loop "
            "from the first element to the last."
        )

    def _loop(self, reduce: NodeDef) -> Loop:
        step = self._tidy_function(reduce, "f")
        arguments = nodes.arguments(step)
        dtypes = loops.element_dtypes(reduce, self._library)
        dataset, *operands = nodes.data_inputs(reduce)
        first = len(reduce.attr["Tstate"].list.type)
        last = first + len(dtypes)
        bindings = self._bind(operands)
        bindings[first:first] = [Binding("element")] * len(dtypes)

        if tf.variant in dtypes:
            raise Uncuttable("Its dataset's elements are not all plain tensors.")
        for node in step.node:
            if node.op != "_Arg" and (found := obstacles.of_node(node, self._library)):
                raise Uncuttable(f"Its step has {found}.")
        read = [at for at, a in enumerate(arguments) if nodes.consumers(step, a.name)]
        written = self._written(step, bindings)
        components = [at for at in read if first <= at < last]
        fixed = [
            at for at in read if at >= last and at not in written and bindings[at].name
        ]
        takes = [*range(first), *written, *components, *fixed]
        graph = variables.purified(
            step, self._library, bindings, takes, range(first), written
        )
        return Loop(
            _blob(graph),
            self._value(dataset),
            self._reading(reduce),
            dtypes,
            tuple(
                Component(at - first, nodes.shape_of(arguments[at]))
                for at in components
            ),
            (*map(self._value, operands[:first]), *_names(bindings, written)),
            _names(bindings, fixed),
            (
                *(f"{reduce.name}:{port}" for port in range(first)),
                *self._new_values(bindings[at] for at in written),
            ),
        )

    def _repeat(self, loop: NodeDef) -> Repeat:
        test, body = (self._tidy_function(loop, name) for name in ("cond", "body"))
        operands = nodes.data_inputs(loop)
        bindings = self._bind(operands)
        if self._written(test, bindings):
            raise Uncuttable("The condition of a loop in it changes a variable.")
        changed, written = nodes.changed_positions(body), self._written(body, bindings)
        if any(bindings[at].is_variable for at in changed):
            raise Uncuttable("A loop in it swaps one variable for another.")
        fixed = [
            at
            for at, binding in enumerate(bindings)
            if binding.name and at not in changed + written
        ]

        def script(function: GraphDef, *gives: Sequence[int]) -> Script:
            takes = [*changed, *written, *fixed]
            graph = variables.purified(function, self._library, bindings, takes, *gives)
            return _Cutter(_tidy(graph), is_nested=True).script()

        return Repeat(
            script(test, [0], []),
            script(body, changed, written),
            (
                *(self._value(operands[at]) for at in changed),
                *_names(bindings, written),
            ),
            _names(bindings, fixed),
            (
                *(f"{loop.name}:{at}" for at in changed),
                *self._new_values(bindings[at] for at in written),
            ),
        )

    def _tidy_function(self, node: NodeDef, attribute: str) -> GraphDef:
        function = to_graph(self._library[node.attr[attribute].func.name])
        function = _tidy(self._library.close(function))
        self._library.include(function.library.function)
        return function

    def _written(self, function: GraphDef, bindings: Sequence[Binding]) -> list[int]:
        arguments = nodes.arguments(function)
        for binding in bindings:
            if binding.is_variable and not binding.name:
                raise Uncuttable("A loop in it takes a variable that has no value yet.")
        return [
            at
            for at, binding in enumerate(bindings)
            if binding.is_variable
            and variables.is_written(function, arguments[at].name, self._library)
        ]

    def _value(self, reference: str) -> str:
        if not (name := self._origin(reference).name):
            raise Uncuttable("It passes a variable on as a value.")
        return name

    def _reading(self, reduce: NodeDef) -> Reading:
        source = self._by_name[nodes.split(reduce.input[0])[0]]
        is_only = len(nodes.consumers(self._graph, source.name)) == 1
        if source.op == "_Arg" and is_only and not self._is_nested:
            return Reading.ONLY
        was_iterator = iterators.WAS_ITERATOR in reduce.attr
        return Reading.ITERATOR if was_iterator else Reading.REDUCE


def _name(reference: str) -> str:
    return "{}:{}".format(*nodes.split(reference))


def _names(bindings: Sequence[Binding], positions: Iterable[int]) -> tuple[str, ...]:
    return tuple(bindings[at].name or "" for at in positions)
