"""How raw records become a model's inputs and targets. Fitted on training data."""

import collections
import contextlib
import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tffrun import errors
from tffrun.apps.data.records import listing
from tffrun.apps.training import survey
from tffrun.apps.training.settings import Settings

_log = logging.getLogger(__name__)

_MOST_CLASSES_TO_GUESS = 100


@dataclasses.dataclass(frozen=True)
class Scale:
    """A value is encoded as (value - mean) / deviation. Lists go by element."""

    mean: Any
    deviation: Any


@dataclasses.dataclass(frozen=True)
class Array:
    """The one feature of data such as images."""

    name: str
    shape: list[int]
    scale: Scale


@dataclasses.dataclass(frozen=True)
class Encoding:
    """The features are `array`, or else `numbers` and `categories`.

    Attributes:
        classes: The labels in the order of the model's outputs; None for regression.
        label_scale: For regression.
    """

    label: str
    classes: list | None
    label_scale: Scale | None
    array: Array | None
    numbers: dict[str, Scale]
    categories: dict[str, list[str]]

    @property
    def task(self) -> str:
        return "regression" if self.classes is None else "classification"

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one record as the network sees it."""
        if self.array:
            return tuple(self.array.shape)
        return (len(self.numbers) + sum(map(len, self.categories.values())),)

    @property
    def numbers_scale(self) -> Scale:
        """That of the numbers, side by side."""
        scales = self.numbers.values()
        return Scale([s.mean for s in scales], [s.deviation for s in scales])

    def encode(self, batch: survey.Batch) -> collections.OrderedDict:
        """A batch as `x` and `y`, still compact: the model expands and scales `x`."""
        x = collections.OrderedDict()
        if self.array:
            x["array"] = batch[self.array.name]
            if x["array"].dtype != tf.uint8:
                x["array"] = tf.cast(x["array"], tf.float32)
        if self.numbers:
            numbers = survey.side_by_side(batch, self.numbers)
            x["numbers"] = _standardised(numbers, self.numbers_scale)
        if self.categories:
            places = [_positions(batch[n], v) for n, v in self.categories.items()]
            x["categories"] = tf.stack(places, axis=1)
        return collections.OrderedDict(x=x, y=self.targets(batch))

    def targets(self, batch: survey.Batch) -> tf.Tensor:
        """Standardised labels, or places in `classes`: -1 for a label not in it."""
        labels = batch[self.label]
        if self.label_scale:
            return _standardised(labels, self.label_scale)[:, None]
        return _positions(labels, self.classes or []) - 1


def fit(
    specs: Mapping[str, tf.TensorSpec],
    label: str,
    settings: Settings,
    train: survey.Fold,
    held_out: survey.Fold | None,
    other_labels: Sequence[str | float] = (),
) -> Encoding:
    """Surveys the training records. `held_out` can add classes, and nothing else.

    So can `other_labels`, which are those of records outside a sample.
    """
    task = "classification" if settings.extra_classes else settings.task
    features = _features(specs, label)
    pixels = [n for n in features if specs[n].shape.rank and specs[n].dtype == tf.uint8]
    measured = {name: spec for name, spec in specs.items() if name not in pixels}
    profiles = survey.profiles(train, measured, label)
    if not profiles[label].count:
        raise errors.Error(f"No record has a value for {label!r}.")
    for name in [name for name in features if name in profiles]:
        if not profiles[name].count and len(features) > 1:
            _log.warning("Left out column %r, which is empty.", name)
            features.remove(name)

    text = [name for name in features if specs[name].dtype == tf.string]
    for name in text:  # Before its values are asked for, since they may be secret.
        if profiles[name].unique or not profiles[name].few:
            raise _no_categories(name)
    may_be_classes = _may_be_classes(label, specs[label], profiles[label], task)
    categories = survey.vocabularies(train, text + [label] * may_be_classes)
    for name, values in categories.items():
        if name != label and len(values) > survey.MOST_CATEGORIES:
            raise _no_categories(name)
        _warn_of_lookalikes(name, values)

    classes = categories.pop(label, None)
    if classes:
        extra = _as_labels(settings.extra_classes, label, specs[label])
        classes = sorted({*classes, *other_labels, *extra})
    if classes and task is None and specs[label].dtype.is_floating:
        most = min(_MOST_CLASSES_TO_GUESS, profiles[label].count / 2)
        classes = classes if len(classes) <= most else None
    if classes:
        classes = _all_classes(label, classes, held_out)

    scales = {
        name: Scale(profile.mean.tolist(), profile.deviation.tolist())
        for name, profile in profiles.items()
    } | dict.fromkeys(pixels, Scale(0.0, 255.0))
    first = features[0]
    shape = specs[first].shape.as_list()
    return Encoding(
        label=label,
        classes=classes,
        label_scale=None if classes else scales[label],
        array=Array(first, shape, scales[first]) if shape else None,
        numbers={n: scales[n] for n in features if n not in text and not shape},
        categories=categories,
    )


def _features(specs: Mapping[str, tf.TensorSpec], label: str) -> list[str]:
    # Sorted, so that the order of a table's columns changes nothing.
    features = sorted(specs.keys() - {label})
    if not features:
        raise errors.Error(f"The data has no column but the label, {label!r}.")
    if specs[label].shape.rank:
        raise errors.Error(f"The label {label!r} must be one value a record.")
    for name in features:
        spec = specs[name]
        if spec.shape.rank and (len(features) > 1 or spec.dtype == tf.string):
            raise errors.Error(
                f"{name!r} is an array, so it must be numeric and the only feature, "
                f"but the features are {listing(features)}. See --ignore_columns."
            )
    return features


def _may_be_classes(
    label: str, spec: tf.TensorSpec, profile: survey.Profile, task: str | None
) -> bool:
    if task == "regression":
        if spec.dtype == tf.string:
            raise errors.Error(f"Regression needs numbers, but {label!r} holds text.")
        return False
    plausible = profile.few and not profile.unique
    if task is None and spec.dtype != tf.string:
        return plausible and profile.whole
    if not plausible:
        raise _no_classes(label)
    return True


def _as_labels(given: Sequence[Any], label: str, spec: tf.TensorSpec) -> list:
    if spec.dtype == tf.string:
        return list(map(str, given))
    with contextlib.suppress(ValueError):
        if all(map(math.isfinite, numbers := list(map(float, given)))):
            return numbers
    raise errors.Error(
        f"--extra_classes must be numbers, as {label!r} is, not {listing(given)}."
    )


def _all_classes(label: str, seen: list, held_out: survey.Fold | None) -> list:
    if len(seen) > survey.MOST_CATEGORIES:
        raise _no_classes(label)
    if len(seen) < 2:
        raise errors.Error(f"Every training record has the same label, {seen[0]!r}.")
    others = survey.vocabularies(held_out, [label])[label] if held_out else []
    if unseen := sorted(set(others) - set(seen)):
        if len(others) > survey.MOST_CATEGORIES:
            raise _no_classes(label)
        _log.warning("Only held-out records have the labels %s.", listing(unseen))
    return [
        int(value) if isinstance(value, float) and value.is_integer() else value
        for value in sorted(seen + unseen)
    ]


def _no_categories(name: str) -> errors.Error:
    return errors.Error(
        f"Column {name!r} holds text that never repeats or has over "
        f"{survey.MOST_CATEGORIES} values, as ids, dates and free text do. Leave it "
        "out with --ignore_columns."
    )


def _no_classes(label: str) -> errors.Error:
    return errors.Error(
        f"The label {label!r} never repeats or has over {survey.MOST_CATEGORIES} "
        "values, so they are not classes. Check --label_column and --task."
    )


def _warn_of_lookalikes(name: str, values: list) -> None:
    seen: dict[str, Any] = {}
    for value in values:
        other = seen.setdefault(str(value).casefold().rstrip("."), value)
        if other != value:
            _log.warning("Column %r: %r and %r count as different.", name, other, value)
            return


def _standardised(values: tf.Tensor, scale: Scale) -> tf.Tensor:
    """Missing values become 0, which is the mean."""
    scaled = (tf.cast(values, tf.float64) - scale.mean) / scale.deviation
    return tf.cast(
        tf.where(tf.math.is_nan(scaled), tf.zeros_like(scaled), scaled), "float32"
    )


def _positions(values: tf.Tensor, vocabulary: list) -> tf.Tensor:
    """Each value's place in the vocabulary from 1, or 0. It needs no lookup table."""
    if values.dtype != tf.string:
        values = tf.cast(values, tf.float64)
    known = tf.constant(vocabulary, values.dtype)
    size = len(vocabulary)
    places = tf.unique(tf.concat([known, values], 0)).idx[size:]
    return tf.where(places < size, places + 1, 0)
