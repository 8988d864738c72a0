"""Decides which of two classes precision and recall are about."""

import dataclasses

from tffrun import errors
from tffrun.apps.data.records import listing
from tffrun.apps.training.encoding.encoding import Target

YES, NO = ("true", "yes", "y", "t", "positive"), ("false", "no", "n", "f", "negative")
# Short of this, another seed's split could make the other class the rarer one.
_CLEARLY_RARER = 1.5


def chosen(target: Target, given: str | None) -> Target:
    """The given one, or else a yes, a text that is clearly rarer, or the later one."""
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
