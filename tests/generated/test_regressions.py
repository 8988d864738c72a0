"""The smallest programs for the faults that were found. Shrunk programs go here."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tests.computations import INTEGERS
from tests.generated.checking import Checker, connected
from tests.generated.programs import Part, Program
from tests.in_process import graph_of
from tffrun.graphs import effects, pipeline

CALLED_TWICE = (Part("call", 1, (Part("seeded_draw", 13),)),)
UNSEEDED_MAP = (Part("map", 0, (Part("unseeded_draw", 13),)),)
READS = {
    "seeded_shuffle_outside_a_tf_function_starts_over_for_each_reduce": Part(
        "read_twice", stages=(Part("seeded_shuffle", 1),)
    ),
    "two_calls_in_a_reduce_share_a_generator": Part("reduce", steps=CALLED_TWICE),
    "two_calls_in_a_map_share_a_generator": Part(
        "reduce", stages=(Part("map", 0, CALLED_TWICE),)
    ),
    "pipeline_with_keyed_draws_can_be_optimised": Part("reduce", stages=UNSEEDED_MAP),
}


@pytest.mark.parametrize("name", READS)
def test_read(addresses, stock, name):
    program = Program((5,), (), (Part("work", steps=(READS[name],)),))

    with connected(fast=addresses[:1], plain=addresses[:1]) as clusters:
        assert Checker(clusters, stock).disagreement(program) is None


def test_seeded_draw_that_a_step_calls_lets_the_graph_stay_loaded():
    @tf.function
    def forward_pass(total, _):
        return total + tf.random.uniform([], seed=1)

    @tff.tensorflow.computation(INTEGERS)
    def train(dataset):
        return dataset.reduce(np.float32(0), lambda *given: forward_pass(*given))

    draft = pipeline.begin(graph_of(train), pipeline.Target(rewrites=True))

    assert effects.Effect.SEEDED in draft.effects.all
    assert effects.Effect.SEEDED not in effects.of(draft.graph).all
    assert list(draft.batchable) == [0]


def test_seeded_draw_in_sequence_reduce_moves_on_from_element_to_element(addresses):
    """Stock's first call gives the same. Its later calls do not start over."""

    def draw():
        return tf.random.uniform([], 10, 100, tf.int64, seed=3)

    @tff.tensorflow.computation(np.int64, np.int64)
    def append(digits, _):
        return 100 * digits + draw()

    @tff.federated_computation(INTEGERS)
    def reduce(dataset):
        return tff.sequence_reduce(dataset, np.int64(0), append)

    in_turn = tf.function(draw)
    expected = int("".join(str(int(in_turn())) for _ in range(6)))

    with connected(fast=addresses[:1]):
        assert [reduce(tf.data.Dataset.range(6)) for _ in range(2)] == [expected] * 2
