"""Decides what kind of thing the label is, and finds its classes or its scale."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tffrun import errors
from tffrun.modeling import survey as surveys
from tffrun.modeling.encoding import Target
from tffrun.modeling.options import LabelOptions
from tffrun.modeling.survey import Ask, Survey
from tffrun.modeling.values import Scale
from tffrun.records.labelling import NO, YES
from tffrun.records.records import first_not_utf8, listing, plain
from tffrun.records.statistics import FEW, Question, Summary

_log = logging.getLogger(__name__)

_MOST_TO_GUESS_IN_A_TABLE = 100
# Short of this, another seed's split could make the other class the rarer one.
_CLEARLY_RARER = 1.5


def fit(survey: Survey, known: Mapping[str, Summary], options: LabelOptions) -> Target:
    """Takes the summaries of the label and of the features."""
    label = survey.label
    column, summary = survey.schema[label], known[label]
    task = "classification" if options.extra_classes else options.task
    shape, names = list(column.shape), list(options.label_columns)
    is_text = column.kind != "number"
    if not summary.count:
        raise errors.Error(f"No training record has a value for {label!r}.")
    if task == "regression" and is_text:
        raise errors.Error(f"Regression needs numbers, but {label!r} holds text.")
    is_binary = bool(shape) and not (is_text or summary.not_binary)
    if names[1:] and shape != [len(names)]:  # Arrays side by side, one for each head.
        task, is_binary = "regression", False

    def of_classes(steps: list[int], *, one_hot: bool) -> Target:
        sequence = _sequence(steps, survey) if len(steps) == 1 else None
        is_padded = surveys.is_padded(known.get(sequence or ""))
        return Target(
            label,
            "classification",
            label_shape=steps,
            label_columns=names,
            one_hot=one_hot,
            padded_by=sequence if is_padded else None,
        )

    if task in (None, "classification") and is_binary and not summary.not_one:
        target = of_classes(shape[:-1], one_hot=True)
        counts = _counts(target, survey.train)
        return dataclasses.replace(
            target,
            classes=names or list(range(shape[-1])),
            class_counts=[counts.get(place, 0) for place in range(shape[-1])],
        )
    # Keras's masks have one channel.
    steps = shape[:-1] if len(shape) > 1 and shape[-1] == 1 else shape
    is_by_step = bool(shape) and not names and _sequence(steps, survey) is not None
    if task == "tags" or (task is None and is_binary and not is_by_step):
        if not is_binary or len(shape) != 1:
            raise errors.Error(
                f"--task=tags needs a row of 0s and 1s, and {label!r} has the shape "
                f"{tuple(shape)}. Give --task=classification or --task=regression."
            )
        target = Target(label, "tags", label_shape=shape, label_columns=names)
        counts = _counts(target, survey.train)
        return dataclasses.replace(
            target,
            classes=names or list(range(shape[0])),
            label_mean=summary.moments[0].mean.tolist(),
            class_counts=[counts.get(2 * tag + 1, 0) for tag in range(shape[0])],
        )
    must = task == "classification" or is_text
    if must or (task is None and not summary.fractions and (is_by_step or not shape)):
        target = of_classes(steps, one_hot=False)
        if found := _with_classes(target, survey, summary, options, must=must):
            return found
        if must:
            raise errors.Error(
                f"The label {label!r} hardly ever repeats, or has over "
                f"{options.most_classes} values, so they are not classes. Check "
                "--label_column and --task."
            )
    surveys.point_out_codes(label, summary)
    scale = surveys.scale_of(summary, len(shape), by_channel=options.scales_channels)
    if np.ndim(scale.mean):
        mean = np.broadcast_to(scale.mean, shape).tolist()
        scale = Scale(mean, np.broadcast_to(scale.deviation, shape).tolist())
    return Target(label, "regression", None, scale, shape, names, label_mean=scale.mean)


def with_positive(target: Target, given: str | None) -> Target:
    """Takes the given class, or a yes, a clearly rarer text, or else the later one."""
    classes = target.classes or []
    if target.task != "classification" or len(classes) != 2:
        if given:
            raise errors.Error("--positive_class needs a label with two classes.")
        return target
    names = list(map(str, classes))
    if given:
        if given not in names:
            raise errors.Error(
                f"--positive_class={given} is not one of {listing(classes)}."
            )
        return dataclasses.replace(target, positive=names.index(given))
    first, second = (name.casefold() for name in names)
    counts = target.class_counts or [1, 1]
    is_rarer = isinstance(classes[0], str) and counts[0] * _CLEARLY_RARER < counts[1]
    is_first = (first in YES and second in NO) or (is_rarer and second not in YES)
    return dataclasses.replace(target, positive=int(not is_first))


def point_out_guess(target: Target, options: LabelOptions) -> None:
    """Warns if whole numbers were taken for classes unasked."""
    classes = target.classes or []
    is_told = options.task or options.extra_classes or target.one_hot
    is_guess = target.task == "classification" and not is_told
    if is_guess and len(classes) > 2 and not isinstance(classes[0], str):
        _log.warning(
            "The labels from %s to %s are taken for classes. If they are amounts, give "
            "--task=regression.",
            *(classes[0], classes[-1]),
        )


def _sequence(shape: list[int], survey: Survey) -> str | None:
    """Returns the array that has a step for each of the label's values, if any."""
    for name, column in survey.schema.items():
        has_steps = len(column.shape) > len(shape) or "int" in str(column.dtype)
        starts_alike = list(column.shape[: len(shape)]) == shape
        if name != survey.label and has_steps and starts_alike:
            return name
    return None


def _with_classes(
    target: Target,
    survey: Survey,
    summary: Summary,
    options: LabelOptions,
    *,
    must: bool,
) -> Target | None:
    """Returns None if the labels are not classes, or need not be and do not look it."""
    label, column = survey.label, survey.schema[survey.label]
    is_of_a_table = not must and "float" in str(column.dtype)
    never_repeats = summary.pairs >= 50 * summary.count and not summary.equal_pairs
    is_spread = is_of_a_table or surveys.is_nearly_unique(summary)
    if never_repeats or (summary.crowded and is_spread):
        return None  # Their values are not even asked for.
    counts = _counts(target, survey.train)
    most = options.most_classes
    if is_of_a_table:
        most = min(_MOST_TO_GUESS_IN_A_TABLE, summary.count // 2)
    if len(counts) > min(most, max(FEW, summary.count / 2)):
        return None
    held_out = set(_counts(target, survey.held_out))
    others = survey.other_labels or []
    if target.label_shape:  # A negative label marks a step of padding.
        others = [value for value in others if isinstance(value, str) or value >= 0]
    seen: list = sorted(
        {*counts, *others, *_extra_classes(options, label, column.kind)}
    )
    # So many classes are numbered from 0 or so, which amounts such as prices are not.
    if len(seen) > most or (
        not must and len(seen) > FEW and not 0 <= seen[0] <= seen[-1] < 10 * len(seen)
    ):
        return None

    unseen = sorted(held_out.difference(seen))
    classes = sorted(seen + unseen)
    if raw := first_not_utf8(classes):
        raise errors.Error(f"The label {raw!r} is not UTF-8. Save the labels as that.")
    # A sample may have missed a rare label, but hardly all that are held out.
    are_new = survey.other_labels is not None or held_out.isdisjoint(seen)
    if unseen and are_new and survey.is_apart and options.refuses_new_labels:
        or_amounts = "" if must else " If they are amounts, give --task=regression."
        raise errors.Error(
            f"The held-out data has the labels {listing(unseen)}, which no training "
            f"record has. Those have {listing(seen)}. Spell them alike, or name any "
            f"that are classes of their own in --extra_classes.{or_amounts}"
        )
    if len(seen) < 2:
        raise errors.Error(
            f"Every training record has the same label, {listing(seen)}."
        )
    if unseen:
        _log.warning("Only held-out records have the labels %s.", listing(unseen))
    surveys.point_out_lookalikes(f"The label {label!r}", classes)
    if target.label_shape and summary.negatives:
        _log.warning(
            "%d labels are negative, and count as padding. If they are a class, number "
            "the classes from 0.",
            summary.negatives,
        )
    class_counts = [counts.get(value, 0) for value in classes]
    return dataclasses.replace(target, classes=classes, class_counts=class_counts)


def counting(target: Target) -> Question:
    """Returns the question for its classes or tags."""
    form = "tags" if target.task == "tags" else "classes"
    return Question(
        counted=[target.label],
        label=target.label,
        label_form="one_hot" if target.one_hot else form,
        padded_by=target.padded_by or "",
    )


def _counts(target: Target, ask: Ask) -> dict[Any, int]:
    return ask(counting(target)).counts.get(target.label, {})


def _extra_classes(options: LabelOptions, label: str, kind: str) -> list:
    if kind != "number":
        return list(map(str, options.extra_classes))
    with contextlib.suppress(ValueError):
        if all(map(math.isfinite, numbers := list(map(float, options.extra_classes)))):
            return list(map(plain, numbers))
    raise errors.Error(
        f"--extra_classes must be numbers, as {label!r} is, not "
        f"{listing(options.extra_classes)}."
    )
