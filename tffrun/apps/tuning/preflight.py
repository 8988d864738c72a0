"""Finds, before any trial, the mistakes that would fail many of them."""

import dataclasses
import json
from typing import Any

import keras_tuner as kt

from tffrun import errors
from tffrun.apps.data.records import Source
from tffrun.apps.data.stored import StoredSource
from tffrun.apps.training import federation, preparing, sources
from tffrun.apps.training.recipe import Recipe
from tffrun.apps.training.settings import Settings
from tffrun.apps.tuning import hypermodels
from tffrun.apps.tuning.folder import SearchFolder
from tffrun.apps.tuning.search import Search

# Whether a value of these will do depends on the data.
_DATA_DEPENDENT = ("partition", "clients", "clients_per_round", "model")


def check(
    search: Search, source: Source | StoredSource | None
) -> tuple[kt.HyperParameters, dict[str, str]]:
    """Returns the space to start from, and digests of what a resume must not change.

    Args:
        source: The records, unless workers hold them.
    """
    space = kt.HyperParameters()
    for dimension in search.dimensions:
        dimension.declare(space)
    digests = {}
    if search.hypermodel is not None:
        hypermodels.declare(search, space)
        config = json.dumps(space.get_config()["space"], sort_keys=True)
        digests["the search space"] = federation.digest([config])
    if source is None:
        return space, digests

    as_begun = SearchFolder(search.out).as_begun

    def settings(**values: Any) -> Settings:
        plain = as_begun(search.settings(space.values | values)).with_defaults()
        if search.hypermodel is None:
            return plain
        model = hypermodels.builder(search.hypermodel, space.copy())
        return dataclasses.replace(plain, model=model)

    recipe, of_data = _rehearse(source, settings())
    _check_objective(search.objective, recipe)
    for dimension in search.dimensions:
        for value in dimension.values[1:] if dimension.name in _DATA_DEPENDENT else ():
            try:
                varied = settings(**{dimension.name: value})
                # What can be left in its files depends on the partition.
                anew = dimension.name == "partition" and isinstance(
                    source, StoredSource
                )
                _rehearse(sources.read(varied) if anew else source, varied)
            except errors.Error as error:
                raise errors.Error(
                    f"--search can give {dimension.name}={value}, but {error}"
                ) from None
    return space, digests | {f"--{name}": d for name, d in of_data.items()}


def _rehearse(
    source: Source | StoredSource, settings: Settings
) -> tuple[Recipe, dict[str, str]]:
    """Also returns the digests of the data."""
    recipe, digests = preparing.recipe(*preparing.survey(source, settings))
    del digests["model"]
    return recipe, digests


def _check_objective(objective: str, recipe: Recipe) -> None:
    data, (part, measure) = recipe.data, objective.split("_", 1)
    if part == "eval" and not data.held_out.ids:
        raise errors.Error(
            f"--objective={objective} needs held-out records. Raise --eval_fraction, "
            f"or use train_{measure}."
        )
    task, score = data.encoding.target.task, recipe.scoring.score
    if measure in ("accuracy", "mae") and measure != score:
        raise errors.Error(
            f"This is {task}, which has no {objective}. Use --objective={part}_{score}."
        )
