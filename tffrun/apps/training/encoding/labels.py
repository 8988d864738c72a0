"""Decides what kind of thing the label is, and finds its classes or its scale."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun import errors
from tffrun.apps.data.records import DateOrders, column_name, listing
from tffrun.apps.training.encoding import counting, features, survey
from tffrun.apps.training.encoding.encoding import Target
from tffrun.apps.training.encoding.survey import Facts, Fold
from tffrun.apps.training.encoding.values import Scale
from tffrun.apps.training.settings import Settings

_log = logging.getLogger(__name__)

MOST_CLASSES = 250_000
_MOST_TO_GUESS_IN_A_TABLE = 100


@dataclasses.dataclass(frozen=True)
class Surveyed:
    """The records that an encoding is fitted on.

    Attributes:
        specs: Of a raw record.
        held_out: These can add classes, and nothing else.
        other_labels: So can these, which are of records outside a sample.
    """

    specs: dict[str, tf.TensorSpec]
    label: str
    train: Fold
    held_out: Fold | None = None
    other_labels: Sequence[str | float] = ()
    dates: DateOrders = dataclasses.field(default_factory=dict)


def fit(data: Surveyed, known: Mapping[str, Facts], settings: Settings) -> Target:
    label, spec, facts = data.label, data.specs[data.label], known[data.label]
    task = "classification" if settings.extra_classes else settings.task
    shape, names = spec.shape.as_list(), list(map(column_name, settings.label_columns))
    target = Target(label, "classification", label_shape=shape, label_columns=names)
    if not facts.count:
        raise errors.Error(f"No record has a value for {label!r}.")
    if task == "regression" and spec.dtype == tf.string:
        raise errors.Error(f"Regression needs numbers, but {label!r} holds text.")

    if task in (None, "classification") and facts.one_hot:
        target = dataclasses.replace(target, one_hot=True, label_shape=shape[:-1])
        target = _with_padding(target, data, known)
        classes = [*(names or range(shape[-1]))]
        return dataclasses.replace(_counted(target, data, classes), classes=classes)
    is_by_step = bool(shape) and not names and _sequence(shape, data) is not None
    if task == "tags" or (task is None and facts.binary and not is_by_step):
        if not facts.binary or len(shape) != 1:
            raise errors.Error(f"--task=tags needs a row of 0s and 1s as {label!r}.")
        target = dataclasses.replace(target, task="tags")
        if isinstance(data.train, counting.CountsItself):
            _counts(target, data.train)  # A site refuses a rare tag, or warns of it.
        positives = np.round(facts.mean * facts.count / shape[0]).astype(int)
        return dataclasses.replace(
            target,
            classes=names or list(range(shape[0])),
            label_mean=facts.mean.tolist(),
            class_counts=positives.tolist(),
        )
    must = task == "classification" or spec.dtype == tf.string
    if must or (task is None and facts.whole and (is_by_step or not shape)):
        target = _with_padding(target, data, known)
        if classified := _with_classes(target, data, facts, settings, must):
            return classified
        if must:
            raise errors.Error(
                f"The label {label!r} hardly ever repeats, or has over {MOST_CLASSES} "
                "values, so they are not classes. Check --label_column and --task."
            )
    scale = Scale(facts.mean.tolist(), facts.deviation.tolist())
    return Target(label, "regression", None, scale, shape, names, label_mean=scale.mean)


def warn_of_doubts(target: Target, facts: Facts, settings: Settings) -> None:
    classes = target.classes or []
    if target.task != "classification":
        return
    if target.label_shape and facts.negatives:
        _log.warning(
            "%d labels are negative, and count as padding. If they are a class, number "
            "the classes from 0.",
            facts.negatives,
        )
    are_amounts = (
        not isinstance(classes[0], str) and classes[0] > 1 and len(classes) > 20
    )
    if are_amounts and settings.task is None:
        _log.warning(
            "The labels from %s to %s are taken for classes. If they are amounts, give "
            "--task=regression.",
            classes[0],
            classes[-1],
        )


def _sequence(shape: list[int], data: Surveyed) -> str | None:
    """The array that has a step for each of the label's values, if any."""
    for name, spec in data.specs.items():
        has_steps = spec.shape.rank > len(shape) or spec.dtype.is_integer
        if name != data.label and has_steps and spec.shape[: len(shape)] == shape:
            return name
    return None


def _with_padding(target: Target, data: Surveyed, known: Mapping[str, Facts]) -> Target:
    name = _sequence(target.label_shape, data) if len(target.label_shape) == 1 else None
    is_padded = name in known and known[str(name)].padded
    return dataclasses.replace(target, padded_by=name if is_padded else None)


def _with_classes(
    target: Target, data: Surveyed, facts: Facts, settings: Settings, must: bool
) -> Target | None:
    """None if the labels are not classes, or need not be and do not look it."""
    label, spec = data.label, data.specs[data.label]
    is_of_a_table = not must and spec.dtype.is_floating
    if facts.unique or not (facts.few or not (facts.nearly_unique or is_of_a_table)):
        return None  # Their values are not even asked for.
    counts = _counts(target, data.train)
    extra = _as_labels(settings.extra_classes, label, spec)
    others = [v for v in data.other_labels if not (target.label_shape and _pads(v))]
    seen: list = sorted({*counts, *others, *extra})
    if len(seen) > MOST_CLASSES or len(counts) > max(survey.FEW, facts.count / 2):
        return None
    if settings.predates_format_3 and len(seen) > survey.FEW:
        return None
    if is_of_a_table and len(seen) > min(_MOST_TO_GUESS_IN_A_TABLE, facts.count / 2):
        return None
    # So many classes are numbered from 0 or so, which amounts such as prices are not.
    if (
        not must
        and len(seen) > survey.FEW
        and not 0 <= seen[0] <= seen[-1] < 10 * len(seen)
    ):
        return None
    if len(seen) < 2:
        raise errors.Error(
            f"Every training record has the same label, {listing(seen)}."
        )
    held_out = _counts(target, data.held_out) if data.held_out else {}
    if unseen := sorted(held_out.keys() - seen):
        _log.warning("Only held-out records have the labels %s.", listing(unseen))
    classes = sorted(seen + unseen)
    features.warn_of_lookalikes(f"The label {label!r}", classes)
    class_counts = [counts.get(value, 0) for value in classes]
    return dataclasses.replace(target, classes=classes, class_counts=class_counts)


def _pads(label: str | float) -> bool:
    return not isinstance(label, str) and label < 0


def _counts(target: Target, fold: Fold) -> dict[Any, int]:
    return counting.counts(fold, counting.Values.of_label(target))[target.label]


def _counted(target: Target, data: Surveyed, classes: list) -> Target:
    counts = _counts(target, data.train)
    class_counts = [counts.get(place, 0) for place in range(len(classes))]
    return dataclasses.replace(target, class_counts=class_counts)


def _as_labels(given: Sequence[Any], label: str, spec: tf.TensorSpec) -> list:
    if spec.dtype == tf.string:
        return list(map(str, given))
    with contextlib.suppress(ValueError):
        if all(map(math.isfinite, numbers := list(map(float, given)))):
            return list(map(survey.plain, numbers))
    raise errors.Error(
        f"--extra_classes must be numbers, as {label!r} is, not {listing(given)}."
    )
