"""Matches a network's outputs with the label."""

import dataclasses
import logging
import math
import re

import numpy as np

from tffrun import errors
from tffrun.modeling.compiled import Compiled
from tffrun.modeling.encoding import Target
from tffrun.modeling.feeds import Shape
from tffrun.modeling.outputs import Range
from tffrun.modeling.values import Scale

_log = logging.getLogger(__name__)

_LOSS_OF_AMOUNTS = re.compile("error|huber|log_?cosh|poisson|pinball|quantile", re.I)
_LOSS_OF_CLASSES = re.compile("entropy|hinge", re.I)


def for_our_loss(target: Target, shape: Shape, where: str) -> Target:
    """Returns the target with a class for each output, if whole labels leave some idle.

    `shape` is that of one record's output.
    """
    steps, classes = tuple(target.label_shape), target.classes or []
    if fits(target, shape):
        return target
    if target.picks_a_class and shape and shape[:-1] == steps:
        if target.task == "next_token" and shape[-1] > len(classes):
            idle = [""] * (shape[-1] - len(classes))
            return dataclasses.replace(target, classes=classes + idle)
        if by_number := _by_number(target, shape[-1]):
            _log.warning(
                "The model has %d outputs and the labels %d values, so each label is "
                "taken as the number of its output.",
                *(shape[-1], len(classes)),
            )
            return by_number
    raise _misfit(target, shape, where)


def for_own_loss(
    target: Target, shape: Shape, heads: dict[str, Shape], own: Compiled, where: str
) -> Target:
    """Returns a target whose label reaches the loss as it is.

    Accuracy and the like need outputs that predict the label. Where they do not, as
    with a Cox loss, the target has `heads`, and the run only has the model's metrics.
    """
    steps, name = tuple(target.label_shape), own.loss_name
    target = dataclasses.replace(target, ignored=own.loss_setting("ignore_class"))
    if _is_numbered(target):
        labels = set(target.classes or ()) - {target.ignored}
        if not _LOSS_OF_AMOUNTS.search(name):
            has_classes = bool(shape) and shape[:-1] == steps and shape[-1] > 1
            if has_classes and (by_number := _by_number(target, shape[-1])):
                return by_number
            if has_classes and "crossentropy" in name:
                raise errors.Error(
                    f"{where} has outputs for the labels 0 to {shape[-1] - 1}, but the "
                    f"labels go from {min(labels)} to {max(labels)}. Its loss gets "
                    "them as they are. Number them from 0, or give --loss=default."
                )
            if not has_classes and labels in ({0, 1}, {-1, 1}) and fits(target, shape):
                return target
        target = _as_amounts(target)
    if target.label_scale:
        target = dataclasses.replace(target, label_scale=Scale(0.0, 1.0))
    if fits(target, shape):
        return target
    if target.classes and "crossentropy" in name and len(heads) == 1:
        return for_our_loss(target, shape, where)
    return dataclasses.replace(target, heads={n: [*s] for n, s in heads.items()})


def unless_scores(
    target: Target, gives: Range, heads: dict[str, Shape], own: Compiled
) -> Target:
    """Returns a target with `heads`, unless the outputs are known to rate its classes.

    A loss of the user's own may take them for a distance or an embedding.
    """
    is_binary = target.task == "tags" or target.outputs == 2
    are_chances = gives == Range.PROBABILITIES or (gives == Range.UNIT and is_binary)
    if not target.classes or are_chances or _LOSS_OF_CLASSES.search(own.loss_name):
        return target
    target = _as_amounts(target) if _is_numbered(target) else target
    return dataclasses.replace(target, heads={n: [*s] for n, s in heads.items()})


def fits(target: Target, shape: Shape) -> bool:
    steps = tuple(target.label_shape)
    if not target.picks_a_class:
        return None not in shape and math.prod(shape) == target.outputs
    is_binary = target.outputs == 2 and shape in ((*steps, 1), steps)
    return is_binary or shape == (*steps, target.outputs)


def _is_numbered(target: Target) -> bool:
    is_text = any(isinstance(label, str) for label in target.classes or ())
    return target.task == "classification" and not (target.one_hot or is_text)


def _by_number(target: Target, outputs: int | None) -> Target | None:
    """Returns None unless each label is the number of an output."""
    labels, numbers = set(target.classes or ()) - {target.ignored}, range(outputs or 0)
    if not (_is_numbered(target) and labels.issubset(numbers)):
        return None
    known = dict(zip(target.classes or (), target.class_counts or (), strict=False))
    counts = [known.get(label, 0) if label in labels else 0 for label in numbers]
    return dataclasses.replace(target, classes=list(numbers), class_counts=counts)


def _as_amounts(target: Target) -> Target:
    counts = target.class_counts if any(target.class_counts or ()) else None
    return Target(
        target.label,
        "regression",
        label_scale=Scale(0.0, 1.0),
        label_shape=target.label_shape,
        dtype=target.dtype,
        label_mean=float(np.average(target.classes or (), weights=counts)),
    )


def _misfit(target: Target, shape: Shape, where: str) -> errors.Error:
    steps = tuple(target.label_shape)
    needed, each = steps or (1,), "number or tag in the label"
    if target.picks_a_class:
        needed, each = (*steps, target.outputs), "class in the records"
        each += " at each step" if steps else ""
    remedy = (
        "Change the last layer, or check --label_column and --task. If the outputs are "
        "meant otherwise, compile the model with its loss. An autoencoder takes "
        "--task=reconstruction."
    )
    has_one_each = None not in shape and math.prod(shape) == math.prod(steps)
    if has_one_each and _is_numbered(target):
        remedy = "If the labels are amounts and not classes, give --task=regression."
    return errors.Error(
        f"{where} gives shape {shape}, but the labels need {needed}: an output for "
        f"each {each}. {remedy}"
    )
