"""Measures records with NumPy, into plain values that can be added up.

Whoever holds records measures all of them at once, so the statistics do not depend on
how they are dealt to clients. Those of several sites add up with `+`.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tffrun.records import dates, tokens
from tffrun.records.labelling import ORIGIN
from tffrun.records.options import Schema
from tffrun.records.records import Records, is_missing, is_text, plain

DAYS_A_YEAR = 365.2425
FEW = 1000  # Distinct values.

_VALUES_AT_ONCE = 1 << 21


@dataclasses.dataclass(frozen=True)
class Question:
    """What to measure. Each of the first four fields names columns.

    Attributes:
        summarised: Those that get a `Summary`.
        counted: Those whose values are counted.
        tokenized: Texts whose tokens are counted, and whose lengths are summarised.
        highest: Integers of which the highest is wanted.
        unit: Whether tokens are "words" or "chars".
        label: The name of the label.
        label_form: If its values are counted, whether they are "classes", "one_hot"
            rows or "tags". A tag's value is twice its place, plus 1 if it is set.
        padded_by: An array whose steps of zeros have no label.
        privacy: If it is set, `private_statistics` answers, with this as its `Privacy`.
    """

    summarised: Sequence[str] = ()
    counted: Sequence[str] = ()
    tokenized: Sequence[str] = ()
    highest: Sequence[str] = ()
    unit: str = ""
    label: str = ""
    label_form: str = ""
    padded_by: str = ""
    privacy: dict[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class Moments:
    """Of the values that are not missing. Each field is a number, or a vector.

    Attributes:
        squares: The sum of the squared distances from the mean. Unlike the sum of the
            squares, it keeps a small deviation beside a large mean.
    """

    count: np.ndarray
    mean: np.ndarray
    squares: np.ndarray
    nonzero: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, axis: int | None = None) -> "Moments":
        """Over all values, or for each place along `axis`."""
        others = tuple(n for n in range(values.ndim) if n != axis)
        values = values.astype(np.float64)
        count = np.sum(is_there := ~np.isnan(values), others)
        mean = values.sum(others, keepdims=True, where=is_there)
        mean /= np.maximum(count, 1).reshape(mean.shape)
        nonzero = np.sum(is_there & (values != 0), others)
        values -= mean
        squares = np.square(values, out=values).sum(others, where=is_there)
        return cls(count, mean.reshape(np.shape(count)), squares, nonzero)

    def __add__(self, other: "Moments") -> "Moments":
        """Chan, Golub and LeVeque's formula."""
        count = self.count + other.count
        gap, share = other.mean - self.mean, other.count / np.maximum(count, 1)
        squares = self.squares + other.squares + gap**2 * self.count * share
        mean, nonzero = self.mean + gap * share, self.nonzero + other.nonzero
        return Moments(count, mean, squares, nonzero)

    @property
    def deviation(self) -> np.ndarray:
        """It is 0 for constant values, of which only rounding would be left."""
        deviation = np.sqrt(self.squares / np.maximum(self.count, 1))
        return np.where(deviation > 1e-13 * np.abs(self.mean), deviation, 0.0)

    def pooled(self) -> "Moments":
        """Returns the moments over all places of a vector."""
        count = self.count.sum()
        mean = np.sum(self.count * self.mean) / max(count, 1)
        squares = np.sum(self.squares + self.count * (self.mean - mean) ** 2)
        return Moments(count, mean, squares, self.nonzero.sum())


@dataclasses.dataclass(frozen=True)
class Summary:
    """Of one column. The numbers count values, and add up.

    Attributes:
        count: Those that are not missing.
        distinct: Over several sites, a value counts once at each.
        pairs: Of two values at one site. `equal_pairs` are those of the same value.
        crowded: The sites that have more than `FEW` distinct values.
        hidden: Above 0 if a site kept a few records' values out of these figures.
        not_binary: Those other than 0 and 1.
        not_one: The rows that do not add up to 1.
        blanks: A sequence's steps of zeros. `inner_blanks` are those not at its ends.
        moments: For numbers, those along a record's first axis, and along its last if
            that is another. For times, those of `_cycles`.
        codes: Extreme numbers that look like codes for no value.
    """

    count: int = 0
    distinct: int = 0
    pairs: int = 0
    equal_pairs: int = 0
    crowded: int = 0
    hidden: int = 0
    fractions: int = 0
    negatives: int = 0
    not_binary: int = 0
    not_one: int = 0
    blanks: int = 0
    inner_blanks: int = 0
    moments: tuple[Moments, ...] = ()
    codes: tuple[float, ...] = ()

    def __add__(self, other: "Summary") -> "Summary":
        added = {name: a + vars(other)[name] for name, a in vars(self).items()}
        if self.moments and other.moments:
            added["moments"] = tuple(map(operator.add, self.moments, other.moments))
        return Summary(**added)


@dataclasses.dataclass(frozen=True)
class Statistics:
    """The answer to a `Question`.

    Attributes:
        records: How many were measured.
        counts: For each column, how often each of its values or tokens comes.
    """

    records: int = 0
    summaries: dict[str, Summary] = dataclasses.field(default_factory=dict)
    counts: dict[str, dict[Any, int]] = dataclasses.field(default_factory=dict)
    highest: dict[str, int] = dataclasses.field(default_factory=dict)

    def __add__(self, other: "Statistics") -> "Statistics":
        def merged(a: dict, b: dict, merge: Any) -> dict:
            return a | b | {key: merge(a[key], b[key]) for key in a.keys() & b.keys()}

        def counts(a: dict, b: dict) -> dict:
            return dict(sorted(merged(a, b, operator.add).items()))

        return Statistics(
            self.records + other.records,
            merged(self.summaries, other.summaries, operator.add),
            merged(self.counts, other.counts, counts),
            merged(self.highest, other.highest, max),
        )

    def to_json(self) -> dict[str, Any]:
        def listed(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            return {k: v.tolist() if hasattr(v, "dtype") else v for k, v in pairs}

        counts = {name: list(each.items()) for name, each in self.counts.items()}
        others = dataclasses.replace(self, counts={})
        return dataclasses.asdict(others, dict_factory=listed) | {"counts": counts}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Statistics":
        def summary(moments: list[dict], codes: list[float], **counts: int) -> Summary:
            each = (Moments(**{k: np.array(v) for k, v in m.items()}) for m in moments)
            return Summary(moments=tuple(each), codes=tuple(codes), **counts)

        return cls(
            content["records"],
            {name: summary(**each) for name, each in content["summaries"].items()},
            {name: dict(pairs) for name, pairs in content["counts"].items()},
            content["highest"],
        )


def measure(
    records: Records, schema: Schema, question: Question, least: int = 5
) -> Statistics:
    """Answers a question. `least` records must have a number for it to be a code."""
    found = Statistics(len(records))
    for name in question.summarised:
        values = records[name]
        if schema[name].kind == "time":
            cycles = Moments.of(_cycles(values), 1)
            summary = _repeats(values) + Summary(moments=(cycles,))
        elif is_text(values):
            summary = _repeats(values)
        else:
            summary = of_numbers(values, is_label=name == question.label)
            if name == question.label or (values.ndim == 1 and not summary.fractions):
                summary += dataclasses.replace(_repeats(values), count=0)
            if values.ndim == 1:
                summary += Summary(codes=_codes(values[~is_missing(values)], least))
        found.summaries[name] = summary
    for name, values, rows in occurrences(records, question):
        codes, distinct = pd.factorize(values, sort=True)
        counts = np.bincount(codes, minlength=len(distinct)).tolist()
        found.counts[name] = dict(zip(map(plain, distinct), counts, strict=True))
        if name in question.tokenized:
            lengths = np.bincount(rows, minlength=len(records))
            found.summaries[name] = Summary(len(rows), moments=(Moments.of(lengths),))
    for name in question.highest:
        found.highest[name] = int(records[name].max(initial=0))
    return found


def records_with(records: Records, question: Question) -> dict[str, dict[Any, int]]:
    """Counts the records that have each value. A word that one repeats counts once."""
    found = {}
    for name, values, rows in occurrences(records, question):
        origins = records[ORIGIN][rows] if ORIGIN in records.arrays else rows
        each = pd.Series(origins).groupby(values).nunique()
        found[name] = dict(zip(map(plain, each.index), each.tolist(), strict=True))
    return found


def occurrences(
    records: Records, question: Question
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yields each column that is counted, its values, and the row that each is in."""
    for name in question.tokenized:
        cut, sizes = tokens.split(records[name], question.unit)
        words = np.asarray(cut.cast("large_binary").dictionary_encode())
        yield name, words, np.repeat(np.arange(len(sizes)), sizes)
    for name in question.counted:
        values = records[name]
        given = ~is_missing(values)
        if name == question.label and question.label_form == "one_hot":
            values, given = values.argmax(-1), np.asarray(given.all(-1))
        elif name == question.label and values.ndim > 1 and not is_text(values):
            given &= values >= 0  # A negative label marks a step of padding.
        if name == question.label and question.label_form == "tags":
            values = values + 2.0 * np.arange(values.shape[1])
        if name == question.label and question.padded_by:
            given &= _is_filled(records[question.padded_by])
        yield name, values[given], np.nonzero(given)[0]


def _repeats(values: np.ndarray) -> Summary:
    each = np.bincount(pd.factorize(values[~is_missing(values)])[0])
    count = int(each.sum())
    equal_pairs = int(np.sum(each * (each - 1)))
    return Summary(
        count, len(each), count * (count - 1), equal_pairs, int(len(each) > FEW)
    )


def of_numbers(values: np.ndarray, *, is_label: bool) -> Summary:
    """Goes a piece at a time, as the sums need copies in double precision."""
    step = max(_VALUES_AT_ONCE // math.prod(values.shape[1:]), 1)
    pieces = (values[at : at + step] for at in range(0, max(len(values), 1), step))
    return functools.reduce(operator.add, (_sums(p, is_label) for p in pieces))


def _sums(values: np.ndarray, is_label: bool) -> Summary:
    axes = dict.fromkeys([1, values.ndim - 1]) if values.ndim > 1 else [None]
    moments = tuple(Moments.of(values, axis) for axis in axes)
    marks = {}
    if values.ndim == 1 or is_label:
        marks = {"fractions": values % 1 > 0, "negatives": values < 0}
    if values.ndim > 1:
        filled = _is_filled(values)
        before, after = np.cumsum(filled, 1), np.cumsum(filled[:, ::-1], 1)[:, ::-1]
        marks |= {"blanks": ~filled, "inner_blanks": ~filled & (before * after > 0)}
    if values.ndim > 1 and is_label:
        marks["not_binary"] = (values != 0) & (values != 1) & ~np.isnan(values)
        marks["not_one"] = np.nansum(values, -1) != 1
    counts: dict[str, Any] = {name: int(where.sum()) for name, where in marks.items()}
    return Summary(int(moments[0].count.sum()), moments=moments, **counts)


def _is_filled(sequences: np.ndarray) -> np.ndarray:
    """For each record and step, whether the step has anything but zeros."""
    return np.asarray((sequences != 0).any(tuple(range(2, sequences.ndim))))


def _cycles(text: np.ndarray) -> np.ndarray:
    """Gives each time its day, and points on circles for hour, weekday and season."""
    day = dates.as_days(text[text != b""])
    turns = day, np.floor(day) / 7, np.floor(day) / DAYS_A_YEAR
    waves = (wave(2 * np.pi * each) for each in turns for wave in (np.sin, np.cos))
    return np.stack([day, *waves], 1)


def _codes(values: np.ndarray, least: int) -> tuple[float, ...]:
    """Finds the extreme numbers that look like codes for no value.

    Such a one is whole, several records have it, and it is far from all the others or
    is the only negative one.
    """
    found = []
    for end in {values.min(), values.max()} if len(values) else ():
        others = values[values != end] if end % 1 == 0 else values
        if len(values) - len(others) < least or len(pd.unique(others[:1000])) < 10:
            continue
        is_far = np.abs(others - float(end)).min() > 4 * others.std()
        if is_far or end < 0 <= others.min():
            found.append(plain(end))
    return tuple(found)
