"""Has a placed graph note any index that is out of range on its device.

A CPU's kernels raise for such an index. A GPU's read zeros, drop the update or give
NaN. An assertion would make the host wait for the device on every step. So each check
adds to a *flag*, a variable on the device, which the caller reads after the call.
"""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import carrying, nodes
from tffrun.graphs.ir.builder import Builder
from tffrun.graphs.ir.library import Library, to_graph
from tffrun.graphs.rewrites import index_limits, inlining
from tffrun.graphs.rewrites.index_limits import Axis, Number, Rule, Shape, ShapeOf
from tffrun.graphs.rewrites.kernels import Kernels

FLAG_DTYPE = tf.float32

_FLAG = "_tffrun_index_flag"
_CALLERS = nodes.LOOPS | nodes.BRANCHES | nodes.CALLS | {"ReduceDataset"}
_STATEFUL = {
    "StatelessWhile": "While",
    "StatelessIf": "If",
    "StatelessCase": "Case",
    "PartitionedCall": "StatefulPartitionedCall",
}


def check_indices(graph: GraphDef, device: str, kernels: Kernels) -> GraphDef:
    """Gives `graph` the flag as its last argument, if it has anything to check.

    The flag is a scalar, which stays 0 for as long as all indices are in range.
    """
    library = Library(graph.library.function)
    checking = _Checking(library, device, kernels)
    if not checking.is_needed(graph.node, nodes.HOST):
        return graph
    builder = Builder.editing(graph, library)
    flag = builder.add_argument(tf.resource)
    builder.by_name[flag].attr[_FLAG].b = True
    checking.scope(builder, flag, nodes.HOST)
    return library.close(builder.graph)


def takes_flag(graph: GraphDef) -> bool:
    return any(_FLAG in argument.attr for argument in nodes.arguments(graph))


class _Checking:
    """A node that has no device runs on its caller's, which is called `default`."""

    def __init__(self, library: Library, device: str, kernels: Kernels) -> None:
        self._library, self._device, self._kernels = library, device, kernels

    def is_needed(self, scope: Iterable[NodeDef], default: str) -> bool:
        return any(
            self._rules(node, default) or self._calls_checks(node, default)
            for node in scope
        )

    def scope(self, builder: Builder, flag: str, default: str) -> None:
        conditional = nodes.downstream(builder.graph, nodes.SWITCHES)
        effects = builder.by_name[nodes.EFFECTS]
        for node in list(builder.graph.node):
            # A check is an effect. But the effects cannot wait for a node in one of
            # TensorFlow 1's loops or branches, so there the op waits for its check.
            is_conditional = node.name in conditional
            for rule in self._rules(node, default):
                done = _Check(builder, node, self._device).add(rule, flag)
                (node if is_conditional else effects).input.append(nodes.control(done))
            if self._calls_checks(node, default):
                inner = _enter(builder, _frames(builder, node), flag)
                self._pass_flag(builder, node, inner, node.device or default)
                if not is_conditional:
                    effects.input.append(nodes.control(node.name))

    def _rules(self, node: NodeDef, default: str) -> list[Rule]:
        if (node.device or default) != self._device:
            return []
        rules = index_limits.rules_for(node)
        return [r for r in rules if self._kernels.reads_on_device(node, r.indices)]

    def _calls_checks(self, node: NodeDef, default: str) -> bool:
        if node.op not in _CALLERS:
            return False
        functions = (self._library[f.name] for f in nodes.functions_of(node))
        return any(
            self.is_needed(function.node_def, node.device or default)
            for function in functions
            if not inlining.must_compile(function)  # XLA is silent on a CPU too.
        )

    def _pass_flag(
        self, builder: Builder, node: NodeDef, flag: str, default: str
    ) -> None:
        node.op = _STATEFUL.get(node.op, node.op)
        if node.op in nodes.LOOPS:
            loop = carrying.Loop(builder, node)
            carried = loop.carry(flag)
            assert loop.condition
            if self.is_needed(loop.condition.graph.node, default):
                self.scope(loop.condition, carried.in_condition, default)
                _answer_after_effects(loop.condition)
            self.scope(loop.step, carried.in_step, default)
            loop.finish([carried.in_step])
            return
        carrying.add_input(builder, node, flag)
        for callee in nodes.functions_of(node):
            body = Builder.editing(to_graph(self._library[callee.name]), self._library)
            self.scope(body, body.add_argument(tf.resource), default)
            self._library.replace(callee, body.graph)


class _Check:
    """Builds one check of a node, which copies nothing from the device.

    A GPU keeps int32 tensors in the host's memory. So indices are compared as int64,
    where the node reads them, and shapes are worked on as int32, where they are.
    """

    def __init__(self, builder: Builder, node: NodeDef, device: str) -> None:
        self._builder, self._node, self._device = builder, node, device
        names = (argument.name for argument in nodes.op_def(node.op).input_arg)
        self._inputs = dict(zip(names, nodes.data_inputs(node), strict=True))
        self._waits = nodes.control_inputs(node)
        self._frames = _frames(builder, node)

    def add(self, rule: Rule, flag: str) -> str:
        """Returns the node that updates the flag."""
        indices = self._cast(self._inputs[rule.indices], tf.int64, self._device)
        tests = []
        if not rule.may_be_negative:
            zero = self._constant(0, tf.int64, self._device)
            tests.append(self._op("Less", indices, zero, T=tf.int64))
        if rule.limit:
            limit = self._limit(rule.limit, indices)
            tests.append(self._op("GreaterEqual", indices, limit, T=tf.int64))
        wrong = self._op("LogicalOr", *tests) if len(tests) > 1 else tests[0]
        wrong = self._op("Reshape", wrong, self._integers([-1]), T=tf.bool)
        wrong = self._op("Any", wrong, self._integers(0))
        return self._op(
            "AssignAddVariableOp",
            _enter(self._builder, self._frames, flag),
            self._cast(wrong, FLAG_DTYPE, self._device),
            *self._waits,
            dtype=FLAG_DTYPE,
        )

    def _limit(self, limit: Axis | Number | ShapeOf | Shape, indices: str) -> str:
        match limit:
            case Axis(of, axis, is_inclusive):
                length = self._length(self._input_shape(of), axis)
                if is_inclusive:
                    length = self._op("AddV2", length, self._integers(1), T=tf.int32)
                return self._on_device(length)
            case Number(name):
                return self._on_device(self._number(name))
            case ShapeOf(of):
                return self._leading(self._input_shape(of), indices)
            case Shape(name, is_whole=False):
                return self._leading(self._inputs[name], indices)
            case Shape(name):
                return self._cast(self._inputs[name], tf.int64, self._device)

    def _number(self, source: int | str) -> str:
        if isinstance(source, int):
            return self._integers(source)
        if source in self._inputs:
            return self._inputs[source]
        return self._integers(nodes.attribute(self._node, source).i)

    def _input_shape(self, name: str) -> str:
        """The node waits for it, since the input may be overwritten from then on."""
        shape = self._shape(self._inputs[name])
        self._node.input.append(nodes.control(shape))
        return shape

    def _shape(self, tensor: str) -> str:
        dtype = self._builder.dtype(tensor)
        if dtype == tf.resource:
            return self._op("VariableShape", tensor, *self._waits)
        if dtype == tf.int32:  # For this dtype `Shape` would download the values.
            dtype = tf.float32.as_datatype_enum
            tensor = self._op("Bitcast", tensor, T=tf.int32, type=dtype)
        return self._op("Shape", tensor, T=dtype)

    def _length(self, shape: str, axis: int | str) -> str:
        number, one = self._number(axis), self._integers([1])
        number = self._cast(number, tf.int32, self._device)
        at = self._op("Reshape", number, one, T=tf.int32)
        attrs = {"T": tf.int32, "Index": tf.int32, "shrink_axis_mask": 1}
        return self._op("StridedSlice", shape, at, at, one, **attrs)

    def _leading(self, shape: str, indices: str) -> str:
        """Returns as much of `shape` as each index has coordinates."""
        depth = self._length(self._shape(indices), -1)
        size = self._op("Reshape", depth, self._integers([1]), T=tf.int32)
        attrs = {"T": self._builder.dtype(shape), "Index": tf.int32}
        leading = self._op("Slice", shape, self._integers([0]), size, **attrs)
        return self._cast(leading, tf.int64, self._device)

    def _on_device(self, number: str) -> str:
        """`Range` takes its bounds from the host's memory, so it needs no upload."""
        if self._frames:  # A TensorFlow 1 loop can hang on a detour through the host.
            return self._cast(number, tf.int64, self._device)
        start = self._cast(number, tf.int64, nodes.HOST)
        one = self._constant(1, tf.int64, nodes.HOST)
        stop = self._builder.op("AddV2", [start, one], T=tf.int64, device=nodes.HOST)
        return self._op("Range", start, stop, one, Tidx=tf.int64)

    def _op(self, op: str, *inputs: str, **attrs: Any) -> str:
        return self._builder.op(op, inputs, device=self._device, **attrs)

    def _cast(self, tensor: str, dtype: tf.DType, device: str) -> str:
        if (source := self._builder.dtype(tensor)) == dtype:
            return tensor
        return self._builder.op(
            "Cast", [tensor], SrcT=source, DstT=dtype, device=device
        )

    def _integers(self, value: int | list[int]) -> str:
        return self._constant(value, tf.int32, self._device)

    def _constant(self, value: int | list[int], dtype: tf.DType, device: str) -> str:
        constant = self._builder.constant(value, dtype, device=device)
        return _enter(self._builder, self._frames, constant)


def _answer_after_effects(condition: Builder) -> None:
    """TensorFlow's optimiser drops the effects of a loop's condition otherwise."""
    (result,) = nodes.results(condition.graph)
    device = condition.by_name[nodes.split(result.input[0])[0]].device
    result.input[0] = condition.after(result.input[0], [nodes.EFFECTS], device=device)


def _frames(builder: Builder, node: NodeDef) -> list[NodeDef]:
    """Returns an `Enter` of each TensorFlow 1 loop around `node`, outermost first."""
    found: list[NodeDef] = []
    exits = 0
    while node.input:
        sources = (builder.by_name[nodes.split(name)[0]] for name in node.input)
        node = next(each for each in sources if each.op != "NextIteration")
        if node.op == "Exit":
            exits += 1
        elif node.op == "Enter" and exits:
            exits -= 1
        elif node.op == "Enter":
            found.insert(0, node)
    return found


def _enter(builder: Builder, frames: list[NodeDef], tensor: str) -> str:
    for frame in frames:
        tensor = builder.op(
            "Enter",
            [tensor],
            device=builder.by_name[tensor].device,
            T=builder.dtype(tensor),
            frame_name=frame.attr["frame_name"].s,
            parallel_iterations=nodes.attribute(frame, "parallel_iterations").i,
            is_constant=True,
        )
    return tensor
