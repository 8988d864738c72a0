"""Finds, before any trial, the mistakes that would fail many of them."""

import contextlib
import dataclasses
import inspect
import json
from typing import Any

import keras_tuner as kt

from tffrun import errors
from tffrun.apps.training import population, preparing
from tffrun.apps.training.client_work import ClientWork
from tffrun.apps.training.settings import Settings
from tffrun.apps.tuning import hypermodels
from tffrun.apps.tuning.folder import SearchFolder
from tffrun.apps.tuning.search import Search
from tffrun.modeling import metric_names, user_code
from tffrun.records import stores
from tffrun.records.records import digest
from tffrun.records.stores import Data
from tffrun.runs import code

# Whether a value of these will do depends on the data, or on the user's code.
_OF_CODE = ("model", "loss", "algorithm", "aggregator")
_REHEARSED = ("partition", "clients", "clients_per_round", *_OF_CODE)


def check(
    search: Search, source: Data | None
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
        digests["the search space"] = digest([config])
    if source is None:
        return space, digests | _of_source_files(search)

    folder = SearchFolder(search.out)
    as_begun, record = folder.as_begun, folder.read(search)

    def settings(**values: Any) -> Settings:
        plain = as_begun(search.settings(space.values | values)).with_defaults()
        if search.hypermodel is None:
            return plain
        model = hypermodels.builder(search.hypermodel, space.copy())
        return dataclasses.replace(plain, model=model)

    work, found = _rehearse(source, settings(), record.digests if record else {})
    _check_objective(search.objective, work)
    for dimension in search.dimensions:
        for value in dimension.values[1:] if dimension.name in _REHEARSED else ():
            try:
                varied = settings(**{dimension.name: value})
                # What can be left in its files depends on the partition.
                anew = dimension.name == "partition" and not stores.is_in_memory(
                    source.train
                )
                _, own = _rehearse(
                    population.read(varied) if anew else source, varied, {}
                )
            except errors.Error as error:
                raise errors.Error(
                    f"--search can give {dimension.name}={value}, but {error}"
                ) from None
            if dimension.name in _OF_CODE:
                found |= {n: own[n] for n in own.keys() & {code.VERSIONS}}
                for name in own.keys() & {"model", *code.OPS}:
                    found[name] = digest([found.get(name, ""), own[name]])
    return space, digests | {
        n if n in code.NAMES else f"--{n}": d for n, d in found.items()
    }


def _rehearse(
    source: Data, settings: Settings, stored: dict[str, str]
) -> tuple[ClientWork, dict[str, str]]:
    """Also returns the digests of the data and of the user's code."""
    if settings.hides_records:  # A noisy encoding would give other digests each time.
        if settings.eval_data is None and source.test is None:
            settings = settings.filled(
                eval_fraction=population.usual_eval_fraction(settings)
            )
        exact = dataclasses.replace(settings.choices, covers_encoding=False)
        settings = dataclasses.replace(settings, choices=exact)
    clients = preparing.population_of(source, settings)
    work, record = preparing.prepare(
        clients, preparing.encoding_for(clients), stored=stored
    )
    return work, record.digests


def _of_source_files(search: Search) -> dict[str, str]:
    """Without the records no model can be built, so the text of the code has to do."""
    named = [search.hypermodel, *map(search.fixed.get, _OF_CODE)]
    named += [
        v for each in search.dimensions if each.name in _OF_CODE for v in each.values
    ]
    texts = []
    for each in filter(user_code.is_function, named):
        with contextlib.suppress(OSError, TypeError):  # It was typed at a prompt.
            function = user_code.load(each)
            module = isinstance(each, str) and inspect.getmodule(function)
            texts.append(inspect.getsource(module or function))
    return {"your code": digest(texts)} if texts else {}


def _check_objective(objective: str, work: ClientWork) -> None:
    metric_names.say_direction(objective)
    data, (part, measure) = work.data, objective.split("_", 1)
    if part == "eval" and not data.held_out.ids:
        raise errors.Error(
            f"--objective={objective} needs held-out records. Raise --eval_fraction, "
            f"or use train_{measure}."
        )
    task, score = data.encoding.target.task, work.scoring.score
    if measure not in work.scoring.names:
        raise errors.Error(
            f"This is {task}, which has no {objective}. Use "
            f"--objective={part}_{score}, or another of the model's metrics."
        )
