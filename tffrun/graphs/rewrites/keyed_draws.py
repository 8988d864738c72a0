"""Derives a graph's unseeded draws from a key, so that running it again repeats them.

A key is two 64-bit integers. Each draw in a scope adds its own number to the first,
and each turn of a loop adds one to the second. A nested scope gets a hash of the sum.
Stateless ops scramble their seed, so keys that differ at all give unrelated numbers.
"""

from typing import Any

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs import effects
from tffrun.graphs.effects import Effect
from tffrun.graphs.ir import carrying, nodes
from tffrun.graphs.ir.builder import Builder
from tffrun.graphs.ir.library import Library, to_graph
from tffrun.graphs.rewrites import samplers

NEVER_REPEATS = "_tffrun_never_repeats"
"""Marks a draw that must differ between two attempts at a client."""

# These call one function on each element. Those that select pass the element on.
_SELECTING = {"FilterDataset", "ParallelFilterDataset", "TakeWhileDataset"}
_ON_EACH_ELEMENT = _SELECTING | {
    *("MapDataset", "ParallelMapDataset", "ParallelMapDatasetV2", "MapAndBatchDataset"),
    *("FlatMapDataset", "InterleaveDataset", "ParallelInterleaveDatasetV4"),
    "ScanDataset",
}


def take_a_key(graph: GraphDef, *, datasets_leave: bool) -> GraphDef:
    """Returns `graph` with a key as its last argument.

    With `datasets_leave`, the datasets that it returns keep their draws unseeded,
    since each later reader must get draws of its own. Draws also stay as they are in
    TensorFlow 1's loops, and in ops that `samplers` has no rule for.
    """
    library = Library(graph.library.function)
    builder = Builder.editing(graph, library)
    key = builder.add_argument(tf.int64)
    _Keying(library, nodes.HOST).scope(builder, key, datasets_leave)
    return library.close(builder.graph)


class _Keying:
    """Keys are computed on `device`, where the stateless ops of a GPU take them."""

    def __init__(self, library: Library, device: str) -> None:
        self._library, self._device = library, device
        self._analysis = effects.Analysis(library)

    def scope(self, builder: Builder, key: str, datasets_leave: bool = False) -> None:
        leaving = nodes.returned_datasets(builder.graph) if datasets_leave else set()
        framed = nodes.downstream(builder.graph, nodes.ENTERS)
        drawing = [
            node
            for node in builder.graph.node
            if Effect.UNSEEDED in self._analysis.of_node(node, builder.by_name).all
            and not (node.name in leaving and nodes.makes_dataset(node))
            and not (node.name in framed or NEVER_REPEATS in node.attr)
        ]
        for number, node in enumerate(drawing, 1):
            own = self._add(builder, key, [number, 0])
            if rule := samplers.RULES.get(node.op):
                rule(builder, node, own)
                continue
            own = self._hash(builder, own)
            if effects.seed_inputs(node.op):
                _seed(builder, node, own)
            elif node.op in nodes.LOOPS or node.op == "ReduceDataset":
                self._loop(builder, node, own, node.name in leaving)
            elif node.op in nodes.CALLS | nodes.BRANCHES:
                self._call(builder, node, own, node.name in leaving)
            elif node.op in _ON_EACH_ELEMENT:
                self._each_element(builder, node, own)

    def _loop(self, builder: Builder, node: NodeDef, key: str, leaves: bool) -> None:
        loop = carrying.Loop(builder, node)
        carried = loop.carry(key)
        self.scope(loop.step, carried.in_step, leaves)
        if loop.condition:
            self.scope(loop.condition, self._hash(loop.condition, carried.in_condition))
        loop.finish([self._add(loop.step, carried.in_step, [0, 1])])

    def _call(self, builder: Builder, node: NodeDef, key: str, leaves: bool) -> None:
        carrying.add_input(builder, node, key)
        for callee in nodes.functions_of(node):
            body = Builder.editing(to_graph(self._library[callee.name]), self._library)
            self.scope(body, body.add_argument(tf.int64), leaves)
            self._library.replace(callee, body.graph)

    def _each_element(self, builder: Builder, node: NodeDef, key: str) -> None:
        """Zips the input with random numbers, which do not depend on who reads when."""
        (callee,) = nodes.functions_of(node)
        dtypes = [arg.type for arg in self._library[callee.name].signature.input_arg]
        first = len(node.attr["Tstate"].list.type) if "Tstate" in node.attr else 0
        last = len(dtypes) - len(nodes.attribute(node, "Targuments").list.type)
        zipped = [*dtypes[first:last], tf.int64]
        inputs = [node.input[0], _keys(builder, key)]
        node.input[0] = _dataset(builder, "ZipDataset", inputs, zipped, N=2)

        body = Builder.editing(to_graph(self._library[callee.name]), self._library)
        # Each of the four numbers has 32 random bits.
        words = body.add_argument(tf.int64, last)
        words = body.op("Cast", [words], SrcT=tf.int64, DstT=tf.int32)
        pairs = body.op("Reshape", [words, body.constant([2, 2], tf.int32)], T=tf.int32)
        own = body.op("Bitcast", [pairs], T=tf.int32, type=tf.int64)
        _Keying(self._library, "").scope(body, own)
        self._library.replace(callee, body.graph)
        if node.op in _SELECTING:
            _drop_key(builder, node, zipped)

    def _add(self, builder: Builder, key: str, offset: list[int]) -> str:
        inputs = [key, builder.constant(offset, tf.int64, device=self._device)]
        return builder.op("AddV2", inputs, T=tf.int64, device=self._device)

    def _hash(self, builder: Builder, key: str) -> str:
        shape = builder.constant([2], tf.int32, device=self._device)
        return builder.op(
            "StatelessRandomUniformFullInt",
            [shape, key],
            dtype=tf.int64,
            device=self._device,
        )


def _seed(builder: Builder, node: NodeDef, key: str) -> None:
    seeds = builder.op("Unpack", [key], num=2, T=tf.int64, device=nodes.HOST)
    for port, position in enumerate(effects.seed_inputs(node.op)):
        node.input[position] = f"{seeds}:{port}"
    if node.op == "ShuffleDataset":
        # Once seeded, this version would start over for each reader.
        node.input.insert(4, builder.op("DummySeedGenerator"))
        node.op = "ShuffleDatasetV3"


def _keys(builder: Builder, key: str) -> str:
    """Returns an endless dataset of four numbers each, which differs in each epoch."""
    seeds = builder.op("Unpack", [key], num=2, T=tf.int64, device=nodes.HOST)
    inputs = [seeds, f"{seeds}:1", builder.op("DummySeedGenerator")]
    numbers = _dataset(
        builder, "RandomDatasetV2", inputs, [tf.int64], rerandomize_each_iteration=True
    )
    inputs = [numbers, builder.constant(4, tf.int64), builder.constant(True, tf.bool)]
    return _dataset(builder, "BatchDatasetV2", inputs, [tf.int64])


def _drop_key(builder: Builder, node: NodeDef, zipped: list[int | tf.DType]) -> None:
    """Moves what `node` does to a new node, and has `node` map the key away."""
    selecting = builder.add(node, "keyed/")
    carrying.add_output(selecting, "output_types", tf.int64)
    drop = Builder(builder.library)
    function = drop.finish([drop.argument(dtype) for dtype in zipped][:-1])
    nodes.change_op(node, "MapDataset")
    node.input[:] = [selecting.name]
    node.attr["f"].func.name = builder.library.add(function)
    node.attr["preserve_cardinality"].b = True
    del node.attr["Targuments"].list.type[:]


def _dataset(
    builder: Builder,
    op: str,
    inputs: list[str],
    dtypes: list[int | tf.DType],
    **attributes: Any,
) -> str:
    structure = {"output_types": dtypes, "output_shapes": [None] * len(dtypes)}
    return builder.op(op, inputs, device="", **structure, **attributes)
