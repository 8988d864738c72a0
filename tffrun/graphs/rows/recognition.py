"""Recognises a row pipeline in the graph that makes a dataset."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs import effects
from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder
from tffrun.graphs.ir.library import Library
from tffrun.graphs.rows import in_numpy
from tffrun.graphs.rows.maps import Maps
from tffrun.plan import orders
from tffrun.plan.blob import Blob
from tffrun.plan.orders import Kind

_MOVES = {
    "ShuffleDataset": Kind.RESHUFFLE,
    "ShuffleDatasetV3": Kind.RESHUFFLE,
    "RepeatDataset": Kind.REPEAT,
    "TakeDataset": Kind.TAKE,
    "BatchDatasetV2": Kind.BATCH,
    "ParallelBatchDataset": Kind.BATCH,
}
_MAPS = {"MapDataset", "ParallelMapDataset", "ParallelMapDatasetV2"}
_IDLE = {"Identity", "OptionsDataset", "PrefetchDataset"}  # They change no element.


@dataclasses.dataclass(frozen=True)
class RowPipeline:
    """What it takes to read a dataset.

    Attributes:
        head: Takes the arguments of the dataset's graph. It gives the columns, what
            `on_rows` captures, what `on_batches` does, and the numbers of the `moves`.
        quick_head: The same in NumPy, if that can be had.
        columns: How many there are.
        on_rows: The maps before `batch`.
        on_batches: Those after it.
        rows_depend_on: The arguments that matter to what `on_rows` gives.
    """

    head: Blob
    quick_head: in_numpy.Function | None
    columns: int
    moves: tuple[Kind, ...]
    on_rows: Maps | None
    on_batches: Maps | None
    rows_depend_on: tuple[int, ...]


def recognise(graph: GraphDef) -> RowPipeline | None:
    """Takes a graph whose calls are inlined, and whose draws are keyed."""
    source, *stages = _stages(graph)
    moves = [node for node in stages if node.op in _MOVES]
    kinds = tuple(map(_kind, moves))
    if (
        source.op != "TensorSliceDataset"
        or not orders.can_follow(kinds)
        or tf.variant in source.attr["Toutput_types"].list.type
        or effects.of(graph).all
        or effects.has_variables(graph)
    ):
        return None
    cut = stages.index(moves[kinds.index(Kind.BATCH)]) if Kind.BATCH in kinds else None
    early = [node for node in stages[:cut] if node.op in _MAPS]
    late = [node for node in stages if node.op in _MAPS][len(early) :]
    if not (_has_known_size(early, 0) and _has_known_size(late, 1)):
        return None
    if late and _drops_what_it_read(stages[stages.index(late[0]) :]):
        return None

    library = Library(graph.library.function)
    builder = Builder.editing(graph, library)
    (result,) = nodes.results(builder.graph)
    nodes.change_op(result, "Identity")
    columns = nodes.data_inputs(source)
    for_rows = [*columns, *(tensor for node in early for tensor in _captured(node))]
    for_batches = (tensor for node in late for tensor in _captured(node))
    numbers = (tensor for move in moves for tensor in _numbers(move))
    # The dataset is still made, and so is all that it waits for, such as a check.
    first = builder.after(columns[0], [result.name])
    for tensor in (first, *for_rows[1:], *for_batches, *numbers):
        builder.add_result(tensor)
    head = library.close(builder.graph)
    return RowPipeline(
        Blob(head.SerializeToString(deterministic=True)),
        in_numpy.translate(head),
        len(columns),
        kinds,
        Maps.of(early, library, on_batches=False) if early else None,
        Maps.of(late, library, on_batches=True) if late else None,
        _arguments_behind(graph, for_rows),
    )


def fixed_moves(graph: GraphDef) -> list[orders.Move] | None:
    """Returns what decides the length of a transformed dataset, if that is known."""
    source, *stages = _stages(graph)
    by_name = {node.name: node for node in graph.node}
    moves: list[orders.Move] = [
        (kind, [nodes.scalar(tensor, by_name) for tensor in _numbers(node)])
        for node in stages
        if node.op in _MOVES and (kind := _kind(node)) not in orders.SHUFFLES
    ]
    is_known = source.op == "_Arg" and not any(None in numbers for _, numbers in moves)
    return moves if is_known else None


def _stages(graph: GraphDef) -> list[NodeDef]:
    """Returns the nearest node to the result that is no stage, and those after it."""
    by_name = {node.name: node for node in graph.node}
    found = nodes.results(graph)[:1]
    while len(found) == 1 or found[0].op in _MOVES.keys() | _MAPS | _IDLE:
        found.insert(0, by_name[nodes.split(found[0].input[0])[0]])
    return found


def _kind(move: NodeDef) -> Kind:
    kind = _MOVES[move.op]
    if (
        kind is Kind.RESHUFFLE
        and not nodes.attribute(move, "reshuffle_each_iteration").b
    ):
        return Kind.SHUFFLE
    return kind


def _numbers(move: NodeDef) -> list[str]:
    inputs = nodes.data_inputs(move)
    if _kind(move) is Kind.BATCH:
        return [inputs[1], inputs[-1]]
    return inputs[1 : 1 + orders.ARITY[_kind(move)]]


def _captured(node: NodeDef) -> list[str]:
    return node.input[1 : 1 + len(node.attr["Targuments"].list.type)]


def _drops_what_it_read(stages: Sequence[NodeDef]) -> bool:
    """If so, a map before them could fail on an element that nobody gets."""
    kinds = (_kind(node) for node in stages if node.op in _MOVES)
    return Kind.TAKE in itertools.dropwhile(lambda k: k not in orders.SHUFFLES, kinds)


def _has_known_size(maps: Sequence[NodeDef], open_axes: int) -> bool:
    """Whether the last gives tensors whose shapes are fixed, but for the first axes."""
    return not maps or (
        tf.variant not in maps[-1].attr["output_types"].list.type
        and all(
            shape.rank is not None
            and shape.rank >= open_axes
            and shape[open_axes:].is_fully_defined()
            for shape in map(tf.TensorShape, maps[-1].attr["output_shapes"].list.shape)
        )
    )


def _arguments_behind(graph: GraphDef, tensors: Sequence[str]) -> tuple[int, ...]:
    """A table holds whatever was put in it, so what is put in any counts too."""
    by_name: Mapping[str, NodeDef] = {node.name: node for node in graph.node}
    pending = [nodes.split(tensor)[0] for tensor in tensors]
    pending += (
        node.name
        for node in graph.node
        if not nodes.makes_dataset(node)
        and any(
            nodes.outputs(by_name[name])[port].dtype == tf.resource
            for name, port in map(nodes.split, nodes.data_inputs(node))
        )
    )
    found = set()
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += (nodes.split(t)[0] for t in nodes.data_inputs(by_name[name]))
    return tuple(i for i, a in enumerate(nodes.arguments(graph)) if a.name in found)
