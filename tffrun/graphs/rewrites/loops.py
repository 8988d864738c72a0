"""Turns `ReduceDataset` into a `While` loop.

`ReduceDataset` loads and optimises its function on every call, and runs it on the
host. A loop's body is loaded once, and can be placed on a device.
"""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs import effects
from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder, Replacement
from tffrun.graphs.ir.library import Library, rewrite_scopes, to_graph
from tffrun.graphs.rewrites import inlining


class Source(Protocol):
    """Where a loop's elements come from. Its *cursor* is some of the loop's state."""

    def start(self, builder: Builder, reduce: NodeDef) -> list[str]:
        """Returns the cursor at the first element."""

    def has_element(self, builder: Builder, cursor: Sequence[str]) -> str: ...

    def element(self, builder: Builder, cursor: Sequence[str]) -> list[str]: ...

    def advance(self, builder: Builder, cursor: Sequence[str], done: str) -> list[str]:
        """Returns the cursor at the next element, once the node `done` has run."""


def reduce_to_loops(graph: GraphDef) -> GraphDef:
    """Turns each reduce into a loop over an iterator, where that changes nothing.

    A kernel's generator starts over with each reduce, so a reduce that has one stays.
    """

    def replace(builder: Builder, node: NodeDef) -> Replacement | None:
        if node.op != "ReduceDataset" or restarts_state(node, builder.library):
            return None
        dtypes = element_dtypes(node, builder.library)
        return build_loop(builder, node, IteratorSource(dtypes))

    return rewrite_scopes(
        graph, lambda scope, library: Builder.replacing(scope, library, replace)
    )


def restarts_state(reduce: NodeDef, library: Library) -> bool:
    """Whether the step's kernels hold something that each reduce starts afresh."""
    step = effects.Analysis(library).of_function(reduce.attr["f"].func.name)
    return bool(step.when_called & effects.REMEMBERED)


def any_restarts(graph: GraphDef) -> bool:
    library = Library(graph.library.function)
    reduces = (node for node in graph.node if node.op == "ReduceDataset")
    return any(restarts_state(reduce, library) for reduce in reduces)


def element_dtypes(reduce: NodeDef, library: Library) -> tuple[int, ...]:
    arguments = library[reduce.attr["f"].func.name].signature.input_arg
    first = len(reduce.attr["Tstate"].list.type)
    last = len(arguments) - len(reduce.attr["Targuments"].list.type)
    return tuple(argument.type for argument in arguments[first:last])


def build_loop(builder: Builder, reduce: NodeDef, source: Source) -> Replacement:
    """Builds the loop that does what `reduce` does."""
    library = builder.library
    start = source.start(builder, reduce)
    inputs = [*start, *nodes.data_inputs(reduce)[1:]]
    dtypes = [builder.dtype(tensor) for tensor in inputs]
    carried = slice(len(start), len(start) + len(reduce.attr["Tstate"].list.type))

    test = Builder(library)
    cursor = [test.argument(dtype) for dtype in dtypes][: carried.start]
    condition = library.add(test.finish([source.has_element(test, cursor)]))

    step = inlining.inline_scope(to_graph(library[reduce.attr["f"].func.name]), library)
    # The body's arguments say which of the state are scalars, for later rewrites.
    state = nodes.arguments(step)[: carried.stop - carried.start]
    scalars = {
        carried.start + n for n, a in enumerate(state) if nodes.shape_of(a) == ()
    }
    body = Builder(library)
    values = [
        body.argument(t, () if n in scalars else None) for n, t in enumerate(dtypes)
    ]
    cursor, captured = values[: carried.start], values[carried.stop :]
    step_inputs = [*values[carried], *source.element(body, cursor), *captured]
    stepped = body.inline(step, step_inputs)
    outputs = [*source.advance(body, cursor, stepped.done), *stepped.outputs, *captured]

    loop = builder.op(
        "While",
        [*inputs, *nodes.control_inputs(reduce)],
        T=dtypes,
        cond=condition,
        body=library.add(body.finish(outputs, [stepped.done])),
        output_shapes=[None] * len(inputs),  # A reduce's state may grow.
        parallel_iterations=1,
    )
    return Replacement([f"{loop}:{i}" for i in range(len(inputs))[carried]], loop)


@dataclasses.dataclass(frozen=True)
class IteratorSource:
    """Reads the reduce's dataset. The cursor is an iterator and its next optional."""

    dtypes: tuple[int, ...]

    def start(self, builder: Builder, reduce: NodeDef) -> list[str]:
        waits = dict.fromkeys(map(nodes.control, reduce.input))
        iterator = self._op(builder, "AnonymousIteratorV3", *waits)
        # A reduce optimises its pipeline anew, and that starts some seeded shuffles
        # over. Iterators would share one optimised pipeline, so each gets a wrapper.
        # The wait keeps TensorFlow from merging the wrappers.
        wait = nodes.control(iterator)
        own = self._op(builder, "OptionsDataset", reduce.input[0], wait)
        builder.by_name[own].attr["serialized_options"].s = b""
        made = builder.op("MakeIterator", [own, iterator])
        return self.advance(builder, [iterator], made)

    def has_element(self, builder: Builder, cursor: Sequence[str]) -> str:
        return builder.op("OptionalHasValue", [cursor[1]])

    def element(self, builder: Builder, cursor: Sequence[str]) -> list[str]:
        values = self._op(builder, "OptionalGetValue", cursor[1])
        return [f"{values}:{port}" for port in range(len(self.dtypes))]

    def advance(self, builder: Builder, cursor: Sequence[str], done: str) -> list[str]:
        # The dataset may read a variable that the step writes, so it waits.
        wait = nodes.control(done)
        return [
            cursor[0],
            self._op(builder, "IteratorGetNextAsOptional", cursor[0], wait),
        ]

    def _op(self, builder: Builder, op: str, *inputs: str) -> str:
        shapes = [tf.TensorShape(None)] * len(self.dtypes)
        return builder.op(op, inputs, output_types=self.dtypes, output_shapes=shapes)
