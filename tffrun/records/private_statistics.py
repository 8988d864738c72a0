"""Answers a `Question` with differential privacy, as one Gaussian mechanism.

Whoever holds the records does it: the driver, or each site for its own. The answer has
only noisy means and deviations, and the values that are common beyond doubt. Summaries
say nothing else, and everything is counted in units, whose number is public.
"""

import dataclasses
import math

import numpy as np

from tffrun.privacy import histograms
from tffrun.privacy.releases import Release
from tffrun.records import dates, statistics
from tffrun.records.options import Schema
from tffrun.records.records import Records, is_text, plain
from tffrun.records.statistics import Moments, Question, Statistics, Summary

FRACTION = 0.5  # Stands for every label that is no whole number.

_LABELS_SHARE, _CHECKS_SHARE = 0.3, 0.05  # Of the budget.
_PLACES = 64  # That are looked at in each record's array.
_A_RECENT_DAY = 18262  # Dates are measured from 2020, which makes the bins narrower.


@dataclasses.dataclass(frozen=True)
class Privacy:
    """How private a survey is to be. It travels in a `Question`, as a dict.

    Attributes:
        noise: The noise multiplier of the whole survey.
        delta: The chance that it names a value which only one unit has.
        by_client: Whether the unit is a client, and not a record.
        name: Random. A site answers a survey once, and then repeats that answer.
    """

    noise: float
    delta: float
    by_client: bool
    name: str = ""

    @property
    def release(self) -> Release:
        return Release(self.noise, delta=self.delta)


def histograms_for(question: Question) -> int:
    return (
        2 * len(question.summarised) + len(question.counted) + len(question.tokenized)
    )


def measure(
    records: Records,
    sizes: np.ndarray,
    schema: Schema,
    question: Question,
    least: int = 1,
) -> Statistics:
    """Takes clients' records end to end, and how many each client has.

    A label's `Summary.hidden` is about how many units have none of its classes.
    """
    privacy, label = Privacy(**question.privacy or {}), question.label
    units = np.arange(len(records))
    if privacy.by_client:
        units = np.repeat(np.arange(len(sizes)), sizes)
    count = len(sizes) if privacy.by_client else len(records)

    # Gaussian mechanisms compose as their shares of 1 / noise^2 add up.
    total = max(histograms_for(question), 1)
    left = 1 - (_LABELS_SHARE + _CHECKS_SHARE) if label in question.counted else 1
    deviation, delta = privacy.noise * math.sqrt(total / left), privacy.delta / total

    found = Statistics(count)
    for name in question.summarised:
        values, rows = _numbers(records[name])
        is_single = not (privacy.by_client or schema[name].shape)
        scale = histograms.mean_and_deviation(
            values, units[rows], count, deviation, delta, has_one_each=is_single
        )
        mean, spread = scale or (0.0, 0.0)
        if schema[name].kind == "time":
            mean += _A_RECENT_DAY
        there = count if scale else 0
        moments = Moments(*map(np.array, (there, mean, there * spread**2, there)))
        found.summaries[name] = Summary(there, moments=(moments,))
    for name, values, rows in statistics.occurrences(records, question):
        is_label = name == label and name in question.counted
        if is_label and not is_text(values) and name in question.summarised:
            values = np.where(values % 1 == 0, values, FRACTION)
        common = histograms.common_values(
            values,
            units[rows],
            privacy.noise / math.sqrt(_LABELS_SHARE) if is_label else deviation,
            delta,
            has_one_each=not privacy.by_client and name in question.counted,
            least=least,
        )
        found.counts[name] = {
            plain(value): math.ceil(weight) for value, weight in common.items()
        }
        if is_label:
            is_other = ~np.isin(values, np.array(list(common), values.dtype))
            noise = privacy.noise / math.sqrt(_CHECKS_SHARE)
            others = histograms.share_of(is_other, units[rows], noise) - 3 * noise
            summary = found.summaries.get(name, Summary())
            found.summaries[name] = summary + Summary(hidden=round(max(others, 0)))
    return found


def _numbers(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a column's numbers, and the row that each is in."""
    if is_text(values):
        rows = np.flatnonzero(values != b"")
        return dates.as_days(values[rows]) - _A_RECENT_DAY, rows
    flat = values.reshape(len(values), math.prod(values.shape[1:]))
    if flat.shape[1] > _PLACES:
        rng = np.random.default_rng()
        places = rng.integers(flat.shape[1], size=(len(flat), _PLACES))
        flat = np.take_along_axis(flat, places, 1)
    rows, places = np.nonzero(np.isfinite(flat))
    return flat[rows, places].astype(np.float64), rows
