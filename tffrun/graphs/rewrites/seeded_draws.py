"""Makes a seeded generator's position a value, so that its graph can stay loaded.

TensorFlow's generator is Philox. Its key is the op's `seed`, the high half of its
counter is `seed2`, and each draw moves the low half on by 256 for each number drawn.
The stateless ops give the same numbers for the same key and counter.
"""

from collections.abc import Callable

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs import effects
from tffrun.graphs.effects import Effect
from tffrun.graphs.ir import carrying, nodes
from tffrun.graphs.ir.builder import Builder
from tffrun.graphs.ir.library import Library, to_graph
from tffrun.graphs.rewrites import inlining

_STATELESS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}
_PHILOX = 1
_STRIDE = 256

_Counter = Callable[[int], str]
"""Takes a generator's `seed2`, and returns the counter that it enters a scope with."""


def count_seeded_draws(graph: GraphDef) -> GraphDef:
    """Carries each generator's counter through the loops and branches around it.

    It starts over with each call and each reduce, as the kernel's does. A draw in a
    loop's condition or a dataset's function stays as it is.
    """
    library = Library(graph.library.function)
    counting = _Counting(library)
    if Effect.SEEDED not in counting.analysis.of_scope(graph.node).all:
        return graph
    builder = Builder.editing(graph, library)
    counting.scope(builder, lambda seed2: _first(builder, seed2))
    return library.close(builder.graph)


def _first(builder: Builder, seed2: int) -> str:
    return builder.constant([0, seed2], tf.int64, device=nodes.HOST)


class _Counting:
    def __init__(self, library: Library) -> None:
        self._library = library
        self.analysis = effects.Analysis(library)

    def scope(self, builder: Builder, counter: _Counter) -> list[str]:
        """Rewrites a scope's draws, and returns the counters that it leaves with."""
        left: list[str] = []
        conditional = nodes.downstream(builder.graph, nodes.SWITCHES)
        for node in list(builder.graph.node):
            found = self.analysis.of_node(node, builder.by_name).all
            if Effect.SEEDED not in found or node.name in conditional:
                continue
            if node.op in _STATELESS:
                left.append(_draw(builder, node, counter))
            elif node.op in nodes.BRANCHES:
                left += self._branch(builder, node, counter)
            elif node.op in nodes.LOOPS:
                left += self._loop(builder, node, counter)
            elif node.op == "ReduceDataset":
                self._inline_step(node)
                self._loop(builder, node, lambda seed2: _first(builder, seed2))
        return left

    def _inline_step(self, reduce: NodeDef) -> None:
        """A model's dropout is a call away from the step."""
        step = reduce.attr["f"].func
        graph = self._library.close(to_graph(self._library[step.name]))
        graph = inlining.inline_calls(graph)
        self._library.include(graph.library.function)
        self._library.replace(step, graph)

    def _loop(self, builder: Builder, node: NodeDef, counter: _Counter) -> list[str]:
        loop, left = carrying.Loop(builder, node), []

        def carry(seed2: int) -> str:
            carried = loop.carry(counter(seed2))
            left.append(carried.after)
            return carried.in_step

        loop.finish(self.scope(loop.step, carry))
        return left

    def _branch(self, builder: Builder, node: NodeDef, counter: _Counter) -> list[str]:
        callees = list(nodes.functions_of(node))
        branches = [
            Builder.editing(to_graph(self._library[callee.name]), self._library)
            for callee in callees
        ]
        given: list[list[str]] = []  # For each counter, its argument in each branch.
        results: list[list[str]] = [[] for _ in branches]
        for position, branch in enumerate(branches):

            def give(seed2: int, position: int = position) -> str:
                carrying.add_input(builder, node, counter(seed2))
                given.append([each.add_argument(tf.int64) for each in branches])
                return given[-1][position]

            before = len(given)
            moved = self.scope(branch, give)
            for at, each in enumerate(results):
                each += moved if at == position else [g[at] for g in given[before:]]
        for callee, branch, tensors in zip(callees, branches, results, strict=True):
            for tensor in tensors:
                branch.add_result(tensor)
            self._library.replace(callee, branch.graph)
        return [carrying.add_output(node, "Tout", tf.int64) for _ in given]


def _draw(builder: Builder, node: NodeDef, counter: _Counter) -> str:
    """Makes `node` stateless, and returns its counter after the draw."""
    seed, seed2 = (nodes.attribute(node, name).i for name in ("seed", "seed2"))
    before, shape, host = counter(seed2), node.input[0], nodes.HOST
    node.input[1:1] = [
        builder.constant([seed % 2**64], tf.uint64),
        builder.op("Bitcast", [before], T=tf.int64, type=tf.uint64, device=host),
        builder.constant(_PHILOX, tf.int32),
    ]
    nodes.change_op(node, _STATELESS[node.op], Tshape="T", dtype="Tout")

    sizes = builder.op(
        "Cast", [shape], SrcT=builder.dtype(shape), DstT=tf.int64, device=host
    )
    axis = builder.constant(0, tf.int32, device=host)
    size = builder.op("Prod", [sizes, axis], T=tf.int64, device=host)
    stride = builder.constant([_STRIDE, 0], tf.int64, device=host)
    moved = builder.op("Mul", [size, stride], T=tf.int64, device=host)
    return builder.op("AddV2", [before, moved], T=tf.int64, device=host)
