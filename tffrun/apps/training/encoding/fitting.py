"""Fits a whole encoding on the training records."""

import dataclasses

import tensorflow as tf

from tffrun import errors
from tffrun.apps.data.records import column_name, listing
from tffrun.apps.training.encoding import features, labels, positives, survey
from tffrun.apps.training.encoding.encoding import Target
from tffrun.apps.training.encoding.features import Fitted
from tffrun.apps.training.encoding.labels import Surveyed
from tffrun.apps.training.settings import Settings


def fit(data: Surveyed, settings: Settings) -> Fitted:
    label, specs = data.label, data.specs
    for option in ("tokenize", "number_columns"):
        if unknown := set(map(column_name, getattr(settings, option))) - specs.keys():
            raise errors.Error(
                f"--{option} names {listing(unknown)}, but the columns are "
                f"{listing(specs)}."
            )
    predicts_tokens = settings.task == "next_token"
    # Sorted, so that the order of a table's columns changes nothing.
    names = [label] if predicts_tokens else sorted(specs.keys() - {label})
    if not names:
        raise errors.Error(f"The data has no column but the label, {label!r}.")
    measured = {
        name: specs[name]
        for name in dict.fromkeys([label, *names])
        if name == label
        or not (specs[name].shape.rank and specs[name].dtype == tf.uint8)
    }
    known = survey.facts(data.train, measured, label)
    target = Target(label, "next_token")
    if not predicts_tokens:
        target = labels.fit(data, known, settings)
        target = positives.chosen(target, settings.positive_class)
        labels.warn_of_doubts(target, known[label], settings)
    of_features = {name: specs[name] for name in names}
    fitted = features.fit(target, of_features, known, settings, data.train, data.dates)
    if not predicts_tokens:
        return fitted
    text = fitted.encoding.texts[label]
    target = Target(label, "next_token", text.vocabulary, label_shape=[text.length])
    return Fitted(dataclasses.replace(fitted.encoding, target=target), {})
