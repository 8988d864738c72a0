"""Turns dates and times, as the readers spell them, into a trend and cycles.

These ops also run on Keras's symbolic tensors, and so become layers of the saved model.
"""

import dataclasses
import math
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun.modeling import ops
from tffrun.modeling.values import given
from tffrun.records.statistics import DAYS_A_YEAR, Moments

_WIDTHS = {"trend": 1, "hour": 4, "weekday": 7, "season": 2}
# Where the year, month, day, hour, minute and second start, and their lengths.
_FIELDS = [(0, 4), (5, 2), (8, 2), (11, 2), (14, 2), (17, 2)]


@dataclasses.dataclass(frozen=True)
class Time:
    """A column of times. One that is missing gives zeros.

    Attributes:
        mean: Of the days since 1970, as is `deviation`. They standardise the trend.
        parts: Those of trend, hour, weekday and season that the model gets.
        order: "day", "month" or "year", if the training data wrote that one first.
    """

    mean: float
    deviation: float
    parts: list[str]
    order: str | None = None

    @property
    def width(self) -> int:
        return sum(_WIDTHS[part] for part in self.parts)

    def features(self, text: Any) -> Any:
        """From a column of shape [records, 1]."""
        fields, known = (_in_layers if ops.is_of_keras_3(text) else _parsed)(text)
        of, day, parts = ops.of(text), _days(*fields), []
        if "trend" in self.parts:
            mean, spread = (given(x, tf.float64) for x in (self.mean, self.deviation))
            parts.append((day - ops.exact(mean, day)) / ops.exact(spread, day))
        if "hour" in self.parts:  # The second wave lets a day have two peaks.
            parts += [*_wave(day), *_wave(day * 2.0)]
        if "weekday" in self.parts:
            weekday = ops.cast(of.mod(of.floor(day) + 3.0, 7.0), "int32")
            parts.append(ops.cast(of.one_hot(weekday[:, 0], 7), "float64"))
        if "season" in self.parts:
            parts += _wave(day / ops.exact(DAYS_A_YEAR, day))
        return ops.cast(ops.joined(parts) * ops.cast(known, "float64"), "float32")


def fit(moments: Moments, order: str | None) -> Time:
    """Takes the moments of the day and of the cycles' points, which vary if they do."""
    mean, deviation = moments.mean, moments.deviation[0] or 1.0
    spreads = 1 - (mean[1::2] ** 2 + mean[2::2] ** 2)
    least = {"hour": 1e-4, "weekday": 1e-4, "season": 0.02}  # That is a month's worth.
    cycles = [p for p, spread in zip(least, spreads, strict=True) if spread > least[p]]
    return Time(float(mean[0]), float(deviation), ["trend", *cycles], order)


def _wave(turns: Any) -> list[Any]:
    angle = turns * ops.exact(2 * math.pi, turns)
    return [ops.of(angle).sin(angle), ops.of(angle).cos(angle)]


def _days(year: Any, month: Any, day: Any, hour: Any, minute: Any, second: Any) -> Any:
    """Returns the days since 1970, with their fractions."""
    floor = ops.of(year).floor
    # In years that start in March, a leap day comes last.
    year = year + floor((month - 3.0) / 12.0)
    month = ops.of(month).mod(month - 3.0, 12.0)
    leaps = floor(year / 4.0) - floor(year / 100.0) + floor(year / 400.0)
    days = year * 365.0 + leaps + floor((month * 153.0 + 2.0) / 5.0) + day - 719469.0
    return days + (hour + (minute + second / 60.0) / 60.0) / 24.0


def _parsed(text: Any) -> tuple[list[Any], Any]:
    """Returns the `_FIELDS` as numbers, and where the text is not empty."""
    known = tf.strings.length(text) > 0  # Any other spelling fails, as no number.
    text = tf.where(known, text, "00:00")
    text = tf.strings.regex_replace(text, r"^(\d\d:)", r"1970-01-01 \1")
    text = tf.strings.regex_replace(text, r"^(.{16})([^:].*)?$", r"\1:00")
    text = tf.strings.regex_replace(text, r"^(.{10})$", r"\1 00:00:00")
    fields = (tf.strings.substr(text, start, size) for start, size in _FIELDS)
    return [tf.strings.to_number(field, tf.float64) for field in fields], known


def _in_layers(text: Any) -> tuple[list[Any], Any]:
    """Does the same in Keras 3, which can only number a text's characters.

    Any other spelling gives NaN.
    """
    of, zero, colon = ops.of(text), 2, 12  # The ids of "0" and ":". Padding is 0.
    ids = ops.keras_of(text).layers.TextVectorization(
        standardize=None,
        split="character",
        vocabulary=list("0123456789:"),
        output_sequence_length=19,
    )(text)
    is_digit = (ids >= zero) & (ids < colon)
    digits = ops.cast(of.where(is_digit, ids - zero, 0), "float64")

    def number(start: int, size: int) -> Any:
        powers = np.logspace(size - 1, 0, size)[:, None]
        value = of.matmul(digits[:, start : start + size], powers)
        if start % 11 == 6:  # An offset from UTC may stand in the place of the seconds.
            return value * of.equal(ids[:, start - 1 : start], colon)
        return value

    known, is_clock = ids[:, :1] > 0, of.equal(ids[:, 2:3], colon)
    # A time of day without a date starts 11 characters earlier, and is on 1970-01-01.
    clock = [1970.0, 1.0, 1.0] + [number(at - 11, size) for at, size in _FIELDS[3:]]
    fields = [
        of.where(is_clock, other, number(*field))
        for other, field in zip(clock, _FIELDS, strict=True)
    ]
    is_read = is_clock | of.all(is_digit[:, :4], 1, keepdims=True) | ~known
    # Its config is JSON, which has no NaN.
    return [fields[0] + of.log(ops.cast(is_read, "float64")) * 0.0, *fields[1:]], known
