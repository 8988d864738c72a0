"""Works out the epsilon of Gaussian mechanisms, for adding or removing one unit.

    >>> round(epsilon([Release(noise=1.1, rate=0.01, steps=1000)], delta=1e-5), 2)
    1.52

It uses privacy loss distributions (PLD), with rounding that errs upwards. Rényi
accounting gives a looser bound quickly, and stands in where epsilon is huge.

The libraries are imported on first use, as they would add a second to a worker's start.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tffrun.privacy.releases import Release

# dp_accounting's default orders include fractions, whose series may not converge.
_ORDERS = [*range(2, 65), 96, 128, 256, 512, 1024]
_MOST_FOR_PLD = 300
_POINTS = 2000  # Of a distribution, between a loss of 0 and of epsilon.
_LEAST_NOISE, _MOST_NOISE = 0.02, 1e6


def merged(releases: Iterable[Release]) -> tuple[Release, ...]:
    """Returns the same releases, with one entry for each noise and rate."""
    steps: collections.Counter[tuple[float, float]] = collections.Counter()
    deltas: dict[tuple[float, float], float] = collections.defaultdict(float)
    for noise, rate, count, delta in releases:
        steps[noise, rate] += count
        deltas[noise, rate] += delta
    return tuple(
        Release(*kind, n, deltas[kind]) for kind, n in sorted(steps.items()) if n
    )


def epsilon(releases: Iterable[Release], delta: float) -> float:
    return _tight(merged(releases), delta)


def worst_epsilon(units: Iterable[Iterable[Release]], delta: float) -> float:
    """Takes the releases that each kind of unit was in, and returns the most spent."""
    bounds = {each: _loose(each, delta) for each in map(merged, units)}
    worst = 0.0
    for releases in sorted(bounds, key=bounds.__getitem__, reverse=True):
        if bounds[releases] <= worst:
            break
        worst = max(worst, _tight(releases, delta))
    return worst


def noise_for(budget: float, spent: Callable[[float], float]) -> float | None:
    """Returns about the least noise whose epsilon is within the budget, if any is."""
    from scipy import optimize

    def excess(logarithm: float) -> float:
        return math.log(np.clip(spent(math.exp(logarithm)), 1e-12, 1e12) / budget)

    low = high = 0.0
    while excess(high) > 0:
        low, high = high, high + 1
        if high > math.log(_MOST_NOISE):
            return None
    while excess(low) <= 0:
        low, high = low - 1, low
        if low < math.log(_LEAST_NOISE):
            return math.exp(high)
    noise = math.exp(optimize.brentq(excess, low, high, xtol=5e-4))
    while True:  # It goes up in steps of four digits, until it is on the safe side.
        noise = float(f"{noise * 1.001:.4g}")
        if spent(noise) <= budget:
            return noise


@functools.lru_cache(1024)
def _tight(releases: tuple[Release, ...], delta: float) -> float:
    loose = _loose(releases, delta)
    if not 0 < loose < _MOST_FOR_PLD:
        return loose
    # A power of two, so that the rounds of a run share their distributions.
    interval = 2.0 ** math.floor(math.log2(max(loose, 0.1) / _POINTS))
    parts = (
        _distribution(each.noise, each.rate, interval).self_compose(each.steps)
        for each in releases
    )
    whole = functools.reduce(lambda a, b: a.compose(b), parts)
    return min(float(whole.get_epsilon_for_delta(_left_of(delta, releases))), loose)


def _loose(releases: tuple[Release, ...], delta: float) -> float:
    import dp_accounting

    if not releases:
        return 0.0
    if (left := _left_of(delta, releases)) <= 0:
        return math.inf
    total = sum(each.steps * _renyi(each.noise, each.rate) for each in releases)
    return float(dp_accounting.rdp.compute_epsilon(_ORDERS, total, left)[0])


def _left_of(delta: float, releases: Iterable[Release]) -> float:
    return delta - sum(each.delta for each in releases)


@functools.lru_cache(64)
def _distribution(noise: float, rate: float, interval: float) -> Any:
    from dp_accounting.pld import privacy_loss_distribution

    return privacy_loss_distribution.from_gaussian_mechanism(
        noise, sampling_prob=rate, value_discretization_interval=interval
    )


@functools.lru_cache(4096)
def _renyi(noise: float, rate: float) -> np.ndarray:
    import dp_accounting

    event = dp_accounting.PoissonSampledDpEvent(
        rate, dp_accounting.GaussianDpEvent(noise)
    )
    return dp_accounting.rdp.RdpAccountant(_ORDERS).compose(event).rdp
