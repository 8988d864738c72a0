"""The streams of random numbers that follow from a run's --seed."""

import enum

import numpy as np


class Draw(enum.IntEnum):
    """What is drawn from --seed. Each has its own stream, so none shifts another."""

    PARTITION = 1
    HOLD_OUT = 2
    WEIGHTS = 3
    COHORT = 4
    SHUFFLE = 5
    TRAINING = 7
    EVALUATION = 8
    SAMPLE = 9
    GROUPS = 10
    TEST_OWNERS = 11
    FINE_TUNING = 12

    def rng(self, seed: int, round_: int = 0) -> np.random.Generator:
        return np.random.default_rng([int(self), round_, seed])

    def seed(self, seed: int, round_: int = 0) -> int:
        return int(self.rng(seed, round_).integers(1, 2**31 - 1))
