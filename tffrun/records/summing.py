"""Takes `Statistics` apart into names, which sites tell, and numbers, which they mask.

    common = outline(at_north) + outline(at_south)
    pooled = filled(common, digits(at_north, common) + digits(at_south, common))

Moments are summed as exact fractions. In floats, a sum of squares would lose a small
deviation beside a large mean.
"""

import dataclasses
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from tffrun import errors
from tffrun.records.statistics import Moments, Statistics, Summary

_COUNTS = [field.name for field in dataclasses.fields(Summary) if field.type is int]
_BITS = 640  # Of each number. Half of them are behind the point.
_UNIT = 1 << _BITS // 2
_DIGIT = np.dtype("<u2")


def outline(found: Statistics) -> Statistics:
    """Returns the columns, shapes and values, with 0 for each count and each moment."""

    def blank(summary: Summary) -> Summary:
        shapes = (np.shape(each.mean) for each in summary.moments)
        moments = (Moments(*np.zeros((4, *shape))) for shape in shapes)
        return Summary(moments=tuple(moments), codes=summary.codes)

    return Statistics(
        0,
        {name: blank(summary) for name, summary in found.summaries.items()},
        {name: dict.fromkeys(counts, 0) for name, counts in found.counts.items()},
        found.highest,
    )


def digits(found: Statistics, common: Statistics) -> np.ndarray:
    """Returns the numbers for which the `common` outline has room, in digits."""
    scaled = [round(number * _UNIT) for number in _numbers(found, common)]
    if max(map(abs, scaled)) >> (_BITS - 16):
        raise errors.Error("A column's values are too large to be summed over sites.")
    content = b"".join(n.to_bytes(_BITS // 8, "little", signed=True) for n in scaled)
    return np.frombuffer(content, _DIGIT).astype(np.int32)


def filled(common: Statistics, summed: np.ndarray) -> Statistics:
    """Takes the sum of the sites' `digits`."""
    numbers = map(_number, summed.reshape(-1, _BITS // (8 * _DIGIT.itemsize)))

    def moments(like: Moments) -> Moments:
        rows = []
        for _ in range(like.mean.size):
            count, total, squares, nonzero = (next(numbers) for _ in range(4))
            mean = total / (count or 1)
            rows.append([count, mean, max(squares - total * mean, 0), nonzero])
        return Moments(*np.array(rows, float).T.reshape(4, *like.mean.shape))

    def summary(like: Summary) -> Summary:
        counts = {name: int(next(numbers)) for name in _COUNTS}
        each = tuple(map(moments, like.moments))
        return Summary(moments=each, codes=like.codes, **counts)

    return Statistics(
        int(next(numbers)),
        {name: summary(like) for name, like in common.summaries.items()},
        {
            name: {value: int(next(numbers)) for value in values}
            for name, values in common.counts.items()
        },
        common.highest,
    )


def _numbers(found: Statistics, common: Statistics) -> Iterator[Fraction | int]:
    """In the order in which `filled` reads them."""
    yield found.records
    for name, like in common.summaries.items():
        summary = found.summaries.get(name, like)
        yield from (getattr(summary, each) for each in _COUNTS)
        for moments in summary.moments or like.moments:
            fields = (np.ravel(each).tolist() for each in vars(moments).values())
            for row in zip(*fields, strict=True):
                count, mean, squares, nonzero = map(Fraction, row)
                yield from (count, count * mean, squares + count * mean**2, nonzero)
    for name, values in common.counts.items():
        yield from (found.counts.get(name, {}).get(value, 0) for value in values)


def _number(row: np.ndarray) -> Fraction:
    """A sum of digits has a low half in its own place, and a high half in the next."""
    low, high = (
        int.from_bytes(half.astype(_DIGIT).tobytes(), "little")
        for half in (row & 0xFFFF, row >> 16)
    )
    half = 1 << (_BITS - 1)
    return Fraction((low + (high << 16) + half) % (2 * half) - half, _UNIT)
