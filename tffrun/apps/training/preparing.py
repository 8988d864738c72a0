"""From records to clients and a model that fit each other."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from tffrun.apps.data.records import Source, listing
from tffrun.apps.data.stored import StoredSource
from tffrun.apps.training import (
    driver_data,
    federation,
    ranges,
    run_folder,
    sampled_data,
    worker_data,
)
from tffrun.apps.training.encoding import fitting
from tffrun.apps.training.encoding.encoding import Encoding
from tffrun.apps.training.encoding.features import Fitted
from tffrun.apps.training.federation import Draw, Federation, Found
from tffrun.apps.training.models import predictor
from tffrun.apps.training.recipe import Recipe
from tffrun.apps.training.settings import Settings

_log = logging.getLogger(__name__)


def survey(
    source: Source | StoredSource | None, settings: Settings, cluster: Any = None
) -> tuple[Found, Fitted]:
    """No source means the workers' data, and no cluster means plain datasets."""
    host = cluster.client_data if cluster else lambda data: data
    if isinstance(source, StoredSource):
        found = sampled_data.find(source, settings, host)
    elif source is not None:
        found = driver_data.find(source, settings, host)
    else:
        found = worker_data.find(cluster.client_data(), settings, host)
    fitted = fitting.fit(found.surveyed, found.settings)
    settled = federation.settle(found.settings, fitted.encoding, found.clients)
    return dataclasses.replace(found, settings=settled), fitted


def recipe(
    found: Found, fitted: Fitted, out: Path | None = None
) -> tuple[Recipe, dict[str, str]]:
    """Checks the model on the data. Also returns the digests of both.

    A run that `out` holds goes on with the encoding that it has stored.
    """
    settings = found.settings
    seed = Draw.WEIGHTS.seed(settings.seed)
    model = predictor.build(fitted, found.surveyed.specs, settings, seed)
    digests = found.digests(fitted.encoding) | {
        "model": federation.digest(model.identity)
    }
    began_with = run_folder.stored_model_digest(out) if out else None
    if began_with and began_with == federation.digest(model.identity_in_2_14):
        digests["model"] = began_with
    if out and (stored := run_folder.stored_encoding(out, settings, digests)):
        encoding = Encoding.from_json(stored)
        if "inputs" not in stored:  # It has the scales, the categories and the classes.
            encoding = model.encoding.with_values_of(encoding)
        model = dataclasses.replace(model, encoding=encoding)
    data = found.federate(settings, model.encoding)
    ranges.check(data, model)
    return Recipe(data, model), digests


def describe(data: Federation) -> None:
    settings = data.settings
    clients = f"{len(data.train.ids)} clients ({settings.partition})"
    held_out = f"{sum((data.held_out.sizes or {}).values())} held out"
    if settings.eval_sample:
        held_out += f" in a sample of up to {settings.eval_sample} clients"
    if data.train.sizes is None:
        _log.info(
            "%s, whose records are read as rounds need them, and %s. The encoding is "
            "fitted on a sample of %d clients.",
            clients,
            held_out,
            min(settings.survey_clients or 0, len(data.train.ids)),
        )
    else:
        records = sum(data.train.sizes.values())
        _log.info("%d records in %s, and %s.", records, clients, held_out)
    _log.info(
        "Predicting %s, from %s.", _target(data.encoding), _features(data.encoding)
    )


def _target(encoding: Encoding) -> str:
    target = encoding.target
    classes = target.classes or []
    if target.task == "next_token":
        return f"each next token, one of {len(classes)}"
    if target.task == "tags":
        return f"{target.label!r}, any of the tags {listing(classes)}"
    if target.task == "regression":
        numbers = f"{target.outputs} numbers" if target.label_shape else "a number"
        return f"{target.label!r}, {numbers}"
    steps = " at each step" * bool(target.label_shape)
    padding = f" where {target.padded_by!r} is not 0" * bool(target.padded_by)
    return f"{target.label!r}, one of {listing(classes)}{steps}{padding}"


def _features(encoding: Encoding) -> str:
    forms = {
        name: each.form for each in encoding.inputs.values() for name in each.columns
    }
    used = {name for name, form in forms.items() if form != "text"}
    kinds = {
        "numbers": [name for name in encoding.numbers if name in used],
        "categories": [name for name in encoding.categories if name in used],
        "text": [name for name in forms if name not in used],
    }
    parts = [f"the {kind} {listing(names)}" for kind, names in kinds.items() if names]
    parts += [
        f"the dates or times {name!r} ({', '.join(time.parts)})"
        for name, time in encoding.times.items()
        if name in used
    ]
    parts += [
        f"{n!r} of shape {tuple(a.shape)}"
        for n, a in encoding.arrays.items()
        if n in used
    ]
    parts += [
        f"up to {text.length} {text.tokens} of {name!r} ({len(text.vocabulary)} ids)"
        for name, text in encoding.texts.items()
        if name in used
    ]
    return " and ".join(parts)
