"""Finds where a network looks up rows by id, from the ops that it runs."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from tffrun.modeling import dataflow
from tffrun.modeling.detached import Detached

_GATHERS = {"Gather", "GatherV2", "GatherNd", "ResourceGather", "ResourceGatherNd"}


@dataclasses.dataclass(frozen=True)
class Lookup:
    """Ids must be at least 0 and less than `rows`.

    Attributes:
        op: The op's name, which starts with those of the layers around it.
    """

    op: str
    rows: int


@dataclasses.dataclass(frozen=True)
class Lookups:
    """The lookups whose ids follow from the inputs, whatever the weights are.

    Those inside a loop or a branch are not found.

    Attributes:
        ids: Computes each one's ids from the network's inputs.
    """

    found: tuple[Lookup, ...]
    ids: Callable[[Sequence[tf.Tensor]], list[tf.Tensor]]

    def strays(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        """A pair a lookup: a batch's lowest id below 0, and its highest past the rows.

        Each is 0 if there is none, so ids in range are not disclosed.
        """
        extremes = []
        for lookup, ids in zip(self.found, self.ids(inputs), strict=True):
            ids = tf.concat([tf.reshape(tf.cast(ids, tf.int64), [-1]), [0]], 0)
            highest = tf.reduce_max(ids)
            highest *= tf.cast(highest >= lookup.rows, tf.int64)
            extremes.append(tf.stack([tf.reduce_min(ids), highest]))
        return tf.reshape(extremes, [-1, 2])


def find(forward: Detached) -> Lookups:
    flow = dataflow.Dataflow(forward)
    fed = dataflow.fed_by(flow.inputs)
    found, tensors = [], []
    for op in flow.ops:
        if op.type not in _GATHERS or op.inputs[1].op in flow.learned:
            continue
        # Dense and others gather from shapes, which no record can upset.
        if op.inputs[1].op in fed or op.outputs[0].dtype.is_floating:
            name = op.name.removeprefix("StatefulPartitionedCall/")
            with flow.graph.as_default():
                for ids, rows in _ids_and_rows(op):
                    if rows is not None:
                        found.append(Lookup(name, rows))
                        tensors.append(ids)
    return Lookups(tuple(found), flow.part(tensors))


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
