"""The records that an encoding is fitted on, and what their statistics say."""

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence

import numpy as np

from tffrun.modeling.values import Scale
from tffrun.records.options import Schema
from tffrun.records.records import column_name
from tffrun.records.statistics import Moments, Question, Statistics, Summary

_log = logging.getLogger(__name__)

Ask = Callable[[Question], Statistics]

_MOST_PLAIN_CHANNELS = 16


@dataclasses.dataclass(frozen=True)
class Survey:
    """Puts questions to the records, wherever they are.

    Attributes:
        schema: With the label as one column.
        held_out: These records can add classes, and nothing else. There may be none.
        is_apart: Whether those are other data, and not a share of the same.
        other_labels: Those of the records outside a sample, or None if unknown.
    """

    schema: Schema
    label: str
    train: Ask
    held_out: Ask = lambda _: Statistics()
    is_apart: bool = False
    other_labels: Sequence[str | float] | None = ()


def scale_of(summary: Summary, rank: int, *, by_channel: bool) -> Scale:
    """Scales a vector by element, and a larger array by channel if it has any."""
    moments, shape = summary.moments[0], summary.moments[0].mean.shape
    if rank > 1:
        axis = _channel_axis(*summary.moments) if by_channel else None
        moments = moments.pooled() if axis is None else summary.moments[axis]
        shape = (-1, *[1] * (rank - 1)) if axis == 0 else moments.mean.shape
    deviation = np.where(moments.deviation > 0, moments.deviation, 1.0)
    return Scale(*(np.reshape(x, shape).tolist() for x in (moments.mean, deviation)))


def is_nearly_unique(summary: Summary) -> bool:
    """Whether there seem to be more possible values than records.

    Two values are equal about once in as many times as there are possible ones.
    """
    return summary.pairs > summary.count * max(summary.equal_pairs, 10)


def is_id(summary: Summary, *, is_named_so: bool) -> bool:
    """Whether whole numbers hardly repeat, although chance would have them do so."""
    # As if they were spread evenly. Several sites may each have all of them.
    span = math.sqrt(12 * summary.moments[0].deviation ** 2 + 1)
    chances = summary.count - 1
    repeats = summary.count - min(summary.distinct, 1.5 * span)
    if summary.fractions or chances < 10 or repeats > 0.1 * chances:
        return False
    expected = chances + span * math.expm1(-chances / span)
    return is_named_so or expected > 7 + 3 * repeats


def is_padded(summary: Summary | None) -> bool:
    """Whether a sequence has steps of zeros, and only at its ends."""
    return bool(summary and summary.blanks and not summary.inner_blanks)


def point_out_codes(name: str, summary: Summary) -> None:
    for code in dict.fromkeys(summary.codes):
        _log.warning(
            "Column %r has %s many times, apart from its other values. It is taken for "
            "an amount. If it means no value, give --missing_values=%s:%s.",
            *(name, code, name, code),
        )


def point_out_lookalikes(subject: str, values: Sequence[object]) -> None:
    seen: dict[str, object] = {}
    for value in values:
        key = column_name(str(value)).rstrip(".!")
        if key and (other := seen.setdefault(key, value)) != value:
            _log.warning("%s: %r and %r count as different.", subject, other, value)
            return


def _channel_axis(first: Moments, last: Moments) -> int | None:
    """Returns 0 or -1 for the axis that runs over channels, or None for a plain image.

    It is the one along which the values are on different scales. If neither is, it is
    one that is much the shorter.
    """
    whole = first.pooled().deviation

    def difference(moments: Moments) -> float:
        """An image's border varies little too, but is mostly 0."""
        varies = moments.deviation > 0
        shares = (moments.nonzero / np.maximum(moments.count, 1))[varies]
        return float(
            np.max(shares * np.log(whole / moments.deviation[varies]), initial=0)
        )

    for axis, own, other in (-1, last, first), (0, first, last):
        if difference(own) > max(math.log(3), 2 * difference(other)):
            return axis
    for axis, own, other in (-1, last, first), (0, first, last):
        if 1 < len(own.mean) <= min(len(other.mean) / 2, _MOST_PLAIN_CHANNELS):
            return axis
    return None
