"""What the one analysis says of graphs whose effects are known by hand."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tests.computations import INTEGERS, Dataset, total
from tests.in_process import graph_of
from tffrun.graphs import effects
from tffrun.graphs.effects import Effect, Effects
from tffrun.graphs.ir import outline

PLACES = {
    "top": lambda f: f(),
    "call": lambda f: tf.function(f)(),
    "branch": lambda f: tf.cond(tf.Variable(True), f, lambda: 0.0),
    "loop": lambda f: tf.while_loop(lambda x: x < 1, lambda x: [x + f()], [0.0])[0],
}


def after(op):
    with tf.control_dependencies([op]):
        return tf.identity(1.0)


def of(function, *types):
    return effects.of(graph_of(tff.tensorflow.computation(function, *types)))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "body, expected",
    [
        (lambda: tf.random.stateless_normal([], [1, 2]), Effect.NONE),
        (lambda: tf.random.normal([]), Effect.UNSEEDED),
        (lambda: tf.random.normal([], seed=1), Effect.SEEDED),
        (lambda: tf.cast(tf.timestamp(), tf.float32), Effect.CLOCK),
        (lambda: after(tf.io.matching_files("*")), Effect.FILES),
        (lambda: after(tf.print("hello")), Effect.PRINTS),
        (lambda: after(tf.raw_ops.MapSize(dtypes=[tf.int32])), Effect.UNKNOWN),
    ],
)
def test_effect_is_found_wherever_it_is(place, body, expected):
    assert of(lambda: PLACES[place](body)) == Effects(when_called=expected)


def test_own_variables_and_assertions_are_no_effects():
    def count(x):
        return after(tf.debugging.assert_positive(tf.Variable(1).assign_add(x)))

    assert of(count, np.int32) == Effects()


@pytest.mark.parametrize("in_a_function", [False, True])
@pytest.mark.parametrize(
    "pipeline, expected",
    [
        (lambda d: d.map(tf.square).batch(2).repeat(2).cache(), Effect.NONE),
        (lambda d: d.shuffle(9, seed=1), Effect.NONE),
        (lambda d: d.shuffle(9), Effect.UNSEEDED),
        (lambda d: d.flat_map(lambda n: Dataset.range(n).shuffle(9)), Effect.UNSEEDED),
        (lambda d: Dataset.sample_from_datasets([d, d]), Effect.UNSEEDED),
        (lambda d: d.map(lambda _: tf.random.uniform([], seed=1)), Effect.SEEDED),
        (lambda d: d.map(lambda _: tf.timestamp()), Effect.CLOCK),
        (lambda d: d.cache("file"), Effect.FILES),
        (lambda d: tf.data.TextLineDataset("file"), Effect.FILES),
    ],
)
def test_effects_of_a_pipeline_wait_until_it_is_read(pipeline, expected, in_a_function):
    function = tf.function(pipeline, autograph=False) if in_a_function else pipeline

    assert of(lambda d: function(d), INTEGERS) == Effects(when_read=expected)


def test_dataset_op_that_is_not_listed_is_unknown():
    def odd(dataset):
        variant = tf.raw_ops.NonSerializableDataset(
            input_dataset=tf.data.experimental.to_variant(dataset),
            output_types=[tf.int64],
            output_shapes=[[]],
        )
        return tf.data.experimental.from_variant(variant, dataset.element_spec)

    assert of(odd, INTEGERS).when_read == Effect.UNKNOWN


def test_only_a_call_that_reads_and_draws_nothing_can_run_again():
    def again(function):
        computation = tff.tensorflow.computation(function, INTEGERS)
        return effects.of(graph_of(computation)).can_run_again()

    assert again(lambda d: d.shuffle(9).map(lambda _: tf.timestamp()))
    assert not again(lambda d: Dataset.range(total(d)))
    assert not again(lambda d: Dataset.from_tensors(tf.timestamp()))


def test_outline_follows_what_a_graph_computes_and_not_its_names():
    def digest(name, factor):
        def scale(dataset):
            with tf.name_scope(name):
                summed = total(dataset.map(lambda x: x * factor))
                return after(tf.debugging.assert_positive(summed))

        return outline.digest(graph_of(tff.tensorflow.computation(scale, INTEGERS)))

    assert digest("a", 2) == digest("b", 2) != digest("a", 3)
