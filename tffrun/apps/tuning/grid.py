"""Finds the combinations of a search space that no trial has had yet."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras_tuner as kt


def untried(
    space: kt.HyperParameters, tried: Iterable[Mapping[str, Any]]
) -> Iterator[dict[str, Any]]:
    """Yields them in the order of the choices.

    A hypermodel can add to the space as the search goes. A trial that never asked for a
    hyperparameter stands for all its values.
    """
    by_names = collections.defaultdict(set)
    for values in tried:
        names = tuple(sorted(values))
        by_names[names].add(tuple(map(values.get, names)))
    for values in _combinations(space.space, {}):
        if not any(tuple(map(values.get, n)) in had for n, had in by_names.items()):
            yield values


def _combinations(
    rest: Sequence[Any], values: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    if not rest:
        yield values
    elif all(condition.is_active(values) for condition in rest[0].conditions):
        for value in rest[0].values:
            yield from _combinations(rest[1:], values | {rest[0].name: value})
    else:
        yield from _combinations(rest[1:], values)
