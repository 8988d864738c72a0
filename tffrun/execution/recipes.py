"""Writes and reads a dataset as a graph, and the constants that the graph takes."""

import functools
import threading
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import cachetools
import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.errors import Malformed
from tffrun.graphs import batch_sizes
from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder
from tffrun.graphs.rewrites import generators, inlining
from tffrun.graphs.rows import recognition
from tffrun.plan import orders
from tffrun.plan.blob import Blob
from tffrun.plan.values import Dataset
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport import values
from tffrun.transport.blobs import Blobs

_INLINE_BYTES = 4096


class Unpacked(NamedTuple):
    """`tensors` are the `constants` as they were sent, which names the large ones."""

    graph: Blob
    constants: list[np.ndarray]
    tensors: Sequence[pb.Tensor]

    @property
    def blanks(self) -> tuple[int, ...]:
        """The positions of the seeds and file names that may be unset."""
        return tuple(
            position
            for position, each in enumerate(self.constants)
            if not each.ndim and each.dtype in (np.int64, object) and not each
        )

    def name(self, positions: Sequence[int]) -> Hashable:
        """Returns what stands for the graph and these arguments, or None for a key."""
        if any(at >= len(self.tensors) for at in positions):
            return None
        some = pb.Recipe(constants=[self.tensors[at] for at in positions])
        return self.graph.digest, self.blanks, Blob(some.SerializeToString()).digest


def pack(
    graph: Blob,
    constants: Iterable[np.ndarray],
    length: int | None = None,
    sizes: frozenset[int] = frozenset(),
) -> Dataset:
    """The result shares the constants' memory."""
    blobs = Blobs()
    tensors = [values.encode_tensor(each, blobs, _INLINE_BYTES) for each in constants]
    recipe = pb.Recipe(graph=blobs.refer(graph), constants=tensors)
    whole = Blob(recipe.SerializeToString())
    return Dataset(whole, tuple(blobs.values()), length, sizes)


def unpack(dataset: Dataset) -> Unpacked:
    recipe, blobs = _open(dataset)
    constants = [values.decode_tensor(tensor, blobs) for tensor in recipe.constants]
    return Unpacked(blobs.resolve(recipe.graph), constants, recipe.constants)


def of_columns(columns: Sequence[np.ndarray]) -> Dataset:
    """Returns what `from_tensor_slices` would."""
    rows = tuple((column.dtype, column.shape[1:]) for column in columns)
    return pack(_slices(rows), columns, len(columns[0]))


def made_by(graph: Blob, operands: Sequence[np.ndarray | Dataset]) -> Dataset:
    """Returns the dataset that `graph` would give, without calling it.

    At most one of the `operands` is a dataset.
    """
    at = next((i for i, x in enumerate(operands) if isinstance(x, Dataset)), None)
    tensors = [each for each in operands if not isinstance(each, Dataset)]
    if at is None:
        return pack(graph, tensors, sizes=batch_sizes_of(graph))
    source = operands[at]
    assert isinstance(source, Dataset)
    recipe, blobs = _open(source)
    joined = _join(graph, blobs.resolve(recipe.graph), at)
    del blobs[recipe.graph.digest]
    recipe.graph.CopyFrom(blobs.refer(joined.graph))
    recipe.constants.extend(
        values.encode_tensor(each, blobs, _INLINE_BYTES) for each in tensors
    )
    length = None
    if source.length is not None and joined.moves is not None:
        length = orders.length(source.length, joined.moves)
    return Dataset(
        Blob(recipe.SerializeToString()),
        tuple(blobs.values()),
        length,
        source.batch_sizes | batch_sizes_of(graph),
        source.home,
    )


@cachetools.cached(
    cachetools.LRUCache(64), lambda graph: graph.digest, threading.Lock()
)
def batch_sizes_of(graph: Blob) -> frozenset[int]:
    return batch_sizes.named_in(_parse(graph))


class _Joined(NamedTuple):
    """A graph that makes a dataset and then transforms it, and what the latter does."""

    graph: Blob
    moves: list[orders.Move] | None


@cachetools.cached(
    cachetools.LRUCache(64),
    lambda outer, inner, at: (outer.digest, inner.digest, at),
    threading.Lock(),
)
def _join(outer: Blob, inner: Blob, at: int) -> _Joined:
    """The result takes the arguments of `inner`, then those of `outer` but one."""
    first, second, builder = _parse(inner), _parse(outer), Builder()

    def arguments(given: Iterable[NodeDef]) -> list[str]:
        return [builder.argument(node.attr["T"].type) for node in given]

    made = builder.inline(first, arguments(nodes.arguments(first)))
    others = nodes.arguments(second)
    inputs = [*arguments(others[:at]), *made.outputs, *arguments(others[at + 1 :])]
    result = builder.inline(generators.apart_from(first, second), inputs)
    graph = builder.finish(result.outputs, [made.done, result.done]).SerializeToString(
        deterministic=True
    )
    moves = recognition.fixed_moves(inlining.inline_calls(second))
    return _Joined(Blob(graph), moves)


@functools.lru_cache(64)
def _slices(rows: tuple[tuple[np.dtype, tuple[int, ...]], ...]) -> Blob:
    builder, dtypes = Builder(), [tf.as_dtype(dtype) for dtype, _ in rows]
    dataset = builder.op(
        "TensorSliceDataset",
        list(map(builder.argument, dtypes)),
        Toutput_types=dtypes,
        output_shapes=[shape for _, shape in rows],
    )
    return Blob(builder.finish([dataset]).SerializeToString(deterministic=True))


def _open(dataset: Dataset) -> tuple[pb.Recipe, Blobs]:
    try:
        recipe = pb.Recipe.FromString(bytes(dataset.recipe.data))
    except DecodeError:
        raise Malformed("A dataset's recipe cannot be read.") from None
    return recipe, Blobs((part.digest, part) for part in dataset.parts)


def _parse(graph: Blob) -> GraphDef:
    try:
        return GraphDef.FromString(bytes(graph.data))
    except DecodeError:
        raise Malformed("A graph cannot be read.") from None
