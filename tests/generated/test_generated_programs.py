"""Generated programs give one answer: fast or plain, on one worker or two, or on stock.

A test's id holds its seed. To run other seeds, and to shrink those that fail:

    TFFRUN_TEST_SEEDS=100:400 pytest tests/generated
    TFFRUN_TEST_SEEDS=123 TFFRUN_TEST_SHRINK=1 pytest tests/generated --timeout=0

Seeds that are named so also run on the stand-in device and on the other TensorFlow.
"""

import os

import pytest

from tests.generated.checking import Checker, connected
from tests.generated.generator import generate
from tests.generated.shrinking import shrink

# Cheap ones, with many kinds of part between them. The first has quick clients.
QUICK_SEEDS = 153, 34, 1128, 1, 10, 11, 12, 13, 21
QUICK_SEEDS_ELSEWHERE = (34,)


def seeds(default):
    if not (named := os.environ.get("TFFRUN_TEST_SEEDS")):
        return default
    first, _, stop = named.partition(":")
    return range(int(first), int(stop or int(first) + 1))


def check(seed, checker):
    program = generate(seed)
    print(f"Seed {seed} gives {program}")  # For a failure of any kind.
    if problem := checker.disagreement(program):
        if os.environ.get("TFFRUN_TEST_SHRINK"):
            program = shrink(program, checker.disagreement)
        pytest.fail(f"{problem}\nTFFRUN_TEST_SEEDS={seed}\n{program}", pytrace=False)


@pytest.mark.parametrize("seed", seeds(QUICK_SEEDS))
def test_fast_and_plain_paths_and_stock_agree(addresses, stock, seed):
    with connected(fast=addresses[:1], plain=addresses[:1], two=addresses) as clusters:
        check(seed, Checker(clusters, stock))


@pytest.mark.parametrize("seed", seeds(QUICK_SEEDS_ELSEWHERE))
def test_the_stand_in_device_agrees(addresses, stand_in_address, seed):
    other = [stand_in_address]
    with connected(fast=addresses[:1], other=other, plain=other) as clusters:
        check(seed, Checker(clusters, stock=None))
