"""Draws the batches of DP-SGD, in which each record is by chance and by itself."""

import collections
from typing import Any

import tensorflow as tf

from tffrun.modeling import detached
from tffrun.privacy.releases import DpSgd

# A batch has these beside the encoded columns, with a value for each row.
DRAWN, EXPECTED, NOISE = "drawn", "expected", "noise"
_MULTIPLE = 8


def spec(of_a_batch: Any) -> collections.OrderedDict:
    added = dict.fromkeys([DRAWN, EXPECTED, NOISE], tf.TensorSpec([None], tf.float32))
    return collections.OrderedDict(of_a_batch, **added)


def batches(records: Any, plan: DpSgd, noise: Any) -> tf.data.Dataset:
    """Takes all of a client's encoded records, and does what `DpSgd.release` says.

    A batch is filled up with rows in which `DRAWN` is 0. So none is empty, and there
    are few sizes for kernels to be made for.
    """
    count = tf.shape(records["y"], tf.int64)[0]
    steps = plan.epochs * ((count + plan.batch_size - 1) // plan.batch_size)
    steps = tf.minimum(steps, plan.most_steps) if plan.most_steps else steps
    expected = tf.minimum(count, plan.batch_size)

    def draw(_: tf.Tensor) -> collections.OrderedDict:
        with detached.without_seeds():
            chances = tf.random.uniform([count], dtype=tf.float64)
        rows = tf.where(chances < expected / count)[:, 0]
        filling = [[0, _MULTIPLE - tf.size(rows) % _MULTIPLE]]
        drawn = tf.pad(tf.ones_like(rows, tf.float32), filling)
        rows = tf.pad(rows, filling)
        batch = tf.nest.map_structure(lambda column: tf.gather(column, rows), records)
        added = {
            DRAWN: drawn,
            EXPECTED: tf.fill(tf.shape(drawn), tf.cast(expected, tf.float32)),
            NOISE: tf.fill(tf.shape(drawn), tf.cast(noise, tf.float32)),
        }
        return collections.OrderedDict(batch, **added)

    return tf.data.Dataset.range(steps).map(draw)
