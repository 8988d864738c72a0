"""A client's unseeded draws follow from the seed, the call and its place."""

import asyncio
import functools

import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tests import models
from tests.computations import INTEGERS, Dataset, at_clients, integers, on_each_client

COUNT = 3000


def draw(*_):
    return tf.random.uniform([1], dtype=tf.float64)


def gather(dataset, each=lambda value: value):
    return dataset.reduce(
        tf.zeros([0], tf.float64), lambda seen, x: tf.concat([seen, each(x)], 0)
    )


def in_a_loop(body):
    return tf.while_loop(
        lambda i, _: i < 2,
        lambda i, seen: (i + 1, tf.concat([seen, body()], 0)),
        (0, tf.zeros([0], tf.float64)),
        shape_invariants=(tf.TensorShape([]), tf.TensorShape([None])),
    )[1]


def order(dataset):
    """A number that tells the orders of `Dataset.range` apart."""
    digits = lambda code, x: (code * 41 + tf.cast(x, tf.float64)) % (2**40 - 87)  # noqa: E731
    return dataset.reduce(tf.zeros([1], tf.float64), digits)


def read_twice(read, dataset):
    return tf.function(lambda: tf.concat([read(dataset), read(dataset)], 0))()


def coin(*_):
    return draw()[0] < 0.5


@tff.tensorflow.computation(INTEGERS, INTEGERS)
def everywhere(steps, shuffled):
    forty, called = Dataset.range(40), tf.function(draw)
    positive = tf.Variable(True)
    parts = [
        draw(),
        called(),
        called(),
        tf.cond(positive, draw, draw),
        in_a_loop(lambda: in_a_loop(draw)),
        gather(steps, lambda _: in_a_loop(called)),
        read_twice(gather, steps.map(draw).repeat(2)),
        gather(steps.map(draw, num_parallel_calls=2).prefetch(2)),
        gather(steps.flat_map(lambda _: Dataset.range(2).map(draw))),
        gather(steps.scan(0, lambda state, _: (state, draw()))),
        order(shuffled),
        read_twice(order, forty.shuffle(40)),
        read_twice(order, forty.shuffle(40).map(tf.identity)),
        in_a_loop(lambda: order(forty.shuffle(40))),
        read_twice(order, Dataset.range(80).filter(coin)),
        order(Dataset.sample_from_datasets([forty, forty.skip(1)])),
    ]
    return tf.concat(parts, 0)


def two_rounds(workers, **options):
    client = integers(1, 2), Dataset.range(40).shuffle(40)
    with tffrun.connect(workers, **options):
        one_round = lifted()
        return np.array([one_round([client] * 3) for _ in range(2)])


@functools.cache
def lifted():
    return on_each_client(everywhere)


@pytest.fixture(scope="module")
def expected(addresses):
    return two_rounds(addresses[:1], seed=7)


def test_no_two_draws_are_the_same_across_steps_clients_and_rounds(expected):
    assert expected.shape == (2, 3, 38)
    assert len(set(expected.flat)) == expected.size


@pytest.mark.parametrize("rewrites", [True, False])
def test_seed_fixes_every_draw_whoever_runs_it_and_however(
    addresses, expected, rewrites
):
    actual = two_rounds(addresses, seed=7, rewrites=rewrites)

    np.testing.assert_array_equal(actual, expected)


def test_another_device_draws_the_same(stand_in_address, expected):
    actual = two_rounds(stand_in_address, seed=7)

    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("seed", [8, None])
def test_another_seed_or_none_gives_other_draws(addresses, expected, seed):
    actual = two_rounds(addresses[:1], seed=seed)

    assert not set(actual.flat) & set(expected.flat)


one_draw = on_each_client(tff.tensorflow.computation(lambda _: draw()[0], np.int32))


def test_seeded_block_draws_as_a_new_cluster_with_that_seed_does(addresses, cluster):
    with tffrun.connect(addresses, seed=3):
        first, second = one_draw([0, 0]), one_draw([0, 0])

    async def concurrently():
        with tff.framework.get_context_stack().install(cluster.async_context):
            return await one_draw([0, 0])

    one_draw([0])
    with tffrun.seeded(3):
        assert [one_draw([0, 0]), asyncio.run(concurrently())] == [first, second]
    assert one_draw([0, 0]) not in (first, second)


def test_seed_must_be_an_integer(addresses):
    with pytest.raises(tffrun.Error, match="seed must be an integer or None, not '7'"):
        tffrun.connect(addresses, seed="7")


def test_servers_draws_and_session_tokens_follow_no_seed(cluster):
    at_server = tff.tensorflow.computation(lambda x: x + draw()[0], np.float64)
    token = tff.tensorflow.computation(
        lambda _: tff.framework.get_context_stack().current.session_token, np.float64
    )

    @tff.federated_computation(at_clients(np.float64))
    def noisy_sum(values):
        noisy = tff.federated_map(at_server, tff.federated_sum(values))
        return noisy, tff.federated_map(token, values)

    answers = []
    for _ in range(2):
        with tffrun.seeded(1):
            answers.append(noisy_sum([0.0]))

    assert answers[0][0] != answers[1][0]
    assert answers[0][1] != answers[1][1]


def test_shuffle_that_a_client_returns_is_redrawn_for_each_reader(cluster):
    shuffle = tff.tensorflow.computation(lambda d: d.shuffle(40), INTEGERS)
    halve = tff.tensorflow.computation(lambda d: d.map(lambda x: x // 2), INTEGERS)
    read = on_each_client(tff.tensorflow.computation(lambda d: order(d)[0], INTEGERS))

    (made,) = on_each_client(shuffle)([Dataset.range(40)])
    (passed_on,) = on_each_client(halve)([Dataset.range(40).shuffle(40)])

    assert len(set(read([made, made, passed_on, passed_on]))) == 4


SAMPLERS = {
    "uniform": lambda: tf.random.uniform([COUNT], 1, 3),
    "integer": lambda: tf.random.uniform([COUNT], 2, 9, tf.int32),
    "normal": lambda: tf.random.normal([COUNT], 1, 2),
    "truncated": lambda: tf.random.truncated_normal([COUNT]),
    "parameterised": lambda: tf.raw_ops.ParameterizedTruncatedNormal(
        shape=[2, COUNT], means=[0.0, 9], stdevs=1.0, minvals=[-1.0, 9], maxvals=11.0
    )[1],
    "categorical": lambda: tf.random.categorical([[0.0, 1, 2]], COUNT)[0],
    "gamma": lambda: tf.random.gamma([COUNT], [1.0, 4.0])[:, 1],
    "poisson": lambda: tf.random.poisson([COUNT], [1.0, 4.0])[:, 1],
    "shuffle": lambda: tf.random.shuffle(tf.range(2 * COUNT))[:COUNT],
    "bits": lambda: tf.raw_ops.NonDeterministicInts(shape=[COUNT]),
}


def test_each_sampler_repeats_and_keeps_its_distribution(cluster, stock):
    def sample(_):
        whole = tf.zeros([1, 0, 4])
        box = tf.image.sample_distorted_bounding_box(
            [99, 99, 1], whole, use_image_if_no_bounding_boxes=True
        )
        return [each() for each in SAMPLERS.values()], box[2]

    one_round = on_each_client(tff.tensorflow.computation(sample, np.int32))
    with tffrun.seeded(1):
        first, other = one_round([0, 0])
    with tffrun.seeded(1):
        (again,) = one_round([0])

    np.testing.assert_equal(again, first)
    assert not any(map(np.array_equal, *map(tf.nest.flatten, (first, other))))
    (stocks,) = stock(one_round, [0])
    for name, ours, theirs in zip(SAMPLERS, first[0], stocks[0], strict=True):
        assert ours.dtype == theirs.dtype
        assert scipy.stats.ks_2samp(ours, theirs).pvalue > 1e-8, name


def test_dropout_trains_to_the_same_bits_under_one_seed(addresses):
    process = models.fed_avg("dropout")
    cohort = [dataset.shuffle(9) for dataset in models.clients()]
    with tffrun.connect(addresses):
        state = process.initialize()

    def train(seed):
        with tffrun.connect(addresses, seed=seed):
            return models.train(process, state, cohort)[0]

    models.assert_close(train(1), train(1), 0)
    assert not np.array_equal(train(1)[0], train(2)[0])
