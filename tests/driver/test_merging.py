import itertools

import pytest

from tffrun.driver.merging import MergeTree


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
