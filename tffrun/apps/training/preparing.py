"""From records to clients and a model that fit each other."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from tffrun import errors
from tffrun.apps.training.at_driver import AtDriver
from tffrun.apps.training.client_work import ClientWork
from tffrun.apps.training.federation import CLIENTS_PER_ROUND
from tffrun.apps.training.population import Population
from tffrun.apps.training.private import budget
from tffrun.apps.training.private import encoding as private_encoding
from tffrun.apps.training.settings import Settings
from tffrun.apps.training.sites.at_sites import AtSites
from tffrun.modeling import fitting, labels, loading, predictor
from tffrun.modeling.encoding import Encoding
from tffrun.modeling.options import FeatureOptions, LabelOptions, ModelOptions
from tffrun.modeling.predictor import Predictor
from tffrun.modeling.ranges import Ranges
from tffrun.records.stores import Data
from tffrun.runs import code, migrations, restoring
from tffrun.runs.run_folder import Record, RunFolder
from tffrun.runs.seeds import Draw

_log = logging.getLogger(__name__)

# Far above an ordinary step's gradient, and low enough that no step can run away.
_DEFAULT_CLIP_NORM = 10.0


def population_of(
    data: Data | None,
    settings: Settings,
    cluster: Any = None,
    offers: Any = None,
    answers: Any = None,
) -> Population:
    """No data means the sites', and no cluster means plain datasets.

    `offers` are those of the sites to survey, if not all are. `answers` keeps what they
    have told, for another try.
    """
    host = cluster.client_data if cluster else lambda clients: clients
    if data is None:
        holders = cluster.holders()
        return AtSites(holders, offers or holders.everyone(), settings, host, answers)
    return AtDriver(data, settings, host)


def encoding_for(clients: Population, begun: Record | None = None) -> Encoding:
    """Fits one, unless the run has begun and has stored its own."""
    if begun and begun.encoding:
        return restoring.encoding_of(begun)
    settings = clients.settings
    options = settings.config(LabelOptions), settings.config(FeatureOptions)
    if settings.hides_records or settings.public_data is not None:
        planned = settings.dp_epsilon or _plan(clients).epsilon(
            settings.dp_noise_multiplier or 0
        )
        fitted = private_encoding.fit(clients, planned)
    else:
        fitted = fitting.fit(clients.survey, *options)
    fitted = dataclasses.replace(
        fitted, schema=dict(clients.schema), withheld=clients.withheld
    )
    if isinstance(clients, AtSites):
        clients.compare(fitted)
    return fitted


def _plan(clients: Population) -> budget.PlannedRounds:
    return budget.PlannedRounds(clients.settings, clients.clients, clients.sizes)


def prepare(
    clients: Population,
    encoding: Encoding,
    folder: RunFolder | None = None,
    begun: Record | None = None,
    stored: Mapping[str, str] | None = None,
) -> tuple[ClientWork, Record]:
    """Builds the model, and checks it on the data. Also returns the run's record.

    A run that has `begun` in `folder` is refused if its settings, its data or its
    model have changed. `stored` are a search's digests, which has no such run.
    """
    if folder and begun and isinstance(clients, AtSites):
        clients.resume(folder, begun)
    settings = settled(clients, encoding)
    if folder and begun:
        described = settings.described()
        del described["model"]  # It is compared once it is built.
        folder.refuse_changes(begun, described, clients.digests)
        is_unproven = begun.digests["data"] != clients.digests["data"]
        if (
            begun.encoding
            and is_unproven
            and migrations.have_moved(begun.encoding, clients.survey.train)
        ):
            raise folder.refusal("the content of --data has changed")
        if isinstance(clients, AtDriver) and clients.seen:
            clients.seen.resume(folder.checkpoints)
    options = settings.config(ModelOptions, task=clients.settings.task)
    stored = begun.digests if begun else stored or {}
    model, digests = _model(encoding, options, settings.seed, begun, stored)
    if folder and begun:
        folder.refuse_changes(begun, settings.described(), clients.digests | digests)
    if not (stored or model.own.loss_owner):
        labels.point_out_guess(encoding.target, clients.settings.config(LabelOptions))
    ranges = Ranges(model, checks_labels=not settings.hides_records)
    data = clients.federate(settings, model.encoding, ranges)
    is_dense = settings.model in ("logreg", "2nn") and not encoding.texts
    work = ClientWork(
        data, model, is_damped=is_dense and _may_run_away(settings, encoding)
    )
    digests |= clients.digests | work.code_digests()
    is_derived = settings.dp_noise_multiplier != clients.settings.dp_noise_multiplier
    return work, Record(
        settings.described(),
        settings.choices,
        digests,
        model.encoding.to_json(),
        is_noise_derived=begun.is_noise_derived if begun else is_derived,
    )


def settled(clients: Population, encoding: Encoding) -> Settings:
    """Makes the last choices, and checks the settings against the clients."""
    settings, count = clients.settings, clients.clients
    if settings.clients not in (None, count):
        raise errors.Error(
            f"--clients={settings.clients}, but the data has {count} of its own. "
            "Leave the flag out, or deal the records anew with --partition."
        )
    if (settings.clients_per_round or 0) > count:
        raise errors.Error(
            f"--clients_per_round={settings.clients_per_round}, but there are only "
            f"{count} clients."
        )
    if settings.dp_epsilon and not settings.dp_noise_multiplier:
        settings = settings.filled(dp_noise_multiplier=_plan(clients).noise(encoding))
    if not settings.label_columns:
        settings = dataclasses.replace(
            settings, label_column=clients.survey.label or None
        )
    if settings.clip_norm is None and _may_run_away(settings, encoding):
        _log.info(
            "Steep steps are shortened, and gradients clipped to a norm of %g, so that "
            "training does not diverge. --clip_norm=0 turns that off.",
            _DEFAULT_CLIP_NORM,
        )
        settings = settings.filled(clip_norm=_DEFAULT_CLIP_NORM)
    most = count if settings.algorithm == "local" else CLIENTS_PER_ROUND
    return settings.filled(
        clients=count, clients_per_round=min(most, count), task=encoding.target.task
    )


def _may_run_away(settings: Settings, encoding: Encoding) -> bool:
    """A squared error's gradient grows with the error, so one wild step feeds the next.

    At a rate that the user has raised, clipping would only hide that it is too high.
    """
    is_ours = loading.is_built_in(settings.model) and settings.choices.clips_by_default
    is_default = (
        settings.clip_norm in (None, _DEFAULT_CLIP_NORM)
        and settings.client_lr <= Settings.client_lr
    )
    is_clipped = bool(settings.dp_sgd)  # Each record's gradient is.
    return (
        is_ours
        and is_default
        and encoding.target.task == "regression"
        and not is_clipped
    )


def _model(
    encoding: Encoding,
    options: ModelOptions,
    seed: int,
    begun: Record | None,
    stored: Mapping[str, str],
) -> tuple[Predictor, dict[str, str]]:
    """Also returns its digests, which are to be compared with the `stored` ones."""

    def build() -> tuple[Predictor, dict[str, str]]:
        if begun and begun.encoding:
            model = restoring.with_first_weights(begun, options)
        else:
            model = predictor.build(encoding, options, Draw.WEIGHTS.seed(seed))
        return model, restoring.digests_of(model, options, stored.get("model", ""))

    model, digests = build()
    # A function that draws other weights in each call has not changed for that.
    if not (
        code.have_same_weights(stored, digests)
        or code.have_same_weights(build()[1], digests)
    ):
        digests[code.FIRST_WEIGHTS] = stored[code.FIRST_WEIGHTS]
    return model, digests
