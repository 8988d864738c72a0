"""Takes a live dataset apart into a graph and its constants.

Users rebuild their datasets every round. Apart from names, the graph is the same
for every client and the constants are the same for every round, so a worker loads
the one once and keeps the others.
"""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import cachetools
import numpy as np
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.data.ops import from_tensor_slices_op

from tffrun import errors
from tffrun.execution import eager, recipes
from tffrun.graphs import batch_sizes, effects, importing
from tffrun.graphs.ir import nodes
from tffrun.graphs.rewrites import resources
from tffrun.plan.blob import Blob
from tffrun.plan.values import Dataset

SLICES = from_tensor_slices_op._TensorSliceDataset

_IGNORE_EXTERNAL_STATE = 1
_TEMPLATES_BYTES = 2**24
_RESOURCE, _VARIANT = tf.resource.as_datatype_enum, tf.variant.as_datatype_enum
_INT64 = tf.int64.as_datatype_enum


def capture(variant: tf.Tensor) -> tuple[Dataset, bool]:
    """Returns a dataset as a value, and whether it would always give that value.

    It would not if it reads a variable or a table, which can change.
    """
    with tf.device(nodes.HOST):
        length = int(tf.raw_ops.DatasetCardinality(input_dataset=variant))
    return from_serialized(serialize(variant), length if length >= 0 else None)


def serialize(variant: tf.Tensor) -> bytes:
    """Returns TensorFlow's own graph of a dataset."""
    with tf.device(nodes.HOST):
        serialized = tf.raw_ops.DatasetToGraphV2(
            input_dataset=variant,
            external_state_policy=_IGNORE_EXTERNAL_STATE,
            strip_device_assignment=True,
        ).numpy()
    if not serialized:
        raise errors.Error(
            "A dataset holds over 2 GB, which TensorFlow cannot serialise. Have it "
            "read files on the workers, or see `tffrun-worker --data`."
        )
    return serialized


def from_serialized(
    serialized: bytes, length: int | None = None
) -> tuple[Dataset, bool]:
    """Like `capture`, from what `serialize` gave."""
    graph = GraphDef.FromString(serialized)
    constants = _lift_constants(graph)
    _number_functions(graph)
    template = _template(graph.SerializeToString(deterministic=True))
    sizes = template.batch_sizes.union(
        int(constants[at]) for at in template.batch_arguments
    )
    return recipes.pack(template.graph, constants, length, sizes), template.is_immutable


class _Template(NamedTuple):
    """What datasets share that differ only in their constants."""

    graph: Blob
    is_immutable: bool
    batch_sizes: frozenset[int]
    batch_arguments: list[int]


@cachetools.cached(
    cachetools.LRUCache(_TEMPLATES_BYTES, lambda template: len(template.graph)),
    lambda serialized: Blob(serialized).digest,
    threading.Lock(),
)
def _template(serialized: bytes) -> _Template:
    graph = GraphDef.FromString(serialized)
    effects.refuse_callbacks(graph)
    immutable = not any(map(resources.names_a_resource, graph.node))
    sizes = batch_sizes.named_in(graph), batch_sizes.arguments_of(graph)
    closed = importing.close_traced(graph).SerializeToString(deterministic=True)
    return _Template(Blob(closed), immutable, *sizes)


def _number_functions(graph: GraphDef) -> None:
    """Each dataset's functions are traced anew, and so get names of their own."""
    functions = graph.library.function
    functions.sort(key=lambda each: (len(each.signature.name), each.signature.name))
    names = {each.signature.name: f"f{at}" for at, each in enumerate(functions)}
    for function in functions:
        function.signature.name = names[function.signature.name]
    for node in nodes.everywhere(graph) if functions else ():
        for callee in nodes.functions_of(node):
            callee.name = names[callee.name]


def nbytes(columns: Sequence[np.ndarray]) -> int:
    texts = (text for each in columns if each.dtype.hasobject for text in each.flat)
    return sum(each.nbytes for each in columns) + sum(map(len, texts))


def _lift_constants(graph: GraphDef) -> list[np.ndarray]:
    """Turns constants into arguments, and drops all that differs between copies."""
    names = {node.name: f"n{position}" for position, node in enumerate(graph.node)}
    constants: list[np.ndarray] = []
    for node in graph.node:
        if "metadata" in node.attr:
            node.attr["metadata"].s = b""
        if node.op != "Const":
            continue
        dtype = node.attr["dtype"].type
        if dtype == _RESOURCE:
            # A handle to this process's shuffle seeds or cache. Each use gets its own.
            cached = any("Cache" in n.op for n in nodes.consumers(graph, node.name))
            node.op = "DummyMemoryCache" if cached else "DummySeedGenerator"
            node.ClearField("attr")
        elif dtype != _VARIANT:
            constants.append(_to_array(node))
            node.op = "_Arg"
            node.ClearField("attr")
            node.attr["T"].type, node.attr["index"].i = dtype, len(constants) - 1

    for node in graph.node:
        node.name = names[node.name]
        for position, reference in enumerate(node.input):
            name, _ = nodes.split(reference)
            node.input[position] = reference.replace(name, names[name], 1)
    return constants


def _to_array(constant: NodeDef) -> np.ndarray:
    tensor = constant.attr["value"].tensor
    if not tensor.tensor_shape.dim:  # Most are such, and this is quick.
        if tensor.dtype == _INT64 and tensor.int64_val:
            return np.array(tensor.int64_val[0], np.int64)
        if tensor.bool_val:
            return np.array(tensor.bool_val[0])
    dtype = tf.as_dtype(tensor.dtype)
    if dtype is tf.string:  # NumPy cannot read TensorFlow's packed strings.
        with tf.device(nodes.HOST):
            return eager.to_array(tf.io.parse_tensor(tensor.SerializeToString(), dtype))
    if content := tensor.tensor_content:
        shape = [dimension.size for dimension in tensor.tensor_shape.dim]
        return np.frombuffer(content, dtype.as_numpy_dtype).reshape(shape)
    return tf.make_ndarray(tensor)
