"""The graph that reads a dataset into the ready batches of `batches`."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.dataset_options_pb2 import Options
from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun.graphs import importing

# Optimising a pipeline takes longer than reading a client's data once.
UNOPTIMISED = Options(
    optimization_options={"apply_default_optimizations": False},
    autotune_options={"enabled": False},
).SerializeToString()

BYTES_TO_HOLD_A_TENSOR = 256


def batch_reader(dtypes: Sequence[int]) -> GraphDef:
    """Returns a graph that reads a dataset into batches.

    It takes the dataset and a limit in bytes, at which it stops. It gives the bytes
    read, the count and the lists.
    """
    structure = structure_of(dtypes)

    @tf.function(autograph=False)
    def read_all(dataset: tf.Tensor, limit: tf.Tensor) -> list[tf.Tensor]:
        dataset = tf.raw_ops.OptionsDataset(
            input_dataset=dataset, serialized_options=UNOPTIMISED, **structure
        )
        iterator = tf.raw_ops.AnonymousIteratorV3(**structure)
        tf.raw_ops.MakeIterator(dataset=dataset, iterator=iterator)
        return read(iterator, dtypes, limit, dtypes, list)

    return importing.close_function(
        read_all, tf.TensorSpec([], tf.variant), tf.TensorSpec([], tf.int64)
    )


def structure_of(dtypes: Sequence[int]) -> dict[str, Any]:
    types = [tf.as_dtype(dtype) for dtype in dtypes]
    return {"output_types": types, "output_shapes": [None] * len(dtypes)}


def read(
    iterator: tf.Tensor,
    dtypes: Sequence[int],
    limit: tf.Tensor,
    kept: Sequence[int | tf.DType],
    keep: Callable[[Sequence[tf.Tensor]], list[tf.Tensor]],
) -> list[tf.Tensor]:
    """Traces the loop that reads until the end, or until `limit` bytes.

    Returns the bytes, the count, and a list for each tensor that `keep` makes of an
    element. Their dtypes are `kept`.
    """
    structure = structure_of(dtypes)

    def fetch() -> tf.Tensor:
        return tf.raw_ops.IteratorGetNextAsOptional(iterator=iterator, **structure)

    def push(
        optional: tf.Tensor, size: tf.Tensor, count: tf.Tensor, *lists: tf.Tensor
    ) -> list[tf.Tensor]:
        element = tf.raw_ops.OptionalGetValue(optional=optional, **structure)
        longer = [
            tf.raw_ops.TensorListPushBack(input_handle=items, tensor=item)
            for items, item in zip(lists, keep(element), strict=True)
        ]
        return [size + sum(map(_bytes, element)), count + 1, *longer]

    def has_value(optional: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.OptionalHasValue(optional=optional)

    def unfinished(optional: tf.Tensor, size: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
        return has_value(optional) & (size < limit)

    empty = [
        tf.raw_ops.EmptyTensorList(
            element_shape=-1, max_num_elements=-1, element_dtype=dtype
        )
        for dtype in kept
    ]
    start = [fetch(), tf.constant(0, tf.int64), tf.constant(0), *empty]
    state = tf.while_loop(unfinished, lambda *state: [fetch(), *push(*state)], start)
    # At the limit, one more is fetched already. A later call would miss it.
    return tf.while_loop(
        has_value, lambda *state: [tf.raw_ops.OptionalNone(), *push(*state)], state
    )[1:]


def _bytes(tensor: tf.Tensor) -> tf.Tensor:
    count = tf.size(tensor, tf.int64)
    if tensor.dtype == tf.string:
        text = tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.int64))
        return text + count * 24 + BYTES_TO_HOLD_A_TENSOR
    return count * tensor.dtype.size + BYTES_TO_HOLD_A_TENSOR
