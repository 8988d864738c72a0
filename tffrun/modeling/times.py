"""Turns dates and times, as the readers spell them, into a trend and cycles.

These ops also run on Keras's symbolic tensors, and so become layers of the saved model.
"""

import dataclasses
import math
from typing import Any

import tensorflow as tf

from tffrun.modeling.values import given
from tffrun.records.statistics import DAYS_A_YEAR, Moments

_WIDTHS = {"trend": 1, "hour": 4, "weekday": 7, "season": 2}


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
        day, known = _days(text)
        parts = []
        if "trend" in self.parts:
            mean, spread = (given(x, tf.float64) for x in (self.mean, self.deviation))
            parts.append((day - mean) / spread)
        if "hour" in self.parts:  # The second wave lets a day have two peaks.
            parts += [*_wave(day), *_wave(day * 2.0)]
        if "weekday" in self.parts:
            weekday = tf.cast(tf.math.floormod(tf.floor(day) + 3.0, 7.0), tf.int32)
            parts.append(tf.cast(tf.one_hot(weekday[:, 0], 7), tf.float64))
        if "season" in self.parts:
            parts += _wave(day / DAYS_A_YEAR)
        joined = tf.concat(parts, axis=1) if len(parts) > 1 else parts[0]
        return tf.cast(joined * tf.cast(known, tf.float64), tf.float32)


def fit(moments: Moments, order: str | None) -> Time:
    """Takes the moments of the day and of the cycles' points, which vary if they do."""
    mean, deviation = moments.mean, moments.deviation[0] or 1.0
    spreads = 1 - (mean[1::2] ** 2 + mean[2::2] ** 2)
    least = {"hour": 1e-4, "weekday": 1e-4, "season": 0.02}  # That is a month's worth.
    cycles = [p for p, spread in zip(least, spreads, strict=True) if spread > least[p]]
    return Time(float(mean[0]), float(deviation), ["trend", *cycles], order)


def _wave(turns: Any) -> list[Any]:
    angle = turns * (2 * math.pi)
    return [tf.sin(angle), tf.cos(angle)]


def _days(text: Any) -> tuple[Any, Any]:
    """Days since 1970 with their fractions, and where the text is not empty."""
    known = tf.strings.length(text) > 0  # Any other spelling fails, as no number.
    text = tf.where(known, text, "00:00")
    text = tf.strings.regex_replace(text, r"^(\d\d:)", r"1970-01-01 \1")
    text = tf.strings.regex_replace(text, r"^(.{16})([^:].*)?$", r"\1:00")
    text = tf.strings.regex_replace(text, r"^(.{10})$", r"\1 00:00:00")
    year, month, day, hour, minute, second = (
        tf.strings.to_number(tf.strings.substr(text, start, size), tf.float64)
        for start, size in [(0, 4), (5, 2), (8, 2), (11, 2), (14, 2), (17, 2)]
    )
    # In years that start in March, a leap day comes last.
    year = year + tf.floor((month - 3.0) / 12.0)
    month = tf.math.floormod(month - 3.0, 12.0)
    leaps = tf.floor(year / 4.0) - tf.floor(year / 100.0) + tf.floor(year / 400.0)
    days = year * 365.0 + leaps + tf.floor((month * 153.0 + 2.0) / 5.0) + day - 719469.0
    return days + (hour + (minute + second / 60.0) / 60.0) / 24.0, known
