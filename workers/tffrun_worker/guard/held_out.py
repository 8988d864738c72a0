"""Censors the totals of a pass over held-out records, before they leave the site.

The pass's `Selection` names each total, as `modeling/metrics.py` does. One that has no
rule here does not leave.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from tffrun.modeling import scores
from tffrun_worker.guard.rules import Forbidden

# By name, the ranks that a total may have. Those of rank 0 are over all the records.
_RANKS = {
    **dict.fromkeys(["loss", "labels", "hits", "top5", "num_examples"], (0,)),
    **dict.fromkeys(["errors", "off_mean", scores.OWN], range(8)),
    **dict.fromkeys(["by_class", "strays"], (2,)),
    **dict.fromkeys(["confusion", "pairs_lost"], (1,)),
    **dict.fromkeys(["ranks", "rank_variances"], (3,)),
}
_MOST_GROUPS = 128  # In one histogram. More would not make an AUC any better.


def censored(
    names: Sequence[str], totals: Sequence[np.ndarray], least: int
) -> list[np.ndarray]:
    """Returns totals of the same shapes, in which no count is from 1 to `least` - 1."""
    pairs = list(itertools.zip_longest(names, totals))
    named = [name for name in names if name != scores.OWN]
    sums = {name: total for name, total in pairs if name != scores.OWN}
    if len(set(named)) < len(named) or not all(
        total is not None and total.ndim in _RANKS.get(name, ())
        for name, total in pairs
    ):
        raise _not_metrics()
    told = sums | _counts(sums, least)
    if "strays" in sums:  # Only whether there is an id out of range, and at which end.
        told["strays"] = np.sign(sums["strays"])
    if sums.keys() & {"ranks", "rank_variances", "pairs_lost"}:
        told |= _histograms(sums, least)
    return [
        np.asarray(
            _own(total, least) if name == scores.OWN else told[name], total.dtype
        )
        for name, total in pairs
    ]


def _counts(sums: dict[str, np.ndarray], least: int) -> dict[str, np.ndarray]:
    """If any count is small, all are rounded, or the others would give it away."""
    cells = {name: sums[name] for name in sums.keys() & {"confusion"}}
    if "by_class" in sums:
        hits, guessed, actual = sums["by_class"]
        cells["by_class"] = np.stack([hits, guessed - hits, actual - hits])
    if not any(np.any((each > 0) & (each < least)) for each in cells.values()):
        return {}
    told = {name: _rounded(each, least) for name, each in cells.items()}
    if "by_class" in told:
        told["by_class"][1:] += told["by_class"][0]
    return told


def _own(total: np.ndarray, least: int) -> np.ndarray:
    """Keras's precision and AUC keep arrays of counts, one for each threshold."""
    is_counts = total.ndim and np.all(total % 1 == 0)
    return _rounded(total, least) if is_counts else total


def _rounded(counts: np.ndarray, least: int) -> np.ndarray:
    return np.asarray(least * np.round(counts / least))


def _histograms(sums: dict[str, np.ndarray], least: int) -> dict[str, np.ndarray]:
    if "ranks" not in sums:
        raise _not_metrics()
    exact = sums["ranks"]
    grouped = np.apply_along_axis(_grouped, 2, exact, least).astype(exact.dtype)
    ranks, variances = grouped[:, :, 0], grouped[:, :, 1]
    # With this one number for each class, a site's own pairs count exactly in an AUC.
    lost = scores.pairs_in_order(exact)
    lost -= scores.pairs_in_order(scores.spread_out(ranks, variances))
    lost[ranks.sum(2).min(1) == 0] = 0
    return {"ranks": ranks, "rank_variances": variances, "pairs_lost": lost}


def _grouped(counts: np.ndarray, least: int) -> np.ndarray:
    """Puts neighbouring scores into groups of `least` or more, for `scores.spread_out`.

    Fewer scores than that are left out.
    """
    bins, places = len(counts), np.flatnonzero(counts >= 1)
    counts, grouped = counts[places].astype(np.float64).round(), np.zeros((2, bins))
    total, odds = int(counts.sum()), scores.log_odds(places + 0.5, bins)
    if not (groups := min(total // least, _MOST_GROUPS)):
        return grouped
    bounds = np.arange(groups + 1) * total // groups
    sizes, below = np.diff(bounds), np.r_[0, counts.cumsum()]
    means, squares = (
        np.diff(np.interp(bounds, below, np.r_[0, np.cumsum(counts * each)])) / sizes
        for each in (odds, odds**2)
    )
    at = np.searchsorted(scores.log_odds(np.arange(1, bins), bins), means, "right")
    variances = squares - means**2
    np.add.at(grouped[0], at, sizes)
    np.add.at(grouped[1], at, sizes * np.where(variances > 1e-10, variances, 0))
    return grouped


def _not_metrics() -> Forbidden:
    return Forbidden(
        "result",
        "This worker is guarded. Of held-out records, it returns only the sums of the "
        "trainer's metrics.",
    )
