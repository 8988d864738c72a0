"""Works out metrics from the sums of `metrics.py`, with NumPy alone.

A site does that too, for its own scores, and so gets a `Scores` as JSON.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Sums = Mapping[str, Any]

OWN = "own"  # Among the sums, the variables of the model's own metrics.
# The bins of a histogram of scores are even in z / (SQUASH + |z|), for the log-odds z.
SQUASH = 4


@dataclasses.dataclass(frozen=True)
class Scores:
    """What it takes to read the sums.

    Attributes:
        task: That of the `Target`, or "" if the model has only its loss.
        positive: Of two classes, the place of the one that counts as a find.
        units: What a regression's labels were divided by.
        unit_power: The power of those in its loss, or 0 if that is unknown.
    """

    names: Sequence[str]
    task: str
    positive: int | None = None
    units: Any = 1.0
    unit_power: int = 0

    def of(self, sums: Sums) -> dict[str, float]:
        """Returns the metrics in the label's unit, but none that is undefined."""
        arrays = (n for n, x in sums.items() if not isinstance(x, Mapping | Sequence))
        sums = {name: np.asarray(sums[name], np.float64) for name in arrays}
        if not sums["labels"]:
            return {}
        values = {"loss": sums["loss"] / sums["labels"]}
        if self.task:
            work_out = self._of_classes if "hits" in sums else self._of_numbers
            with np.errstate(all="ignore"):
                values |= work_out(sums)
        return self.defined(values)

    def defined(self, values: Mapping[str, Any]) -> dict[str, float]:
        """Returns the loss and the finite ones among `names`, in that list's order."""
        return {
            name: float(values[name])
            for name in self.names
            if name == "loss" or np.isfinite(values.get(name, np.nan))
        }

    def _of_numbers(self, sums: Sums) -> dict[str, Any]:
        count, units, power = sums["labels"], np.asarray(self.units), self.unit_power
        absolute, squared = sums["errors"]
        values = {
            "mae": np.sum(absolute * units) / count,
            "rmse": np.sqrt(np.sum(squared * units**2) / count),
        }
        if power:  # What the errors leave of the loss are the regularisers' penalties.
            errors = (absolute, squared)[power - 1]
            penalties = (sums["loss"] - errors.sum()) * np.mean(units**power)
            values["loss"] = (np.sum(errors * units**power) + penalties) / count
        if "off_mean" in sums:
            _, total, squares, terms = sums["off_mean"]
            values["r2"] = np.mean(1 - squared / (squares - total**2 / terms))
        return values

    def _of_classes(self, sums: Sums) -> dict[str, Any]:
        values = {"accuracy": sums["hits"] / sums["labels"]}
        if "top5" in sums:
            values["top5"] = sums["top5"] / sums["labels"]
        if "by_class" in sums:
            hits, guessed, actual = sums["by_class"]
            values["balanced_accuracy"] = np.mean((hits / actual)[actual > 0])
            chosen = guessed + actual > 0 if self.positive is None else self.positive
            if self.task == "tags":
                chosen = slice(1, None, 2)
            totals = {
                "precision": guessed,
                "recall": actual,
                "f1": (guessed + actual) / 2,
            }
            for name, total in totals.items():
                values[name] = np.mean(np.nan_to_num(hits / total)[chosen])
        if "ranks" in sums:
            ranks = sums["ranks"]
            if "rank_variances" in sums:
                ranks = spread_out(ranks, sums["rank_variances"])
            others, own = np.moveaxis(ranks[..., ::-1], 1, 0)
            # Where a bin has only a part of a record, the rest of it counts too.
            rest = np.maximum(1 - own, 0) / 2
            precision = (own.cumsum(1) + rest) / ((own + others).cumsum(1) + rest)
            in_order = pairs_in_order(ranks) + sums.get("pairs_lost", 0)
            areas = {
                "auc": in_order / (own.sum(1) * others.sum(1)),
                "pr_auc": (own * precision).sum(1) / own.sum(1),
            }
            for name, each in areas.items():
                values[name] = np.nansum(each) / np.isfinite(each).sum()
        return values


def pairs_in_order(ranks: np.ndarray) -> np.ndarray:
    """For each class, how often one of its records scores above another class's.

    `ranks` has the axes class, whether a record is of it, and score. A tie is a half.
    """
    others, own = np.moveaxis(np.asarray(ranks, np.float64), 1, 0)
    return np.asarray((own * (others.cumsum(1) - others / 2)).sum(1))


def log_odds(places: np.ndarray, bins: int) -> np.ndarray:
    """Returns the log-odds at these places of a histogram, which may be fractions."""
    squashed = np.clip(2 * places / bins - 1, -1 + 1e-9, 1 - 1e-9)
    return np.asarray(SQUASH * squashed / (1 - np.abs(squashed)))


def spread_out(ranks: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Undoes a site's grouping of scores, as far as that can be done.

    A group's count stands at its mean, and `variances` has its sum of squared distances
    from that. It is spread evenly over the interval with that mean and variance.
    """
    spread, bins = np.array(ranks, np.float64), ranks.shape[-1]
    edges = log_odds(np.arange(bins + 1), bins)
    rows = zip(spread.reshape(-1, bins), variances.reshape(-1, bins), strict=True)
    for row, squares in rows:
        if not len(places := np.flatnonzero((squares > 0) & (row > 0))):
            continue
        counts, means = row[places], log_odds(places + 0.5, bins)
        half = np.sqrt(3 * squares[places] / counts)
        ends = np.r_[means - half, means + half]
        order = np.argsort(ends)
        density = np.cumsum(np.r_[counts / half, -counts / half][order] / 2)[:-1]
        below = np.r_[0, np.cumsum(density * np.diff(ends[order]))]
        row[places] = 0
        row += np.diff(np.interp(edges, ends[order], below))
    return spread
