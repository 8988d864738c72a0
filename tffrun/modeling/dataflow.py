"""The ops that a network runs, and which of them its inputs and its weights reach."""

from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf
from tensorflow.core.protobuf.device_properties_pb2 import NamedDevice
from tensorflow.python.grappler import cluster, tf_optimizer

from tffrun.modeling import detached

Ops = set[tf.Operation]

_READ_ONLY_A_SHAPE = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}
_OUTPUT = "tffrun_output"


class Dataflow:
    """The forward pass with its calls inlined. Loops and branches stay closed.

    Attributes:
        ops: Those that the output needs, each after its inputs.
        learned: Those whose result depends on a weight.
    """

    def __init__(self, forward: detached.Detached) -> None:
        with tf.Graph().as_default() as graph:
            inputs, output = forward.in_this_graph()
            names = [each.op.name for each in inputs]
            tf.identity(output, _OUTPUT)
            tables = graph.get_collection(tf.compat.v1.GraphKeys.TABLE_INITIALIZERS)
            meta_graph = tf.compat.v1.train.export_meta_graph(collection_list=[])
        fills = [table.name for table in tables]
        with tf.Graph().as_default() as self.graph:
            inlined = _inline(meta_graph, [*names, _OUTPUT, *fills])
            for node in inlined.node:  # Those of a call are stale once it is pruned.
                node.attr.pop("_output_shapes", None)
            tf.graph_util.import_graph_def(inlined, name="")
        self.inputs = list(map(self.graph.get_operation_by_name, names))
        self._fills = list(map(self.graph.get_operation_by_name, fills))
        needed = _ancestors([self.graph.get_operation_by_name(_OUTPUT)])
        self.ops = [op for op in self.graph.get_operations() if op in needed]
        weights = (op for op in needed if op.type == "VarHandleOp")
        self.learned = _reach(weights, _consumers)

    def part(
        self, outputs: Sequence[tf.Tensor]
    ) -> Callable[[Sequence], list[tf.Tensor]]:
        """A function from the inputs to these tensors, which no weight may reach."""
        graph = self._cut([*self.inputs, *(tensor.op for tensor in outputs)])
        names, wanted = [op.name for op in self.inputs], [t.name for t in outputs]

        def run(inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            if tf.executing_eagerly():  # An import needs a graph.
                return tf.compat.v1.wrap_function(lambda: run(inputs), [])()
            # The identity brings a tensor into this graph, which an import does not do.
            given = dict(zip(names, map(tf.identity, inputs), strict=True))
            return tf.graph_util.import_graph_def(graph, given, wanted)

        return run

    def _cut(self, outputs: list[tf.Operation]) -> tf.compat.v1.GraphDef:
        """What `outputs` are computed from. It fills its tables itself."""
        kept = _ancestors(outputs)
        fills = {op.inputs[0]: op for op in self._fills if op.inputs[0].op in kept}
        kept |= _ancestors(fills.values())
        whole = self.graph.as_graph_def()
        part = tf.compat.v1.GraphDef(versions=whole.versions)
        for op in (op for op in self.graph.get_operations() if op in kept):
            node = part.node.add()
            node.CopyFrom(op.node_def)
            node.attr.pop("_class", None)  # It ties the ids to a variable's device.
            node.input[:] = [name for name in node.input if not name.startswith("^")]
            for table in map(_source, op.inputs):
                if table in fills and fills[table] != op:
                    node.input.append(f"^{fills[table].name}")
            if any(value.HasField("func") for value in node.attr.values()):
                part.library.CopyFrom(whole.library)
        return part


def fed_by(ops: Iterable[tf.Operation]) -> Ops:
    """Returns the ops that the values of `ops` reach, and not only their shapes."""
    return _reach(
        ops, lambda op: (c for c in _consumers(op) if c.type not in _READ_ONLY_A_SHAPE)
    )


def _source(tensor: tf.Tensor) -> tf.Tensor:
    return _source(tensor.op.inputs[0]) if tensor.op.type == "Identity" else tensor


def _consumers(op: tf.Operation) -> Iterable[tf.Operation]:
    return (consumer for tensor in op.outputs for consumer in tensor.consumers())


def _ancestors(ops: Iterable[tf.Operation]) -> Ops:
    return _reach(ops, lambda op: (tensor.op for tensor in op.inputs))


def _reach(
    ops: Iterable[tf.Operation],
    neighbours: Callable[[tf.Operation], Iterable[tf.Operation]],
) -> Ops:
    reached: Ops = set()
    waiting = list(ops)
    while waiting:
        if (op := waiting.pop()) not in reached:
            reached.add(op)
            waiting.extend(neighbours(op))
    return reached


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
