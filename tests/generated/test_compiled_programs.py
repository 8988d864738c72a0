"""Generated programs of numbers give one answer: compiled, vectorised or plain.

`TFFRUN_TEST_SEEDS=100:400` runs other seeds.
"""

import random

import numpy as np
import pytest
import tensorflow as tf

from tests.compiled import both
from tests.generated.test_generated_programs import seeds

WIDTH = 4


def _rows(x):
    return tf.shape(x)[0]


def _recur(x, y):
    def turn(n, x):
        return n + 1, tf.tanh(x - tf.reduce_mean(x, 0) / 2)

    return tf.while_loop(lambda n, _: n < y[0] + 1, turn, (np.int64(0), x))[1]


def _seeded(x, _):
    with tf.control_dependencies([x]):  # Or else two draws would race.
        return x + tf.random.normal(tf.shape(x), seed=1)


# Each takes a batch and its labels, and gives a batch of the same shape.
LAYERS = [
    lambda x, y: x - tf.reduce_mean(x, 0),
    lambda x, y: x / (1 + tf.math.reduce_variance(x)),
    lambda x, y: tf.transpose(tf.nn.softmax(tf.transpose(x))),
    lambda x, y: tf.nn.softmax(tf.matmul(x, x, transpose_b=True)) @ x,
    lambda x, y: x * tf.cast(_rows(x), tf.float32) / 4,
    lambda x, y: x + tf.cast(tf.range(_rows(x)), tf.float32)[:, None],
    lambda x, y: x + x[0] - tf.reduce_max(x, 0),
    lambda x, y: x + tf.gather(tf.math.unsorted_segment_sum(x, y, 3), y),
    lambda x, y: x + tf.gather(x, y % tf.cast(_rows(x), tf.int64)),
    lambda x, y: tf.reshape(tf.reshape(x, [-1, 2])[:, ::-1], [-1, WIDTH]),
    lambda x, y: tf.cond(y[0] > 0, lambda: tf.sin(x), lambda: x * tf.reduce_min(x)),
    lambda x, y: tf.nn.dropout(x, 0.3),
    _recur,
    _seeded,
    # These move rows, so that the step cannot be padded.
    lambda x, y: x + tf.cumsum(x) / 3,
    lambda x, y: x[::-1],
]
PIPELINES = [
    lambda d: d,
    lambda d: d,
    lambda d: d.repeat(2),
    lambda d: d.shuffle(4, seed=1),
    lambda d: d.shuffle(4).take(2),
    lambda d: d.unbatch().shuffle(9, seed=2).repeat(2).batch(3),
    lambda d: d.map(lambda x, y: (tf.nn.dropout(x, 0.5), y)),
]


def by_reduce(dataset, step, state):
    return dataset.reduce(state, step)


@tf.autograph.to_graph
def by_iterator(dataset, step, state):
    with tf.control_dependencies([state[1]]):  # Or else two would race for a shuffle.
        batches = iter(dataset)
    for batch in batches:
        state = step(state, batch)
    return state


@tf.autograph.to_graph
def by_for(dataset, step, state):
    for batch in dataset:
        state = step(state, batch)
    return state


def generate(dice):
    """Returns a function of a dataset, which trains a little model."""
    layers = dice.choices(
        LAYERS, [3] * (len(LAYERS) - 2) + [1, 1], k=dice.randint(1, 4)
    )
    pipeline, loop = (
        dice.choice(PIPELINES),
        dice.choice([by_reduce, by_iterator, by_for]),
    )
    if loop is by_for:  # There, a seeded draw keeps its kernel's generator.
        layers = [layer for layer in layers if layer is not _seeded]
    epochs = dice.choice(["one", "one", "two", "looped", "as many as it likes"])

    def function(dataset):
        held = tf.Variable(tf.ones(WIDTH))

        @tf.autograph.experimental.do_not_convert
        def step(state, batch):
            x, y = batch[0] * held, batch[1]
            for layer in layers:
                x = tf.ensure_shape(layer(x, y), [None, WIDTH])
            held.assign_sub(tf.reduce_mean(tf.tanh(x), 0) / 10)
            return state[0] + tf.reduce_sum(y), state[1] / 2 + both.digest(x)

        @tf.function(autograph=False)
        def train(dataset):
            dataset = pipeline(dataset)
            state = loop(dataset, step, (tf.constant(0, tf.int64), tf.constant(0.0)))
            if epochs == "two":
                state = loop(dataset, step, state)
            elif epochs != "one":
                more = 2 if epochs == "looped" else tf.cast(state[0] % 3, tf.int32)
                _, state = tf.while_loop(
                    lambda n, _: n < more,
                    lambda n, state: (n + 1, loop(dataset, step, state)),
                    (0, state),
                )
            return state, held * 2

        return train(dataset)

    return function


@pytest.mark.parametrize("seed", seeds([1, 3, 6, 7, 8, 10, 12, 15]))
def test_compiled_engine_agrees_with_the_plain_path(seed):
    dice = random.Random(seed)
    function = generate(dice)
    sizes = [dice.choice([0, 1, 3, 4, 6, 7, 11]) for _ in range(dice.randint(1, 4))]
    datasets = list(
        map(dice.choice(PIPELINES), both.clients(sizes, dice.choice([4, 5])))
    )
    worker = both.new_worker(both.VECTORISED if seed % 2 else both.CPU)

    assert both.agree(both.assigned(function, datasets), worker).compiled == len(sizes)
