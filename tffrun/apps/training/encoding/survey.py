"""Measures columns through sums and unions alone, wherever the records are."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from tffrun.apps.data.dates import RESEMBLES_DATE
from tffrun.apps.data.records import Records
from tffrun.apps.training.encoding.times import TIME

Batch = Mapping[str, tf.Tensor]
_Sums = dict[str, Any]

FEW = 1000
MOST_VALUES = 1_000_000
_RECORDS_A_BATCH = 1 << 15


class Fold(Protocol):
    """Measures every batch of a data set, and merges the measurements into one."""

    def __call__(
        self, measure: Callable[[Batch], Any], merge: Callable[[Any, Any], Any]
    ) -> Any: ...


@dataclasses.dataclass(frozen=True)
class Facts:
    """What sums tell of one column. Values are compared only within a batch.

    Attributes:
        count: Values that are not missing.
        mean: By element for a vector, and over all of an image. So is `deviation`.
        negatives: Values below 0, in a label of several values.
        whole: Whether all values are whole numbers.
        binary: Whether all are 0 or 1.
        one_hot: Whether there is also a single 1 in each row.
        padded: Whether it is a sequence with steps of zeros, and only at its ends.
        unique: Whether no value comes twice.
        nearly_unique: Whether there seem to be more possible values than records.
        serial: Whether its numbers repeat far less than chance would have them.
        few: Whether no batch has more than `FEW` distinct values.
        times: Whether it is text that spells dates or times as the readers do.
        unsettled: Whether it is text that looks like dates in some other spelling.
    """

    count: int
    mean: np.ndarray
    deviation: np.ndarray
    negatives: int
    whole: bool
    binary: bool
    one_hot: bool
    padded: bool
    unique: bool
    nearly_unique: bool
    serial: bool
    few: bool
    times: bool
    unsettled: bool


def fold_records(records: Records) -> Fold:
    def fold(measure: Callable[[Batch], Any], merge: Callable[[Any, Any], Any]) -> Any:
        starts = range(0, len(records), _RECORDS_A_BATCH)
        batches = (records.take(slice(at, at + _RECORDS_A_BATCH)) for at in starts)
        return functools.reduce(merge, (measure(tensors(b)) for b in batches))

    return fold


def tensors(records: Records) -> Batch:
    return {name: tf.constant(values) for name, values in records.columns.items()}


def specs(records: Records) -> dict[str, tf.TensorSpec]:
    return {
        name: tf.TensorSpec(values.shape[1:], tf.as_dtype(values.dtype))
        for name, values in records.columns.items()
    }


def is_present(values: tf.Tensor) -> tf.Tensor:
    if values.dtype == tf.string:
        return tf.not_equal(values, "")
    return ~tf.math.is_nan(tf.cast(values, tf.float64))


def is_filled(sequences: tf.Tensor) -> tf.Tensor:
    """For each record and step, whether the step has anything but zeros."""
    return tf.reduce_any(
        tf.not_equal(sequences, 0), list(range(2, sequences.shape.rank))
    )


def side_by_side(batch: Batch, names: Iterable[str]) -> tf.Tensor:
    """Columns of numbers as one matrix, so that an op serves them all."""
    return tf.stack([tf.cast(batch[name], tf.float64) for name in names], axis=1)


def derived(fold: Fold, columns: Callable[[Batch], Batch]) -> Fold:
    """A fold over what is computed from each batch."""
    return lambda measure, merge: fold(lambda batch: measure(columns(batch)), merge)


def facts(
    fold: Fold, specs: Mapping[str, tf.TensorSpec], label: str | None = None
) -> dict[str, Facts]:
    numbers = [
        name
        for name, spec in specs.items()
        if name != label and spec.dtype != tf.string and not spec.shape.rank
    ]
    others = [name for name in specs if name not in numbers]

    def measure(batch: Batch) -> list[_Sums]:
        sums = [_sums(batch[name], name == label) for name in others]
        return sums + ([_column_sums(side_by_side(batch, numbers))] if numbers else [])

    totals = fold(measure, lambda a, b: tf.nest.map_structure(tf.add, a, b))
    totals = tf.nest.map_structure(np.asarray, list(totals))
    if numbers:
        matrix = totals.pop()
        totals += [{k: v[i] for k, v in matrix.items()} for i in range(len(numbers))]
    return dict(zip(others + numbers, map(_facts, totals), strict=True))


def counts(fold: Fold, names: Sequence[str]) -> dict[str, dict[Any, int]]:
    """How often each value comes, in sorted order, for the `MOST_VALUES` commonest."""
    if not names:
        return {}

    def merge(a: Any, b: Any) -> list[list[tf.Tensor]]:
        return [
            _tally(tf.concat([x[0], y[0]], 0), tf.concat([x[1], y[1]], 0))
            for x, y in zip(a, b, strict=True)
        ]

    tallies = fold(lambda batch: [_tally(_values(batch[n])) for n in names], merge)
    return {
        name: dict(sorted(zip(map(plain, values), map(int, tallied), strict=True)))
        for name, tally in zip(names, tallies, strict=True)
        for values, tallied in [[np.asarray(each).tolist() for each in tally]]
    }


def plain(value: bytes | float) -> str | float:
    """A value as JSON and messages should have it."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return int(value) if float(value).is_integer() else value


def _values(column: tf.Tensor) -> tf.Tensor:
    values = tf.reshape(column, [-1])
    if values.dtype != tf.string:
        values = tf.cast(values, tf.float64)
    return tf.boolean_mask(values, is_present(values))


def _tally(values: tf.Tensor, weights: tf.Tensor | None = None) -> list[tf.Tensor]:
    distinct, places = tf.unique(values)
    weights = tf.ones_like(places, tf.int64) if weights is None else weights
    totals = tf.math.unsorted_segment_sum(weights, places, tf.size(distinct))
    totals, kept = tf.math.top_k(totals, tf.minimum(tf.size(totals), MOST_VALUES))
    return [tf.gather(distinct, kept), totals]


def _sums(values: tf.Tensor, is_label: bool) -> _Sums:
    present = is_present(values)
    sums = {"count": tf.math.count_nonzero(present)}
    if is_label or values.dtype == tf.string:
        sums |= _repetition(values)
    if values.dtype == tf.string:
        return sums
    numbers = tf.where(present, tf.cast(values, tf.float64), 0)
    sums |= _moments(numbers, present, 0 if values.shape.rank <= 2 else None)
    if values.shape.rank > 1:
        filled = tf.cast(is_filled(values), tf.int32)
        inner = tf.cumsum(filled, 1) * tf.cumsum(filled, 1, reverse=True) > 0
        sums["blanks"] = tf.math.count_nonzero(1 - filled)
        sums["inner_blanks"] = tf.math.count_nonzero(inner & (filled < 1))
    if values.shape.rank > 1 and is_label:
        sums["negatives"] = tf.math.count_nonzero(numbers < 0)
        sums["not_binary"] = tf.math.count_nonzero(numbers * (numbers - 1))
        sums["not_one"] = tf.math.count_nonzero(tf.reduce_sum(numbers, -1) - 1)
    return sums


def _moments(numbers: tf.Tensor, present: tf.Tensor, axis: int | None) -> _Sums:
    return {
        "terms": tf.math.count_nonzero(present, axis),
        "total": tf.reduce_sum(numbers, axis),
        "squares": tf.reduce_sum(tf.square(numbers), axis),
        "fractions": tf.math.count_nonzero(numbers - tf.round(numbers), axis),
    }


def _repetition(column: tf.Tensor) -> _Sums:
    distinct, each = _tally(_values(column))
    count, kinds = tf.reduce_sum(each), tf.size(each, tf.int64)
    sums = {
        "repeats": count - kinds,
        "chances": tf.maximum(count - 1, 0),
        "equal_pairs": tf.reduce_sum(each * (each - 1)),
        "pairs": count * (count - 1),
        "overflows": tf.cast(kinds > FEW, tf.int64),
    }
    spellings = {"times": TIME, "unsettled": RESEMBLES_DATE}
    for name, pattern in spellings.items() if column.dtype == tf.string else ():
        matches = tf.strings.regex_full_match(distinct, pattern)
        sums[name] = tf.reduce_sum(tf.boolean_mask(each, matches))
    return sums


def _column_sums(matrix: tf.Tensor) -> _Sums:
    """By column. The expected repeats are those of whole numbers drawn evenly."""
    columns = tf.transpose(matrix)
    present = is_present(columns)
    sums = _moments(tf.where(present, columns, 0), present, 1)
    count = tf.cast(sums["terms"], tf.float64)
    highest, lowest = (tf.where(present, columns, end) for end in (-np.inf, np.inf))
    span = tf.maximum(tf.reduce_max(highest, 1) - tf.reduce_min(lowest, 1), 0) + 1
    ordered = tf.math.top_k(highest, tf.shape(columns)[1]).values
    repeated = tf.equal(ordered[:, 1:], ordered[:, :-1]) & (ordered[:, 1:] > -np.inf)
    return sums | {
        "count": sums["terms"],
        "repeats": tf.math.count_nonzero(repeated, 1),
        "chances": tf.maximum(sums["terms"] - 1, 0),
        "expected_repeats": tf.maximum(count - 1, 0)
        + span * tf.math.expm1(-tf.maximum(count - 1, 0) / span),
    }


def _facts(sums: _Sums) -> Facts:
    def of(name: str) -> Any:
        return sums.get(name, np.zeros(()))

    count, terms = int(sums["count"]), np.maximum(of("terms"), 1)
    mean = of("total") / terms
    deviation = np.sqrt(np.maximum(of("squares") / terms - mean**2, 0))
    binary = "not_binary" in sums and not sums["not_binary"]
    if "pairs" in sums:  # Two values are equal about once in as many as are possible.
        nearly_unique = sums["pairs"] > count * max(sums["equal_pairs"], 10)
    else:
        nearly_unique = of("repeats") <= 0.1 * of("chances") and of("chances") >= 10
    return Facts(
        count=count,
        mean=mean,
        # What is left of a constant column is rounding, which must not be scaled up.
        deviation=np.where(deviation > 1e-6 * np.abs(mean), deviation, 1.0),
        negatives=int(of("negatives")),
        whole=not of("fractions").any(),
        binary=binary,
        one_hot=binary and not sums["not_one"],
        padded=bool(of("blanks") and not of("inner_blanks")),
        unique=bool(of("chances") >= 50 and not of("repeats")),
        nearly_unique=bool(nearly_unique),
        serial=bool(nearly_unique and of("expected_repeats") > 7 + 3 * of("repeats")),
        few=not of("overflows"),
        times=bool(count and of("times") == count),
        unsettled=bool(count and of("unsettled") > 0.9 * count),
    )
