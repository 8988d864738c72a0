"""The graph that reads a dataset into the ready batches of `batches`."""

from collections.abc import Sequence

import tensorflow as tf
from tensorflow.core.framework.dataset_options_pb2 import Options
from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun.graphs import importing

_BYTES_TO_HOLD_A_TENSOR = 256


def batch_reader(dtypes: Sequence[int]) -> GraphDef:
    """Returns a graph that reads a dataset into batches.

    It takes the dataset and a limit in bytes, at which it stops. It gives the bytes
    read, the count and the lists.
    """
    dtypes = [tf.as_dtype(dtype) for dtype in dtypes]
    structure = {"output_types": dtypes, "output_shapes": [None] * len(dtypes)}
    # Optimising a pipeline takes longer than reading a client's data once.
    options = Options(
        optimization_options={"apply_default_optimizations": False},
        autotune_options={"enabled": False},
    ).SerializeToString()

    @tf.function(autograph=False)
    def read(dataset: tf.Tensor, limit: tf.Tensor) -> list[tf.Tensor]:
        dataset = tf.raw_ops.OptionsDataset(
            input_dataset=dataset, serialized_options=options, **structure
        )
        iterator = tf.raw_ops.AnonymousIteratorV3(**structure)
        tf.raw_ops.MakeIterator(dataset=dataset, iterator=iterator)

        def fetch() -> tf.Tensor:
            return tf.raw_ops.IteratorGetNextAsOptional(iterator=iterator, **structure)

        def unfinished(
            optional: tf.Tensor, size: tf.Tensor, *_: tf.Tensor
        ) -> tf.Tensor:
            return tf.raw_ops.OptionalHasValue(optional=optional) & (size < limit)

        def append(
            optional: tf.Tensor, size: tf.Tensor, count: tf.Tensor, *lists: tf.Tensor
        ) -> list[tf.Tensor]:
            element = tf.raw_ops.OptionalGetValue(optional=optional, **structure)
            longer = [
                tf.raw_ops.TensorListPushBack(input_handle=items, tensor=item)
                for items, item in zip(lists, element, strict=True)
            ]
            return [fetch(), size + sum(map(_bytes, element)), count + 1, *longer]

        empty = [
            tf.raw_ops.EmptyTensorList(
                element_shape=-1, max_num_elements=-1, element_dtype=dtype
            )
            for dtype in dtypes
        ]
        start = [fetch(), tf.constant(0, tf.int64), tf.constant(0), *empty]
        return tf.while_loop(unfinished, append, start)[1:]

    return importing.close_function(
        read, tf.TensorSpec([], tf.variant), tf.TensorSpec([], tf.int64)
    )


def _bytes(tensor: tf.Tensor) -> tf.Tensor:
    count = tf.size(tensor, tf.int64)
    if tensor.dtype == tf.string:
        text = tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.int64))
        return text + count * 24 + _BYTES_TO_HOLD_A_TENSOR
    return count * tensor.dtype.size + _BYTES_TO_HOLD_A_TENSOR
