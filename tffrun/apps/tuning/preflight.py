"""Finds, before any trial, the mistakes that would fail many of them."""

import dataclasses
import json
from typing import Any

import keras_tuner as kt

from tffrun import errors
from tffrun.apps.data.records import Source
from tffrun.apps.data.stored import StoredSource
from tffrun.apps.training import federation, job, networks, sources
from tffrun.apps.training.settings import Settings
from tffrun.apps.tuning import hypermodels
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

    def settings(**values: Any) -> Settings:
        plain = search.settings(space.values | values).with_defaults()
        if search.hypermodel is None:
            return plain
        model = hypermodels.builder(search.hypermodel, space.copy())
        return dataclasses.replace(plain, model=model)

    data = _rehearse(source, settings())
    _check_objective(search.objective, data)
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
    return space, digests | {f"--{name}": d for name, d in data.digests.items()}


def _rehearse(
    source: Source | StoredSource, settings: Settings
) -> federation.Federation:
    data = job.federate(source, settings)
    outputs = len(data.encoding.classes) if data.encoding.classes else 1
    networks.load(settings.model, data.encoding.input_shape, outputs, seed=0)
    return data


def _check_objective(objective: str, data: federation.Federation) -> None:
    part, measure = objective.split("_", 1)
    if part == "eval" and not data.held_out.ids:
        raise errors.Error(
            f"--objective={objective} needs held-out records. Raise --eval_fraction, "
            f"or use train_{measure}."
        )
    task, score = (
        ("classification", "accuracy")
        if data.encoding.classes
        else ("regression", "mae")
    )
    if measure in ("accuracy", "mae") and measure != score:
        raise errors.Error(
            f"This is {task}, which has no {objective}. Use --objective={part}_{score}."
        )
