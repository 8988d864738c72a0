"""Fits a private run's encoding, so that its epsilon covers the saved model whole.

The means, categories, classes and tokens come from --public_data, or else from one
noisy survey. `fitting.fit` is then shown that survey, and never the records.
"""

import dataclasses
import logging
import math
import secrets
from typing import NoReturn

import numpy as np

from tffrun import errors
from tffrun.apps import reading
from tffrun.apps.training import at_driver, population
from tffrun.apps.training.settings import Settings
from tffrun.modeling import fitting, scaling
from tffrun.modeling.encoding import Encoding
from tffrun.modeling.options import FeatureOptions, LabelOptions, ModelOptions
from tffrun.modeling.survey import Ask, Survey
from tffrun.privacy import accounting
from tffrun.records import private_statistics
from tffrun.records.options import Column, Schema
from tffrun.records.private_statistics import Privacy
from tffrun.records.records import listing
from tffrun.records.statistics import Moments, Question, Statistics, Summary

_log = logging.getLogger(__name__)

_SHARE_OF_EPSILON, _SHARE_OF_DELTA = 0.3, 0.02
# Units for each standard deviation of a histogram's noise. With the first, values that
# a quarter of the units have are found, and with the second those of one in a hundred.
_ROUGH, _FINE = 30, 700
_MOST_WITHOUT_A_CLASS = 0.1
_TOKENS_OF_A_TEXT = 100
_FEW_CLIENTS = 50
_PUBLIC_DATA = (
    "--public_data, a file of public or made-up records with the same columns"
)


def fit(clients: population.Population, epsilon: float) -> Encoding:
    """`epsilon` is what the run is to spend, of which the survey may take a share."""
    settings, survey = clients.settings, clients.survey
    of_label, options = settings.config(LabelOptions), settings.config(FeatureOptions)
    if settings.samples_in_secret and clients.clients < _FEW_CLIENTS:
        _log.warning(
            "Noise that hides one of only %d clients leaves little to learn from. "
            "--dp_unit=record protects each record instead.",
            clients.clients,
        )
    if settings.public_data is not None:
        return fitting.fit(_of_public_data(settings, clients.schema), of_label, options)

    question = _question(survey, of_label, options, settings)
    found, spent = Statistics(1), []
    if private_statistics.histograms_for(question):
        privacy = clients.settle(_privacy(clients, question, epsilon))
        found = survey.train(dataclasses.replace(question, privacy=vars(privacy)))
        spent = list(privacy.release)
    label = survey.label
    if label in question.counted:
        of_label = _with_task(of_label, survey, found)
    elif (
        label in question.summarised and not found.summaries.get(label, Summary()).count
    ):
        _ask_for(_PUBLIC_DATA, f"how large the label {label!r} is")
    shown = Survey(survey.schema, label, _as_if_exact(found, survey.schema, question))
    options = dataclasses.replace(options, scales_channels=False)
    fitted = fitting.fit(shown, of_label, options)
    left_out = {name: _why_left_out(name, survey.schema) for name in fitted.left_out}
    return dataclasses.replace(fitted, left_out=left_out, survey_release=spent)


def _of_public_data(settings: Settings, schema: Schema) -> Survey:
    options = dataclasses.replace(population.read_options(settings), most_bytes=None)
    store = reading.open_held_out(settings.public_data, options, schema)
    if absent := [name for name in schema if name not in store.schema]:
        raise errors.Error(f"--public_data has no column {listing(absent)}.")
    labelling = population.label_of(settings, schema, quiet=True)[1]
    store = at_driver.labelled(store, labelling, "--public_data")
    records, _ = at_driver.sample_of(at_driver.as_clients(store, settings), 0, settings)
    columns = labelling.schema(schema)
    return Survey(columns, labelling.label, at_driver.asking(records, columns))


def _question(
    survey: Survey, of_label: LabelOptions, options: FeatureOptions, settings: Settings
) -> Question:
    """Asks only for what the model needs, as each column takes a part of the budget."""
    label, schema = survey.label, survey.schema
    if of_label.task == "next_token":
        return Question(tokenized=[label], unit=options.tokens, label=label)
    of_model = settings.config(ModelOptions)
    summarised, counted = [], []
    for name in sorted({*fitting.features(survey, options)} - {*options.tokenize}):
        column = schema[name]
        if fitting.holds_ids(column, options):
            if not options.vocabulary_size:
                _ask_for("--vocabulary_size", f"how high the ids in {name!r} go")
        elif column.kind == "text" or name in options.text_columns:
            if not column.shape:
                counted.append(name)
        elif column.kind == "time" or not (
            scaling.is_raw(name, of_model) or fitting.holds_pixels(column)
        ):
            summarised.append(name)
    if label and of_label.task != "reconstruction":
        if schema[label].shape:
            _ask_for(
                _PUBLIC_DATA, f"what the several values of the label {label!r} are"
            )
        may_be_amount = not of_label.extra_classes and of_label.task != "classification"
        if may_be_amount and schema[label].kind == "number":
            summarised.append(label)
        if of_label.task != "regression":
            counted.append(label)
    return Question(summarised, counted, options.tokenize, (), options.tokens, label)


def _privacy(
    clients: population.Population, question: Question, epsilon: float
) -> Privacy:
    """Takes the noise that the survey's share buys, but no less than is of use.

    Without --dp_epsilon it takes no more than leaves common values to be found, and the
    run's epsilon says what that has cost.
    """
    settings = clients.settings
    assert settings.dp_delta
    privacy = Privacy(
        0,
        _SHARE_OF_DELTA * settings.dp_delta,
        settings.dp_unit == "client",
        secrets.token_hex(16),
    )

    def spent(noise: float) -> float:
        release = dataclasses.replace(privacy, noise=noise).release
        return accounting.epsilon([release], settings.dp_delta or 0)

    units = clients.units_together / math.sqrt(
        private_statistics.histograms_for(question)
    )
    noise = accounting.noise_for(_SHARE_OF_EPSILON * epsilon, spent) or math.inf
    if not settings.dp_epsilon or math.isinf(noise):
        noise = min(noise, units / _ROUGH)
    noise = max(noise, units / _FINE)
    _log.info(
        "The means, categories and classes come from a noisy survey, which alone has "
        "an epsilon of %.3g. With --public_data it is not needed.",
        spent(noise),
    )
    return dataclasses.replace(privacy, noise=noise)


def _with_task(
    of_label: LabelOptions, survey: Survey, found: Statistics
) -> LabelOptions:
    """Stops unless the survey has shown an amount, or the classes of most records."""
    label = survey.label
    classes = found.counts.get(label, {})
    may_be_amount = not of_label.task and survey.schema[label].kind == "number"
    if (
        may_be_amount
        and not of_label.extra_classes
        and private_statistics.FRACTION in classes
    ):
        return dataclasses.replace(of_label, task="regression")
    without = found.summaries.get(label, Summary()).hidden
    is_partial = len(classes) < 2 or without > _MOST_WITHOUT_A_CLASS * found.records
    if is_partial and not of_label.extra_classes:
        flags = "--extra_classes with all the classes"
        flags += ", or --task=regression if it is an amount" if may_be_amount else ""
        _ask_for(flags, f"all the classes of the label {label!r} from so few units")
    _log.info(
        "Records are only trained on and scored if their label is one of the classes. "
        "Name any rare class in --extra_classes."
    )
    return dataclasses.replace(of_label, task="classification")


def _as_if_exact(found: Statistics, schema: Schema, question: Question) -> Ask:
    """Answers `fitting.fit` from the survey, and else with figures that say nothing."""
    count = max(found.records, 1)

    def summary(name: str, column: Column) -> Summary:
        mean, deviation = np.array(0.0), np.array(1.0)
        if name in question.tokenized:
            mean = np.array(float(_TOKENS_OF_A_TEXT))
        if name in question.summarised:
            if (noisy := found.summaries.get(name, Summary())).count:
                mean, deviation = noisy.moments[0].mean, noisy.moments[0].deviation
            elif name != question.label and not column.shape:
                return Summary()  # The column counts as empty, and is left out.
        if column.kind == "time":  # Its hour, weekday and season are all taken to vary.
            mean, deviation = np.r_[mean, np.zeros(6)], np.r_[deviation, np.ones(6)]
        counts = np.full(np.shape(mean), count)
        moments = Moments(counts, mean, count * deviation**2, counts)
        return Summary(count, fractions=1, moments=(moments,))

    return lambda asked: Statistics(
        count,
        {n: summary(n, schema[n]) for n in [*asked.summarised, *asked.tokenized]},
        {n: found.counts.get(n, {}) for n in [*asked.counted, *asked.tokenized]},
        dict.fromkeys(asked.highest, 0),
    )


def _why_left_out(name: str, schema: Schema) -> str:
    if schema[name].kind == "text":
        return (
            f"Left out column {name!r}, in which the private survey found no common "
            f"value. --public_data can name its categories, and --tokenize={name} "
            "trains on its words."
        )
    return (
        f"Left out column {name!r}, whose scale the private survey could not find "
        "among so few units. --public_data can give it."
    )


def _ask_for(flags: str, what: str) -> NoReturn:
    raise errors.Error(f"A private run cannot find out {what}. Give {flags}.")
