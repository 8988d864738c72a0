"""The graphs that read a dataset into flat arrays, some elements at a time."""

from collections.abc import Sequence

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun.graphs import importing
from tffrun.graphs.rewrites import batch_reader
from tffrun.plan.stages import Reading


def opener(dtypes: Sequence[int], reading: Reading) -> GraphDef:
    """Returns a graph that takes a dataset, and gives an iterator."""
    structure = batch_reader.structure_of(dtypes)

    @tf.function(autograph=False)
    def start(dataset: tf.Tensor) -> tf.Tensor:
        # As in `loops.IteratorSource`, a reduce gets a pipeline of its own.
        if reading is not Reading.ITERATOR:
            options = batch_reader.UNOPTIMISED if reading is Reading.ONLY else b""
            dataset = tf.raw_ops.OptionsDataset(
                input_dataset=dataset, serialized_options=options, **structure
            )
        iterator = tf.raw_ops.AnonymousIteratorV3(**structure)
        tf.raw_ops.MakeIterator(dataset=dataset, iterator=iterator)
        return iterator

    return importing.close_function(start, tf.TensorSpec([], tf.variant))


def reader(dtypes: Sequence[int], positions: Sequence[int]) -> GraphDef:
    """Returns a graph that takes an iterator, and a limit in bytes at which to stop.

    It gives the bytes read, which are under the limit only at the dataset's end, and
    the count of elements. Then, for the component at each of `positions`, it gives all
    the numbers, all the shapes, and each shape's rank.
    """

    def flatten(element: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        parts = (
            [tf.reshape(element[at], [-1]), tf.shape(element[at])] for at in positions
        )
        return [tensor for pair in parts for tensor in pair]

    @tf.function(autograph=False)
    def read(iterator: tf.Tensor, limit: tf.Tensor) -> list[tf.Tensor]:
        kept = [dtype for at in positions for dtype in (dtypes[at], tf.int32)]
        size, count, *lists = batch_reader.read(iterator, dtypes, limit, kept, flatten)
        results = [size, count]
        for number, (items, dtype) in enumerate(zip(lists, kept, strict=True)):
            joined, lengths = tf.raw_ops.TensorListConcatV2(
                input_handle=items,
                element_shape=[-1],
                leading_dims=tf.constant([], tf.int64),
                element_dtype=dtype,
            )
            results += [joined, lengths] if number % 2 else [joined]
        return results

    return importing.close_function(
        read, tf.TensorSpec([], tf.resource), tf.TensorSpec([], tf.int64)
    )
