"""Draws from the system's randomness, which no seed can fix and nobody can predict."""

import math
import os

import numpy as np
from scipy import special


def uniform(count: int) -> np.ndarray:
    """Returns numbers strictly between 0 and 1, with 52 random bits each."""
    bits = np.frombuffer(os.urandom(8 * count), np.uint64) >> 12
    return (bits + 0.5) / 2**52


def normal(*shape: int) -> np.ndarray:
    return np.asarray(special.ndtri(uniform(math.prod(shape))).reshape(shape))


def poisson_sample(count: int, rate: float) -> np.ndarray:
    """Picks each of `count` places by itself, with the chance `rate`."""
    return np.flatnonzero(uniform(count) < rate)
