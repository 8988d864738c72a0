"""Takes a live dataset apart into a graph and its constants.

Users rebuild their datasets every round. Apart from names, the graph is the same
for every client and the constants are the same for every round, so a worker loads
the one once and keeps the others.
"""

import dataclasses

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun import errors
from tffrun.engines.tensorflow import eager
from tffrun.errors import Malformed
from tffrun.graphs import state
from tffrun.graphs.ir import nodes
from tffrun.plan.blob import Blob
from tffrun.plan.values import Dataset
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport import values
from tffrun.transport.blobs import Blobs

_IGNORE_EXTERNAL_STATE = 1
_INLINE_BYTES = 4096
_RESOURCE = tf.resource.as_datatype_enum

# TensorFlow marks these as stateful, though they give the same on every run.
_REPEATABLE = frozenset(
    {"Assert", "DummyMemoryCache", "DummySeedGenerator", "CacheDatasetV2"}
    | {"RangeDataset", "SparseTensorSliceDataset", "TensorDataset"}
    | {"TensorSliceDataset", "HashTableV2", "LookupTableFindV2"}
    | {"LookupTableImportV2", *nodes.CALLS, *nodes.LOOPS, *nodes.BRANCHES}
)


def capture(variant: tf.Tensor) -> tuple[Dataset, bool]:
    """Returns a dataset as a value, and whether it would always give that value.

    It would not if it reads a variable or a table, which can change.
    """
    return from_serialized(serialize(variant))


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


def from_serialized(serialized: bytes) -> tuple[Dataset, bool]:
    """Like `capture`, from what `serialize` gave."""
    graph = GraphDef.FromString(serialized)
    state.refuse_callbacks(graph)
    immutable = not any(map(state.names_a_resource, graph.node))
    constants = _lift_constants(graph)
    graph = state.with_private_resources(graph)

    blobs = Blobs()
    recipe = pb.Recipe(
        graph=blobs.refer(Blob(graph.SerializeToString(deterministic=True))),
        constants=[values.encode_tensor(c, blobs, _INLINE_BYTES) for c in constants],
    )
    dataset = Dataset(Blob(recipe.SerializeToString()), tuple(blobs.values()))
    return dataset, immutable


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
        elif dtype != tf.variant:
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
    dtype = tf.as_dtype(tensor.dtype)
    if dtype == tf.string:  # NumPy cannot read TensorFlow's packed strings.
        with tf.device(nodes.HOST):
            return eager.to_array(tf.io.parse_tensor(tensor.SerializeToString(), dtype))
    if content := tensor.tensor_content:
        shape = [dimension.size for dimension in tensor.tensor_shape.dim]
        return np.frombuffer(content, dtype.as_numpy_dtype).reshape(shape)
    return tf.make_ndarray(tensor)


def unpack(dataset: Dataset) -> tuple[Blob, list[np.ndarray]]:
    """Returns the graph that makes `dataset`, and that graph's arguments."""
    try:
        recipe = pb.Recipe.FromString(bytes(dataset.recipe.data))
    except DecodeError:
        raise Malformed("A dataset's recipe cannot be read.") from None
    blobs = Blobs((part.digest, part) for part in dataset.parts)
    constants = [values.decode_tensor(tensor, blobs) for tensor in recipe.constants]
    return blobs.resolve(recipe.graph), constants


@dataclasses.dataclass(frozen=True)
class Randomness:
    """What can make a dataset graph's elements differ from one run to the next."""

    external: bool
    seeds: tuple[tuple[int, int], ...] = ()  # The arguments that seed each shuffle.

    @classmethod
    def of(cls, graph: GraphDef) -> "Randomness":
        position = {node.name: node.attr["index"].i for node in nodes.arguments(graph)}
        seeds, others = [], [n for f in graph.library.function for n in f.node_def]
        for node in graph.node:
            if node.op == "ShuffleDatasetV3" and set(node.input[2:4]) <= set(position):
                seeds.append((position[node.input[2]], position[node.input[3]]))
            else:
                others.append(node)
        return cls(any(_varies(node.op) for node in others), tuple(seeds))

    def is_absent(self, constants: list[np.ndarray]) -> bool:
        """Whether the elements are the same on every run. Seeds of 0 mean unseeded."""
        seeded = (constants[first] or constants[second] for first, second in self.seeds)
        return not self.external and all(seeded)


def _varies(op: str) -> bool:
    if op in _REPEATABLE or op.startswith("Stateless"):
        return False
    return nodes.is_stateful(op) or any(
        word in op for word in ("Shuffle", "Random", "Sampling", "File")
    )
