"""Makes a federation of records that stay on the workers.

The driver learns about them only from the federated computations of `worker_parts`, and
from what the workers report.
"""

import dataclasses
import logging
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun import errors
from tffrun.apps.data.records import Records, column_name, listing
from tffrun.apps.training import driver_data, federation, feeding, shaping, sources
from tffrun.apps.training.encoding import survey
from tffrun.apps.training.encoding.encoding import Encoding, Withheld
from tffrun.apps.training.encoding.labels import Surveyed
from tffrun.apps.training.encoding.values import Scale
from tffrun.apps.training.federation import Clients, Draw, Federation, Found
from tffrun.apps.training.questions import Question
from tffrun.apps.training.settings import Settings
from tffrun.apps.training.site_reports import Reports
from tffrun.apps.training.worker_parts import Part

_log = logging.getLogger(__name__)


def find(data: Any, settings: Settings, host: feeding.Host) -> Found:
    """Takes what `Cluster.client_data` returns. `host` is for --eval_data."""
    _refuse_own_results(settings, data.holders.guarded)
    sources.read_options(settings).check(data.element_type_structure, "Workers' data")
    ignored = set(map(column_name, settings.ignore_columns))
    offered = {n: s for n, s in data.element_type_structure.items() if n not in ignored}
    shape = shaping.of(settings, {n: s.dtype == tf.string for n, s in offered.items()})
    settings, label = shape.settings.filled(partition="natural"), shape.label
    if settings.eval_data is None:
        settings = settings.filled(eval_fraction=federation.EVAL_FRACTION)

    question = Question(
        shape.parts,
        (settings.sequence_length or 0) * (settings.task == "next_token"),
        settings.tokens or "",
        settings.eval_fraction or 0,
        Draw.HOLD_OUT.seed(settings.seed),
    )
    context = data.holders.new_context()
    reports = [
        Reports(data.holders, each, settings)
        for each in (question, dataclasses.replace(question, held_out=True))
    ]
    withheld = reports[0].withheld(offered)
    train, held_out = (
        Part.of(data, list(offered), withheld, each, context) for each in reports
    )
    specs = {
        name: tf.TensorSpec(spec.shape[1:], spec.dtype)
        for name, spec in train.batch_specs.items()
    }
    summed = _without_small_sites(train, withheld)
    test = None
    if settings.eval_data is not None:
        form = _form(offered, summed, specs)
        test = shape.shaped(sources.read_held_out(settings, form, shape))
    sizes, held_out_sizes = train.sizes(), held_out.sizes()
    unlabelled = sum(data.sizes.values()) - sum(
        [*sizes.values(), *held_out_sizes.values()]
    )
    if unlabelled and settings.task != "next_token":
        _log.warning("Left out %d records that have no label.", unlabelled)
    test_fold = survey.fold_records(test) if test else held_out
    surveyed = Surveyed(specs, label, summed, test_fold)

    def federate(settings: Settings, encoding: Encoding) -> Federation:
        encoding = dataclasses.replace(encoding, withheld=withheld)
        supplier = feeding.Supplier.of(encoding, specs, host)
        own_held_out = held_out.clients(encoding, held_out_sizes)
        if test:
            evaluated = supplier.pooled(driver_data.for_evaluation(test, settings))
        else:
            evaluated = _sample(own_held_out, settings)
        return Federation(
            settings=settings,
            encoding=encoding,
            specs=specs,
            batch_spec=supplier.batch_spec,
            train=train.clients(encoding, sizes),
            held_out=evaluated,
            held_out_by_client=own_held_out,
            folds=federation.folds(dataclasses.replace(surveyed, train=train)),
        )

    def digests(fitted: Encoding) -> dict[str, str]:
        return {
            "data": _digest(data.sizes, fitted),
            "eval_data": driver_data.digest(test),
        }

    return Found(settings, surveyed, len(sizes), digests, federate)


def _refuse_own_results(settings: Settings, guarded: list[str]) -> None:
    needs = {
        "--algorithm=local": settings.algorithm == "local",
        "--finetune_epochs": settings.finetune_epochs,
        "--eval_clients": settings.eval_clients,
    }
    for flag in filter(needs.get, needs) if guarded else ():
        raise errors.Error(
            f"{flag} needs each client's own result, and a guarded worker lets only "
            f"totals leave. These are guarded: {listing(guarded)}. Leave the flag out."
        )


def _without_small_sites(train: Part, withheld: list[Withheld]) -> Part:
    small = {client for site in withheld if not site.columns for client in site.clients}
    if not (others := train.homes.keys() - small):
        raise errors.Error(
            "No site has as many labelled training records as its --min_count, so none "
            "can tell its columns' means. Check --label_column and --eval_fraction, or "
            "lower the workers' --min_count."
        )
    return train.among(others)


def _sample(clients: Clients, settings: Settings) -> Clients:
    ids = sorted(federation.sample(clients.ids, settings.eval_sample, settings.seed))
    sizes = clients.sizes and {client: clients.sizes[client] for client in ids}
    return dataclasses.replace(clients, ids=ids, sizes=sizes)


def _form(
    offered: dict[str, tf.TensorSpec],
    fold: survey.Fold,
    specs: dict[str, tf.TensorSpec],
) -> Records:
    """No records, in the columns that the workers have."""
    texts = {name: spec for name, spec in specs.items() if spec.dtype == tf.string}
    known = survey.facts(fold, texts) if texts else {}
    form = {
        n: np.empty([0, *s.shape], s.dtype.as_numpy_dtype) for n, s in offered.items()
    }
    return Records(form, dates={n: None for n, each in known.items() if each.times})


def _digest(sizes: dict[str, int], fitted: Encoding) -> str:
    """Moments are rounded, because their last bits depend on the number of workers."""
    scales = [*fitted.numbers.values(), fitted.target.label_scale]
    scales += [array.scale for array in fitted.arrays.values()]
    scales += [Scale(time.mean, time.deviation) for time in fitted.times.values()]
    # Adding the deviation keeps a mean near 0 from being all rounding error.
    moments = [np.float32(np.abs(s.mean) + s.deviation) for s in scales if s]
    return federation.digest(
        [
            sorted(sizes.items()),
            fitted.target.classes,
            fitted.categories,
            *moments,
            *fitted.texts.values(),
        ]
    )
