"""Refuses labels and ids that the model has no place for, before a round has them.

A round would raise an error for them too, but only once it meets them.
"""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun import errors
from tffrun.modeling.encoding import Encoding
from tffrun.modeling.lookups import Lookup
from tffrun.modeling.predictor import Predictor
from tffrun.modeling.values import Batch
from tffrun.records.records import listing, plain


class Ranges:
    """`part` says whether records are for "training" or are "held-out"."""

    def __init__(self, predictor: Predictor, *, checks_labels: bool = True) -> None:
        """A private run leaves out a record whose label is too rare to be a class."""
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
                raise _no_class(self._encoding, part, label)
        if self.lookups and len(encoded["y"]):
            self.refuse_ids(self._traced(encoded["x"]), part)

    def stray_ids(self, x: Any) -> tf.Tensor:
        """Returns what `Lookups.strays` does, for the `x` of an encoded batch."""
        predictor = self._predictor
        return predictor.lookups.strays(predictor.wired.inputs(self._encoding, x))

    def refuse_ids(self, strays: Any, part: str, *, are_signs: bool = False) -> None:
        """With `are_signs`, `strays` says only on which side an id is out of range."""
        for lookup, (lowest, highest) in zip(
            self.lookups, np.asarray(strays), strict=True
        ):
            if lowest or highest:
                raise _no_row(self._encoding, part, lookup, lowest, highest, are_signs)

    @functools.cached_property
    def _traced(self) -> Any:
        """Or else each batch would build the graph of the lookups anew."""
        traced = tf.function(lambda x: self.stray_ids(x), autograph=False)
        return traced.get_concrete_function(self._encoding.batch_spec["x"])


def merged(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """Merges the stray ids of two batches."""
    return tf.stack([tf.minimum(a, b)[:, 0], tf.maximum(a, b)[:, 1]], axis=1)


def _no_class(encoding: Encoding, part: str, label: Any) -> errors.Error:
    classes = (
        [0, 1] if encoding.target.task == "tags" else encoding.target.classes or []
    )
    return errors.Error(
        f"A {part} record has the label {label!r}, which is none of the model's "
        f"{len(classes)} classes ({listing(classes)}). The sample of clients did not "
        "have it. Correct the record, or start a new run with it in --extra_classes, "
        "with more --survey_clients or with another --task."
    )


def _no_row(
    encoding: Encoding,
    part: str,
    lookup: Lookup,
    lowest: int,
    highest: int,
    are_signs: bool,
) -> errors.Error:
    if (
        any(
            each.form == "standard" and encoding.numbers.keys() & each.columns
            for each in encoding.inputs.values()
        )
        and len(encoding.inputs) == 1
    ):
        remedy = "The numbers reach the model standardised. See --scaling."
    elif lowest:
        remedy = "Number the ids from 0, the one for padding too."
    else:
        rows = "more" if are_signs else f"at least {highest + 1}"
        remedy = (
            f"Give it {rows} rows (an Embedding's input_dim), or map "
            "the higher ids to one for unknown values."
        )
    which = f"the id {lowest or highest}"
    if are_signs:
        which = "a negative id" if lowest else "too high an id"
    return errors.Error(
        f"A {part} record makes the model look up {which} in "
        f"{lookup.op!r}, which has {lookup.rows} rows, for ids 0 to {lookup.rows - 1}. "
        f"{remedy}"
    )
