"""Lets a graph take a dataset as ready batches, which a worker can keep.

Ready batches are a count, then a tensor list for each component of the elements.
Looping over them needs no iterator, which costs more than a small client's maths.
"""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder, Replacement
from tffrun.graphs.ir.library import Library
from tffrun.graphs.rewrites import generators, loops


def batchable(graph: GraphDef) -> dict[int, tuple[int, ...]]:
    """Returns the element dtypes of the arguments that can come as batches.

    These are the datasets that are read exactly once, and to the end, so that
    reading them beforehand changes nothing. The keys are their positions.
    """
    library = Library(graph.library.function)
    return {
        position: loops.element_dtypes(reduce, library)
        for position, reduce in _sole_reduces(graph, library).items()
    }


def take_batches(graph: GraphDef) -> GraphDef:
    """Makes each `batchable` argument the count, and appends its lists in turn."""
    library = Library(graph.library.function)
    graph = nodes.copy(graph)
    arguments, sources = nodes.arguments(graph), {}
    for position, reduce in _sole_reduces(graph, library).items():
        dtypes = loops.element_dtypes(reduce, library)
        count = arguments[position]
        for node in [count, *_chain(graph, count)[:-1]]:
            node.attr["T"].type = tf.int32.as_datatype_enum
        for _ in dtypes:
            added = graph.node.add(name=f"tffrun/list_{len(arguments)}", op="_Arg")
            added.attr["T"].type = tf.variant.as_datatype_enum
            added.attr["index"].i = len(arguments)
            arguments.append(added)
        lists = [node.name for node in arguments[-len(dtypes) :]]
        sources[reduce.name] = _ListSource(dtypes, lists)

    def replace(builder: Builder, node: NodeDef) -> Replacement | None:
        if node.name not in sources:
            return None
        return loops.build_loop(builder, node, sources[node.name])

    return library.close(Builder.replacing(graph, library, replace))


def _sole_reduces(graph: GraphDef, library: Library) -> dict[int, NodeDef]:
    found: dict[int, NodeDef] = {}
    if any(map(generators.is_shared, graph.library.function)):
        return found
    for position, argument in enumerate(nodes.arguments(graph)):
        if argument.attr["T"].type == tf.variant and (chain := _chain(graph, argument)):
            *_, source, reader = argument, *chain
            if (
                reader.op == "ReduceDataset"
                and nodes.split(reader.input[0])[0] == source.name
                and tf.variant not in loops.element_dtypes(reader, library)
            ):
                found[position] = reader
    return found


def _chain(graph: GraphDef, node: NodeDef) -> list[NodeDef]:
    """Returns the identities from `node` to its reader, and that; none if it forks."""
    readers = nodes.consumers(graph, node.name)
    if len(readers) != 1:
        return []
    if readers[0].op != "Identity":
        return readers
    rest = _chain(graph, readers[0])
    return rest and readers + rest


@dataclasses.dataclass(frozen=True)
class _ListSource:
    """The cursor is an index, the count and the lists, all on the host."""

    dtypes: tuple[int, ...]
    lists: Sequence[str]

    def start(self, builder: Builder, reduce: NodeDef) -> list[str]:
        index = builder.constant(0, tf.int32, device=nodes.HOST)
        count = builder.after(reduce.input[0], [], device=nodes.HOST)
        return [index, count, *self.lists]

    def has_element(self, builder: Builder, cursor: Sequence[str]) -> str:
        return builder.op("Less", cursor[:2], T=tf.int32, device=nodes.HOST)

    def element(self, builder: Builder, cursor: Sequence[str]) -> list[str]:
        index, _, *lists = cursor
        shape = builder.constant(-1, tf.int32, device=nodes.HOST)
        return [
            builder.op("TensorListGetItem", [items, index, shape], element_dtype=dtype)
            for items, dtype in zip(lists, self.dtypes, strict=True)
        ]

    def advance(self, builder: Builder, cursor: Sequence[str], done: str) -> list[str]:
        one = builder.constant(1, tf.int32, device=nodes.HOST)
        inputs = [cursor[0], one, nodes.control(done)]
        return [builder.op("AddV2", inputs, T=tf.int32, device=nodes.HOST), *cursor[1:]]
