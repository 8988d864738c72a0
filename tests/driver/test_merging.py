import itertools

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tests.in_process import graph_of
from tffrun.driver.merging import MergeTree, add_up
from tffrun.plan.blob import Blob
from tffrun.plan.passes import Routine


@pytest.mark.parametrize(
    "expected", ["0", "(01)", "((01)2)", "(((01)(23))4)", "(((01)(23))(45))"]
)
def test_shards_are_joined_alike_in_whatever_order_they_arrive(expected):
    count = sum(map(str.isdigit, expected))
    for order in itertools.permutations(range(count)):
        tree = MergeTree(lambda left, right: f"({left}{right})")
        for position in order:
            tree.add(position, count, str(position))
        assert tree.root == expected


def test_late_shard_holds_up_only_the_merges_above_it():
    merges = []
    tree = MergeTree(lambda left, right: merges.append(left) or left)

    for position in range(1, 64):
        tree.add(position, 64, position)

    assert len(merges) == 63 - 6


def merge_of(function, dtype=np.float32):
    """Its two arguments are at hand in the other order, after one that it ignores."""
    graph = graph_of(tff.tensorflow.computation(function, dtype, dtype))
    return Routine(Blob(graph.SerializeToString()), (2, 1))


def test_merge_that_only_adds_is_done_without_tensorflow():
    at_hand = [np.array(x, np.float32) for x in (100, 3e38, 2)]

    totals = add_up(merge_of(lambda a, b: (a + a, a + b, b + b)), at_hand)

    assert totals == [4, np.float32(3e38), np.inf]


def checked_sum(a, b):
    with tf.control_dependencies([tf.debugging.assert_positive(a)]):
        return a + b


@pytest.mark.parametrize(
    "function",
    [lambda a, b: a * b, lambda a, b: a + b + b, lambda a, b: (a + b, a), checked_sum],
)
def test_merge_that_does_more_is_left_to_tensorflow(function):
    assert add_up(merge_of(function), [np.array(1, np.float32)] * 3) is None


def test_adding_texts_is_left_to_tensorflow():
    merge = merge_of(lambda a, b: tf.raw_ops.Add(x=a, y=b), np.str_)

    assert add_up(merge, [np.array(b"x", object)] * 3) is None
