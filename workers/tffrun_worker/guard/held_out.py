"""Censors the totals of a pass over held-out records, before they leave the site.

The pass's `Selection` names each total, as `modeling/metrics.py` does. One that has no
rule here does not leave.
"""

import hashlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tffrun.modeling import scores
from tffrun_worker.guard.rules import Forbidden

# By name, the ranks that a total may have. Those of rank 0 are over all the records.
_RANKS = {
    **dict.fromkeys(
        ["loss", "labels", "hits", "top5", "num_examples", "rounding"], (0,)
    ),
    **dict.fromkeys(["errors", "off_mean", scores.OWN], range(8)),
    **dict.fromkeys(["by_class", "strays"], (2,)),
    **dict.fromkeys(["confusion", "pairs_lost"], (1,)),
    **dict.fromkeys(["ranks", "rank_variances"], (3,)),
}
_MOST_GROUPS = 128  # In one histogram. More would not make an AUC any better.


class _Rounding(NamedTuple):
    """Rounds up or down to multiples of `least`, so that counts are right on average.

    To the nearest, each error of one or two records would vanish, and F1 would rise.
    """

    least: int
    offset: float  # From 0 to 1.

    def of(self, counts: np.ndarray) -> np.ndarray:
        """What one count loses, the next one gains."""
        running = np.floor(
            np.cumsum(counts, dtype=np.float64) / self.least + self.offset
        )
        return self.least * np.diff(running, prepend=0).reshape(np.shape(counts))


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
    if least == 1:
        return list(totals)
    # The same records and model round alike, by a number that the driver cannot know.
    secret = hashlib.sha256(b"".join(total.tobytes() for total in totals)).digest()
    rounding = _Rounding(least, int.from_bytes(secret[:4]) / 2**32)
    told = sums | _counts(sums, rounding)
    if "strays" in sums:  # Only whether there is an id out of range, and at which end.
        told["strays"] = np.sign(sums["strays"])
    if sums.keys() & {"ranks", "rank_variances", "pairs_lost"}:
        told |= _histograms(sums, least)
    return [
        np.asarray(
            _own(total, rounding) if name == scores.OWN else told[name], total.dtype
        )
        for name, total in pairs
    ]


def _counts(sums: dict[str, np.ndarray], rounding: _Rounding) -> dict[str, np.ndarray]:
    """If any count is small, all are rounded, or the others would give it away."""
    cells = {name: sums[name] for name in sums.keys() & {"confusion"}}
    if "by_class" in sums:
        hits, guessed, actual = sums["by_class"]
        cells["by_class"] = np.stack([hits, guessed - hits, actual - hits])
    if not any(np.any((each > 0) & (each < rounding.least)) for each in cells.values()):
        return {}
    told = {name: rounding.of(each) for name, each in cells.items()}
    told["rounding"] = np.asarray(rounding.least - 1)  # How far a count may be off.
    if "by_class" in told:
        told["by_class"][1:] += told["by_class"][0]
    return told


def _own(total: np.ndarray, rounding: _Rounding) -> np.ndarray:
    """Keras's precision and AUC keep arrays of counts, one for each threshold."""
    if not (total.ndim and np.all(total % 1 == 0)):
        return total
    steps = np.diff(total, axis=0)
    if len(total) < 3 or not (np.all(steps >= 0) or np.all(steps <= 0)):
        return rounding.of(total)
    # Each step of such a curve is at one record's score, so the steps are grouped.
    moved = np.zeros(steps.shape)
    for column in np.ndindex(steps.shape[1:]):
        places = np.arange(len(steps))
        sizes, means, _ = _groups(np.abs(steps[:, *column]), places, rounding.least)
        np.add.at(moved[:, *column], np.round(means).astype(int), sizes)
    risen = np.concatenate([np.zeros_like(total[:1]), moved.cumsum(0)])
    if np.all(steps >= 0):
        return np.asarray(rounding.of(total[0]) + risen)
    return np.asarray(rounding.of(total[-1]) + risen[-1] - risen)


def _histograms(sums: dict[str, np.ndarray], least: int) -> dict[str, np.ndarray]:
    """Puts neighbouring scores into groups, which `scores.spread_out` takes apart."""
    if "ranks" not in sums:
        raise _not_metrics()
    totals, bins = sums["ranks"].sum(2), sums["ranks"].shape[2]
    # An AUC without a few of a class's records would be wrong, so the others go too.
    has_few = ((totals > 0) & (totals < least)).any(1)
    exact = np.where(has_few[:, None, None], 0, sums["ranks"])
    ranks, variances = np.zeros_like(exact), np.zeros_like(exact)
    odds = scores.log_odds(np.arange(bins) + 0.5, bins)
    edges = scores.log_odds(np.arange(1, bins), bins)
    for row in np.ndindex(totals.shape):
        sizes, means, spreads = _groups(exact[row], odds, least)
        places = np.searchsorted(edges, means, "right")
        np.add.at(ranks[row], places, sizes)
        np.add.at(variances[row], places, sizes * spreads)
    # With this one number for each class, a site's own pairs count exactly in an AUC.
    lost = scores.pairs_in_order(exact)
    lost -= scores.pairs_in_order(scores.spread_out(ranks, variances))
    return {"ranks": ranks, "rank_variances": variances, "pairs_lost": lost}


def _groups(
    counts: np.ndarray, values: np.ndarray, least: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the sizes, means and variances of runs of `least` or more records.

    `counts` says how many records have each of the rising `values`.
    """
    values, counts = values[counts >= 1], counts[counts >= 1].astype(np.float64).round()
    total = int(counts.sum())
    groups = min(total // least, _MOST_GROUPS)
    bounds = np.arange(groups + 1) * total // max(groups, 1)
    sizes, below = np.diff(bounds), np.r_[0, counts.cumsum()]
    means, squares = (
        np.diff(np.interp(bounds, below, np.r_[0, np.cumsum(counts * each)])) / sizes
        for each in (values, values**2)
    )
    variances = squares - means**2
    return sizes, means, np.where(variances > 1e-10, variances, 0)


def _not_metrics() -> Forbidden:
    return Forbidden(
        "result",
        "This worker is guarded. Of held-out records, it returns only the sums of the "
        "trainer's metrics.",
    )
