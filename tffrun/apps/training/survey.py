"""Measures columns through sums and unions alone, wherever the records are."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from tffrun.apps.data.records import Records

Batch = Mapping[str, tf.Tensor]

MOST_CATEGORIES = 1000
_RECORDS_A_BATCH = 1 << 15


class Fold(Protocol):
    """Measures every batch of a data set, and merges the measurements into one."""

    def __call__(
        self, measure: Callable[[Batch], Any], merge: Callable[[Any, Any], Any]
    ) -> Any: ...


@dataclasses.dataclass(frozen=True)
class Profile:
    """One column's moments. A vector has them by element, an image over all.

    Attributes:
        count: Values that are not missing.
        whole: Whether all of them are whole numbers.
        unique: Whether no value ever comes twice in a batch, as with identifiers.
        few: Whether no batch has more than `MOST_CATEGORIES` distinct values.

    Values are told apart only where they may be categories: in text and in the label.
    """

    count: int
    mean: np.ndarray
    deviation: np.ndarray
    whole: bool
    unique: bool
    few: bool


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


def side_by_side(batch: Batch, names: Iterable[str]) -> tf.Tensor:
    """Columns of numbers as one matrix, so that an op serves them all."""
    return tf.stack([tf.cast(batch[name], tf.float64) for name in names], axis=1)


def profiles(
    fold: Fold, specs: Mapping[str, tf.TensorSpec], label: str
) -> dict[str, Profile]:
    numbers = [
        name
        for name, spec in specs.items()
        if name != label and spec.dtype != tf.string and not spec.shape.rank
    ]
    others = [name for name in specs if name not in numbers]

    def measure(batch: Batch) -> list[list[tf.Tensor]]:
        sums = [_sums(batch[name]) for name in others]
        return sums + ([_column_sums(side_by_side(batch, numbers))] if numbers else [])

    totals = fold(measure, lambda a, b: tf.nest.map_structure(tf.add, a, b))
    totals = [[np.asarray(each) for each in sums] for sums in totals]
    if numbers:
        totals += zip(*totals.pop(), strict=True)
    return {
        name: _profile(*sums)
        for name, sums in zip(others + numbers, totals, strict=True)
    }


def vocabularies(fold: Fold, names: list[str]) -> dict[str, list]:
    """Each column's sorted values; one over `MOST_CATEGORIES` means too many."""
    if not names:
        return {}
    unions = fold(
        lambda batch: [_distinct(batch[name])[: MOST_CATEGORIES + 1] for name in names],
        lambda a, b: [
            _distinct(tf.concat(pair, 0))[: MOST_CATEGORIES + 1]
            for pair in zip(a, b, strict=True)
        ],
    )
    return {
        name: sorted(
            v.decode(errors="replace") if isinstance(v, bytes) else v
            for v in np.asarray(union).tolist()
        )
        for name, union in zip(names, unions, strict=True)
    }


def _distinct(values: tf.Tensor) -> tf.Tensor:
    if values.dtype != tf.string:
        values = tf.cast(values, tf.float64)
    return tf.unique(tf.boolean_mask(values, is_present(values))).y


def _sums(values: tf.Tensor) -> list[tf.Tensor]:
    present = is_present(values)
    count = tf.math.count_nonzero(present)
    distinct = count
    if values.shape.rank == 1:
        distinct = tf.size(_distinct(values), tf.int64)
    if values.dtype == tf.string:
        numbers = tf.zeros([1], tf.float64)
    else:
        numbers = tf.where(present, tf.cast(values, tf.float64), 0)
    axis = 0 if values.shape.rank <= 2 else None
    return [
        count,
        tf.reduce_sum(numbers, axis),
        tf.reduce_sum(tf.square(numbers), axis),
        tf.math.count_nonzero(numbers - tf.round(numbers)),
        count - distinct,
        tf.maximum(count - 1, 0),
        tf.cast(distinct > MOST_CATEGORIES, tf.int64),
    ]


def _column_sums(matrix: tf.Tensor) -> list[tf.Tensor]:
    """The first four of `_sums`, for each column."""
    columns = tf.transpose(matrix)
    present = is_present(columns)
    numbers = tf.where(present, columns, 0)
    return [
        tf.math.count_nonzero(present, 1),
        tf.reduce_sum(numbers, 1),
        tf.reduce_sum(tf.square(numbers), 1),
        tf.math.count_nonzero(numbers - tf.round(numbers), 1),
    ]


def _profile(
    count: np.ndarray,
    total: np.ndarray,
    squares: np.ndarray,
    fractions: np.ndarray,
    repeats: np.ndarray | int = 0,
    chances_to_repeat: np.ndarray | int = 0,
    overflows: np.ndarray | int = 0,
) -> Profile:
    terms = max(count / total.size, 1)
    mean = total / terms
    deviation = np.sqrt(np.maximum(squares / terms - mean**2, 0))
    # What is left of a constant column is rounding, which must not be scaled up.
    deviation = np.where(deviation > 1e-6 * np.abs(mean), deviation, 1.0)
    return Profile(
        count=int(count),
        mean=mean,
        deviation=deviation,
        whole=not fractions,
        unique=bool(chances_to_repeat >= 50 and not repeats),
        few=not overflows,
    )
