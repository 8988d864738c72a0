"""Finds where a network looks up rows by id, from the ops that it runs."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator

import tensorflow as tf
from tensorflow import keras
from tensorflow.core.protobuf.device_properties_pb2 import NamedDevice
from tensorflow.python.grappler import cluster, tf_optimizer

from tffrun.apps.training import networks

_GATHERS = {"Gather", "GatherV2", "GatherNd", "ResourceGather", "ResourceGatherNd"}
_READ_ONLY_A_SHAPE = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}
_INPUT, _OUTPUT = "tffrun_input", "tffrun_output"


@dataclasses.dataclass(frozen=True)
class Lookup:
    """Ids must be at least 0 and less than `rows`.

    Attributes:
        op: The op's name, which starts with those of the layers around it.
        ids: The name of the tensor that holds them.
    """

    op: str
    rows: int
    ids: str


@dataclasses.dataclass(frozen=True)
class Lookups:
    """The lookups whose ids follow from the input, whatever the weights are.

    Those inside a loop or a branch are not found.

    Attributes:
        takes_integers: Whether the network turns its input into integers before any
            weight has touched it, so that scaling the input would spoil it.
        graph: The part of the network that computes the ids. It has no variables.
    """

    found: tuple[Lookup, ...]
    takes_integers: bool
    graph: tf.compat.v1.GraphDef

    def strays(self, x: tf.Tensor) -> tf.Tensor:
        """A pair a lookup: a batch's lowest id below 0, and its highest past the rows.

        Each is 0 if there is none, so ids in range are not disclosed.
        """
        if tf.executing_eagerly():  # An import needs a graph.
            return tf.compat.v1.wrap_function(lambda: self.strays(x), [])()
        names = [lookup.ids for lookup in self.found]
        # The identity brings `x` into this graph, which an import does not do.
        inputs = {_INPUT: tf.identity(tf.cast(x, tf.float32))}
        imported = tf.graph_util.import_graph_def(self.graph, inputs, names)
        extremes = []
        for lookup, ids in zip(self.found, imported, strict=True):
            ids = tf.concat([tf.reshape(tf.cast(ids, tf.int64), [-1]), [0]], 0)
            highest = tf.reduce_max(ids)
            highest *= tf.cast(highest >= lookup.rows, tf.int64)
            extremes.append(tf.stack([tf.reduce_min(ids), highest]))
        return tf.reshape(extremes, [-1, 2])


def find(network: keras.Model, shape: networks.Shape) -> Lookups:
    """`shape` is that of one record, as the network takes it."""
    graph, initializers = _trace(network, shape)
    x = graph.get_operation_by_name(_INPUT)
    ops = _ancestors([graph.get_operation_by_name(_OUTPUT)])
    fed = _descendants([x], lambda op: op.type not in _READ_ONLY_A_SHAPE)
    learned = _descendants(op for op in ops if op.type == "VarHandleOp")

    found, sources = [], [x]
    for op in (op for op in graph.get_operations() if op in ops):
        if op.type not in _GATHERS or op.inputs[1].op in learned:
            continue
        # Dense and others gather from shapes, which no record can upset.
        if op.inputs[1].op in fed or op.outputs[0].dtype.is_floating:
            with graph.as_default():
                for ids, rows in _ids_and_rows(op):
                    if rows is not None:
                        found.append(Lookup(op.name, rows, ids.name))
                        sources.append(ids.op)
    takes_integers = any(
        op.type == "Cast"
        and op.inputs[0].dtype.is_floating
        and op.outputs[0].dtype.is_integer
        for op in (ops & fed) - learned
    )
    return Lookups(tuple(found), takes_integers, _cut(graph, sources, initializers))


def _trace(
    network: keras.Model, shape: networks.Shape
) -> tuple[tf.Graph, list[tf.Operation]]:
    """The forward pass with its calls inlined, and the ops that fill its tables."""
    with tf.Graph().as_default():
        x = tf.compat.v1.placeholder(tf.float32, [None, *shape], _INPUT)
        tf.identity(networks.clone(network)(x, training=False), _OUTPUT)
        tables = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.TABLE_INITIALIZERS)
        meta_graph = tf.compat.v1.train.export_meta_graph(collection_list=[])
    names = [table.name for table in tables]
    inlined = _inline(meta_graph, [_INPUT, _OUTPUT, *names])
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(inlined, name="")
    return graph, [graph.get_operation_by_name(name) for name in names]


def _inline(
    meta_graph: tf.compat.v1.MetaGraphDef, kept: list[str]
) -> tf.compat.v1.GraphDef:
    meta_graph.collection_def["train_op"].node_list.value[:] = kept
    config = tf.compat.v1.ConfigProto()
    config.experimental.use_tfrt = True  # Or loops and branches would be taken apart.
    options = config.graph_options.rewrite_options
    options.optimizers.append("function")
    options.function_optimization = options.AGGRESSIVE
    options.min_graph_nodes = -1
    # Grappler's default cluster opens a session, which would take this host's GPUs.
    cpu = NamedDevice(name="/device:CPU:0", properties={"type": "CPU"})
    on_paper = cluster.Cluster(devices=[cpu])
    return tf_optimizer.OptimizeGraph(config, meta_graph, cluster=on_paper)


def _ids_and_rows(gather: tf.Operation) -> Iterator[tuple[tf.Tensor, int | None]]:
    """A pair for each axis that is indexed."""
    table, ids = gather.inputs[:2]
    if table.dtype == tf.resource:
        table = tf.raw_ops.ReadVariableOp(resource=table, dtype=gather.outputs[0].dtype)
    if table.shape.rank is None:
        return
    if gather.type.endswith("Nd"):
        for axis in range(ids.shape[-1] or 0):
            yield ids[..., axis], table.shape[axis]
    elif gather.type == "GatherV2":
        if (along := tf.get_static_value(gather.inputs[2])) is not None:
            yield ids, table.shape[int(along)]
    elif gather.type == "ResourceGather":
        yield ids, table.shape[gather.get_attr("batch_dims")]
    else:
        yield ids, table.shape[0]


def _cut(
    graph: tf.Graph, outputs: list[tf.Operation], initializers: list[tf.Operation]
) -> tf.compat.v1.GraphDef:
    """What `outputs` are computed from. It fills its tables itself."""
    kept = _ancestors(outputs)
    fills = {op.inputs[0]: op for op in initializers if op.inputs[0].op in kept}
    kept |= _ancestors(fills.values())
    whole = graph.as_graph_def()
    part = tf.compat.v1.GraphDef(versions=whole.versions)
    for op in (op for op in graph.get_operations() if op in kept):
        node = part.node.add()
        node.CopyFrom(op.node_def)
        node.attr.pop("_class", None)  # It would tie the ids to a variable's device.
        node.input[:] = [name for name in node.input if not name.startswith("^")]
        node.input.extend(
            f"^{fills[table].name}" for table in op.inputs if fills.get(table, op) != op
        )
        if any(value.HasField("func") for value in node.attr.values()):
            part.library.CopyFrom(whole.library)
    return part


def _ancestors(ops: Iterable[tf.Operation]) -> set[tf.Operation]:
    return _reach(ops, lambda op: (tensor.op for tensor in op.inputs))


def _descendants(
    ops: Iterable[tf.Operation], through: Callable[[tf.Operation], bool] = bool
) -> set[tf.Operation]:
    return _reach(
        ops, lambda op: filter(through, (c for t in op.outputs for c in t.consumers()))
    )


def _reach(
    ops: Iterable[tf.Operation],
    neighbours: Callable[[tf.Operation], Iterable[tf.Operation]],
) -> set[tf.Operation]:
    reached: set[tf.Operation] = set()
    waiting = list(ops)
    while waiting:
        if (op := waiting.pop()) not in reached:
            reached.add(op)
            waiting.extend(neighbours(op))
    return reached
