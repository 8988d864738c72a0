"""Refuses labels and ids that the model has no place for, before a round has them.

A round would raise an error for them too, but only once it meets them.
"""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun import errors
from tffrun.modeling.encoding import Encoding
from tffrun.modeling.predictor import Predictor
from tffrun.modeling.values import Batch
from tffrun.records.records import listing, plain


class Ranges:
    """Checks records. `part` says whether they are for "training" or "held-out"."""

    def __init__(self, predictor: Predictor, *, checks_labels: bool = True) -> None:
        """A private run checks no labels, as it leaves out those that are too rare."""
        self._checks_labels = checks_labels
        self._predictor, self._encoding = predictor, predictor.encoding
        self.lookups = predictor.lookups.found

    def check(self, batch: Batch, encoded: Any, part: str) -> None:
        """Takes some raw records, and the same once they are encoded."""
        target = self._encoding.target
        has_classes = target.task in ("classification", "tags") and not target.one_hot
        if has_classes and self._checks_labels:
            strays = np.asarray((encoded["y"] < 0) & target.is_labelled(batch))
            if strays.any():
                label = plain(np.asarray(batch[target.label])[strays][0])
                classes = [0, 1] if target.task == "tags" else target.classes or []
                raise errors.Error(
                    f"A {part} record has the label {label!r}, which is none of the "
                    f"model's {len(classes)} classes ({listing(classes)}). The sample "
                    "of clients did not have it. Correct the record, or start a new "
                    "run with it in --extra_classes, with more --survey_clients or "
                    "with another --task."
                )
        if self.lookups and len(encoded["y"]):
            self.refuse_ids(self._traced(encoded["x"]), part)

    def stray_ids(self, x: Any) -> tf.Tensor:
        """Returns what `Lookups.strays` does, for the `x` of an encoded batch."""
        predictor = self._predictor
        return predictor.lookups.strays(predictor.wired.inputs(self._encoding, x))

    def refuse_ids(self, strays: Any, part: str, *, are_signs: bool = False) -> None:
        """With `are_signs`, `strays` says only on which side an id is out of range."""
        for lookup, pair in zip(self.lookups, np.asarray(strays), strict=True):
            lowest, highest = pair
            if not (lowest or highest):
                continue
            which, rows = f"the id {lowest or highest}", f"at least {highest + 1}"
            if are_signs:
                which, rows = "a negative id" if lowest else "too high an id", "more"
            if _gets_standardised_numbers(self._encoding):
                remedy = "The numbers reach the model standardised. See --scaling."
            elif lowest:
                remedy = "Number the ids from 0, the one for padding too."
            else:
                remedy = (
                    f"Give it {rows} rows (an Embedding's input_dim), or map the "
                    "higher ids to one for unknown values."
                )
            raise errors.Error(
                f"A {part} record makes the model look up {which} in {lookup.op!r}, "
                f"which has {lookup.rows} rows, for ids 0 to {lookup.rows - 1}. "
                f"{remedy}"
            )

    @functools.cached_property
    def _traced(self) -> Any:
        """`stray_ids`, traced once so that no batch builds the lookups' graph anew."""
        traced = tf.function(lambda x: self.stray_ids(x), autograph=False)
        return traced.get_concrete_function(self._encoding.batch_spec["x"])


def merged(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """Merges the stray ids of two batches."""
    return tf.stack([tf.minimum(a, b)[:, 0], tf.maximum(a, b)[:, 1]], axis=1)


def _gets_standardised_numbers(encoding: Encoding) -> bool:
    """Whether the network has one input, and that has standardised numbers."""
    forms = [each.form for each in encoding.inputs.values()]
    return forms == ["standard"] and bool(encoding.numbers.keys() & encoding.columns)
