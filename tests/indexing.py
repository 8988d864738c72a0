"""A use of each kind of op that takes indices."""

import numpy as np
import tensorflow as tf

raw = tf.raw_ops

TABLE = np.arange(12, dtype="f4").reshape(3, 4)
ROW = np.ones([1, 4], "f4")
ZERO = np.zeros([1], np.int64)


def pair(index):
    """Returns the coordinates of one cell of the table, whose column is `index`."""
    return tf.stack([ZERO, index], 1)


def updated(update):
    def use(index):
        variable = tf.Variable(TABLE)
        with tf.control_dependencies([update(variable.handle, index)]):
            return variable.read_value()

    return use


def slot():
    return tf.Variable(np.ones_like(TABLE)).handle


def segments(index):
    return tf.cast(index, tf.int32)


# Each takes a vector of one index. With it comes the last index in range, if any is.
USES = {
    "SparseSoftmaxCrossEntropyWithLogits": (
        lambda i: tf.nn.sparse_softmax_cross_entropy_with_logits(i, TABLE[:1]),
        3,
    ),
    "Gather": (lambda i: raw.Gather(params=TABLE, indices=i), 2),
    "GatherV2": (lambda i: tf.gather(TABLE, i), 2),
    "GatherV2 of int32": (lambda i: tf.gather(TABLE.astype("i4"), segments(i)), 2),
    "GatherV2 on the last axis": (lambda i: tf.gather(TABLE, i[0], axis=-1), 3),
    "GatherV2 by batch": (lambda i: tf.gather(TABLE[:1], [i], batch_dims=1), 3),
    "GatherNd": (lambda i: tf.gather_nd(TABLE, pair(i)), 3),
    "GatherNd of rows": (lambda i: tf.gather_nd(TABLE, [i]), 2),
    "ResourceGather": (lambda i: tf.Variable(TABLE).sparse_read(i), 2),
    "ResourceGather by batch": (
        lambda i: raw.ResourceGather(
            resource=tf.Variable(ROW).handle, indices=[i], dtype="float32", batch_dims=1
        ),
        3,
    ),
    "ResourceGatherNd": (lambda i: tf.Variable(TABLE).gather_nd(pair(i)), 3),
    "ScatterNd": (lambda i: tf.scatter_nd([i], ROW, np.int64([3, 4])), 2),
    "ScatterNdNonAliasingAdd": (
        lambda i: raw.ScatterNdNonAliasingAdd(input=TABLE, indices=[i], updates=ROW),
        2,
    ),
    "TensorScatterUpdate": (lambda i: tf.tensor_scatter_nd_update(TABLE, [i], ROW), 2),
    "TensorScatterMax": (lambda i: tf.tensor_scatter_nd_max(TABLE, pair(i), [9]), 3),
    "ResourceScatterAdd": (
        updated(
            lambda v, i: raw.ResourceScatterAdd(resource=v, indices=i, updates=ROW)
        ),
        2,
    ),
    "ResourceScatterNdUpdate": (
        updated(
            lambda v, i: raw.ResourceScatterNdUpdate(ref=v, indices=[i], updates=ROW)
        ),
        2,
    ),
    "ResourceSparseApplyAdagrad": (
        updated(
            lambda v, i: raw.ResourceSparseApplyAdagrad(
                var=v, accum=slot(), lr=0.1, grad=ROW, indices=i
            )
        ),
        2,
    ),
    "SegmentSum": (lambda i: tf.math.segment_sum(ROW, i), None),
    "UnsortedSegmentSum": (lambda i: tf.math.unsorted_segment_sum(ROW, i, 3), 2),
    "SparseSegmentSum": (lambda i: tf.sparse.segment_sum(TABLE, i, [0]), 2),
    "SparseSegmentMeanWithNumSegments": (
        lambda i: tf.sparse.segment_mean(TABLE, [0], i, num_segments=2),
        1,
    ),
    "SparseSegmentSumGrad": (
        lambda i: raw.SparseSegmentSumGrad(
            grad=ROW, indices=i, segment_ids=[0], output_dim0=3
        ),
        2,
    ),
    "SparseSegmentSqrtNGradV2": (
        lambda i: raw.SparseSegmentSqrtNGradV2(
            grad=TABLE, indices=[0], segment_ids=i, dense_output_dim0=5
        )[0],
        2,
    ),
    "SparseTensorDenseMatMul": (
        lambda i: tf.sparse.sparse_dense_matmul(
            tf.SparseTensor(pair(i), [1.0], [1, 3]), TABLE
        ),
        2,
    ),
    "SparseToDense": (
        lambda i: tf.sparse.to_dense(
            tf.SparseTensor(pair(i), [1.0], [1, 3]), validate_indices=False
        ),
        2,
    ),
    "DynamicPartition": (
        lambda i: tf.concat(tf.dynamic_partition(ROW, segments(i), 2), 0),
        1,
    ),
    "Bincount": (
        lambda i: raw.Bincount(arr=segments(i), size=3, weights=ROW[0, :1]),
        None,
    ),
    "DenseBincount": (
        lambda i: raw.DenseBincount(input=i, size=np.int64(3), weights=ROW[0, :1]),
        None,
    ),
    "ReverseSequence": (lambda i: tf.reverse_sequence(TABLE[:1], i, 1, 0), 4),
}
