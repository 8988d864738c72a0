"""Refuses labels and ids that the model has no place for, before a round has them.

A round would raise an error for them too, but only once it meets them.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun import errors
from tffrun.apps.data.records import listing
from tffrun.apps.training.encoding import survey
from tffrun.apps.training.encoding.encoding import Encoding
from tffrun.apps.training.federation import Federation
from tffrun.apps.training.models.lookups import Lookup
from tffrun.apps.training.models.predictor import Predictor


def check(federation: Federation, predictor: Predictor) -> None:
    """Reads every record once, where it is. Only values out of range come back.

    A worker says only that it has such a label. Records that were not surveyed are
    checked when they are read.
    """
    encoding, lookups = federation.encoding, predictor.lookups.found
    target = encoding.target
    may_stray = target.task in ("classification", "tags") and not target.one_hot
    if not may_stray and not lookups:
        return

    stays = federation.settings.data == "workers"

    def measure(batch: survey.Batch) -> list[tf.Tensor]:
        labels = batch[target.label]
        labels = tf.zeros_like(labels, tf.float32) if stays else labels
        unknown, no_ids = (
            tf.reshape(labels, [-1])[:0],
            tf.zeros([len(lookups), 2], tf.int64),
        )
        if may_stray:
            strays = (target.encode(batch) < 0) & target.is_labelled(batch)
            unknown = tf.boolean_mask(labels, strays)[:1]
        if not lookups:
            return [unknown, no_ids]
        ids = tf.cond(  # Not every layer takes an empty batch.
            tf.size(labels) > 0,
            lambda: predictor.stray_ids(encoding.encode(batch)["x"]),
            lambda: no_ids,
        )
        return [unknown, ids]

    def refuse_strays(measure: Callable, part: str, fold: survey.Fold) -> None:
        labels, ids = (np.asarray(each).tolist() for each in fold(measure, _merge))
        if labels:
            raise _no_class(encoding, part, None if stays else labels[0])
        for lookup, (lowest, highest) in zip(lookups, ids, strict=True):
            if lowest or highest:
                raise _no_row(encoding, part, lookup, lowest, highest)

    for part, fold in federation.folds.items():
        refuse_strays(measure, part, fold)
    if federation.checks is not None:
        later = _traced(measure, federation.specs) if lookups else measure
        federation.checks.append(functools.partial(refuse_strays, later))


def _traced(measure: Callable, specs: dict[str, tf.TensorSpec]) -> Callable:
    """Or else each batch would build the graph of the lookups anew."""
    signature = {n: tf.TensorSpec([None, *s.shape], s.dtype) for n, s in specs.items()}
    traced = tf.function(measure, autograph=False).get_concrete_function(signature)
    # Held-out data may have more columns, and other kinds of numbers.
    return lambda batch: traced(
        {n: tf.cast(batch[n], s.dtype) for n, s in specs.items()}
    )


def _merge(a: list[tf.Tensor], b: list[tf.Tensor]) -> list[tf.Tensor]:
    labels, ids = zip(a, b, strict=True)
    lowest, highest = tf.minimum(*ids)[:, 0], tf.maximum(*ids)[:, 1]
    return [tf.concat(labels, 0)[:1], tf.stack([lowest, highest], axis=1)]


def _no_class(encoding: Encoding, part: str, label: Any) -> errors.Error:
    classes = (
        [0, 1] if encoding.target.task == "tags" else encoding.target.classes or []
    )
    remedy = (
        "The sample of clients did not have it. Correct the record, or start a new run "
        "with it in --extra_classes, with more --survey_clients or with another --task."
    )
    if label is None:
        return errors.Error(
            f"A {part} record at a worker has a label that is none of the model's "
            f"{len(classes)} classes ({listing(classes)}). It may not be UTF-8."
        )
    if isinstance(label, bytes) and label.decode(errors="replace").encode() != label:
        remedy = "It is not UTF-8: save the labels as that."
    return errors.Error(
        f"A {part} record has the label {label!r}, which is none of the model's "
        f"{len(classes)} classes ({listing(classes)}). {remedy}"
    )


def _no_row(
    encoding: Encoding, part: str, lookup: Lookup, lowest: int, highest: int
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
        remedy = (
            f"Give it at least {highest + 1} rows (an Embedding's input_dim), or map "
            "the higher ids to one for unknown values."
        )
    return errors.Error(
        f"A {part} record makes the model look up the id {lowest or highest} in "
        f"{lookup.op!r}, which has {lookup.rows} rows, for ids 0 to {lookup.rows - 1}. "
        f"{remedy}"
    )
