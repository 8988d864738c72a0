"""The one way in which categories, tokens and labels are asked for."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import tensorflow as tf

from tffrun.apps.training.encoding import survey, tokens
from tffrun.apps.training.encoding.encoding import Target

Counts = dict[str, dict[Any, int]]


@dataclasses.dataclass(frozen=True)
class Values:
    """The values of some columns, or their `tokens`, or the labels of a `target`."""

    columns: Sequence[str]
    tokens: str = ""
    target: Target | None = None

    @classmethod
    def of_label(cls, target: Target) -> "Values":
        return cls([target.label], target=target)

    def in_batch(self, batch: survey.Batch) -> dict[str, tuple[tf.Tensor, tf.Tensor]]:
        """By column, those that are present, and the row that each is in."""
        return {name: self._in_column(batch, name) for name in self.columns}

    def _in_column(self, batch: survey.Batch, name: str) -> tuple[tf.Tensor, tf.Tensor]:
        values = batch[name]
        if self.tokens:
            cut = tokens.split(values, self.tokens)
            return cut.values, cut.value_rowids()
        target = self.target
        given = target.is_labelled(batch) if target else survey.is_present(values)
        if target and target.one_hot:
            values = target.encode(batch)
        if values.dtype != tf.string:
            values = tf.cast(values, tf.float64)
        if target and target.task == "tags":  # Having and lacking each are values.
            values += 2 * tf.range(values.shape[1], dtype=tf.float64)
        return tf.boolean_mask(values, given), tf.where(given)[:, 0]


@runtime_checkable
class CountsItself(Protocol):
    """A fold over records whose holders count, and leave out what is rare."""

    def counts(self, values: Values) -> Counts: ...


def counts(fold: survey.Fold, values: Values) -> Counts:
    """By column, how often each value comes, in sorted order."""
    if values.columns and isinstance(fold, CountsItself):
        return fold.counts(values)
    present = survey.derived(
        fold, lambda batch: {n: v for n, (v, _) in values.in_batch(batch).items()}
    )
    return survey.counts(present, values.columns)
