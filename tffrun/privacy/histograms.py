"""Finds the common values of a column, and its scale, with differential privacy.

Each function takes values, and for each the number of the *unit* that it belongs to: a
record or a client. A unit adds a vector of L2 norm 1 to a histogram, which gets
Gaussian noise of `deviation`. So each histogram is one Gaussian mechanism.
"""

import math
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from tffrun.privacy import randomness

_MOST_VALUES_OF_A_UNIT = 1000


def common_values(
    values: np.ndarray,
    units: np.ndarray,
    deviation: float,
    delta: float,
    *,
    has_one_each: bool,
    least: int = 1,
) -> dict[Any, float]:
    """Returns the values whose noisy weight passes a threshold, with that weight.

    The chance that any value of only one unit's is among them is at most `delta`, as
    in Gopi et al., "Differentially Private Set Union" (2020).

    Args:
        has_one_each: Whether it is public that no unit has two values.
        least: A value that fewer units have is as unlikely to pass.
    """
    weights = _weights(values, units)
    noisy = weights + deviation * randomness.normal(len(weights))
    most = 1 if has_one_each else _MOST_VALUES_OF_A_UNIT
    threshold = max(least - 1, 1) - deviation * special.ndtri(delta / most)
    return dict(noisy[noisy > threshold].items())


def share_of(marks: np.ndarray, units: np.ndarray, deviation: float) -> float:
    """Returns the noisy sum of the share of each unit's marks that is set."""
    shares = pd.Series(marks, dtype=float).groupby(units).mean()
    return float(shares.sum() + deviation * randomness.normal())


def mean_and_deviation(
    values: np.ndarray,
    units: np.ndarray,
    count: int,
    deviation: float,
    delta: float,
    *,
    has_one_each: bool,
) -> tuple[float, float] | None:
    """Returns rough figures for `count` units, from two histograms.

    The first finds how large the values are, to a power of four. The second has even
    bins up to that size. It returns None if no size is common.
    """
    sizes = np.where(values == 0, -np.inf, np.ceil(np.frexp(values)[1] / 2))
    common = common_values(sizes, units, deviation, delta, has_one_each=has_one_each)
    if not common:
        return None
    if not (reach := 4.0 ** min(max(common), 250)):
        return 0.0, 1.0  # Most are 0.
    bins = 2 ** int(math.log2(np.clip(count / deviation / 1.5, 8, 4096)))
    width = 2 * reach / bins
    places = np.rint(np.clip(values, -reach, reach) / width).astype(int)
    every = np.arange(-bins // 2, bins // 2 + 1)
    weights = _weights(places, units).reindex(every, fill_value=0).to_numpy()
    noisy = weights + deviation * randomness.normal(len(every))
    # Noise alone seldom gets this high in any bin.
    is_real = noisy > -deviation * special.ndtri(0.02 / bins)
    if not is_real.any():
        return 0.0, reach / 2
    mean = np.average(every[is_real], weights=noisy[is_real])
    variance = np.average((every[is_real] - mean) ** 2, weights=noisy[is_real])
    # If these bins hold only a part of the units, they are the middle of a wider curve.
    covered = np.clip(noisy[is_real].sum() / count, 0.05, 0.99)
    of_curve = is_real.sum() / 2 / special.ndtri((1 + covered) / 2)
    return float(mean * width), max(
        math.sqrt(variance + 1 / 12), float(of_curve)
    ) * width


def _weights(values: np.ndarray, units: np.ndarray) -> pd.Series:
    """A unit gives each of its commonest values the root of that value's share."""
    codes, distinct = pd.factorize(values, sort=True)
    pairs, counts = np.unique(units * len(distinct) + codes, return_counts=True)
    owners, codes = np.divmod(pairs, max(len(distinct), 1))
    ranks = pd.Series(counts).groupby(owners).rank(method="first", ascending=False)
    counts = counts * (ranks <= _MOST_VALUES_OF_A_UNIT).to_numpy()
    roots = np.sqrt(counts / np.bincount(owners, counts)[owners])
    weights = pd.Series(np.bincount(codes, roots, len(distinct)), distinct)
    return weights[weights > 0]
