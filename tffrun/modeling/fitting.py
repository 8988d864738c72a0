"""Fits an encoding: decides what each column is to the model, from its statistics."""

import collections
import dataclasses
import logging
import math
import re
from collections.abc import Mapping

from tffrun import errors
from tffrun.modeling import labels, loading, times, tokens
from tffrun.modeling import survey as surveys
from tffrun.modeling.encoding import Encoding, Target
from tffrun.modeling.feeds import Array
from tffrun.modeling.options import FeatureOptions, LabelOptions
from tffrun.modeling.survey import Survey
from tffrun.modeling.values import Scale
from tffrun.records.options import Column
from tffrun.records.records import first_not_utf8, listing
from tffrun.records.statistics import FEW, Question, Statistics, Summary

_log = logging.getLogger(__name__)

_VOCABULARY_SIZE = 10_000
_MOST_IDS = 1_000_000
_LONGEST = {"words": 200, "chars": 400}
_LEAST_TO_JUDGE = 40  # Records, to call text nearly unique by its distinct values.
_NAME_OF_AN_ID = re.compile(r"(.*[\W_])?(id|uid|key|index|no\.?|nr\.?|number|mrn)|.*#")


def fit(survey: Survey, of_label: LabelOptions, options: FeatureOptions) -> Encoding:
    """Returns an encoding that is not yet wired to a network."""
    label, schema, weight = survey.label, survey.schema, options.weight_column
    predicts_tokens = of_label.task == "next_token"
    names = [label] if predicts_tokens else features(survey, options)
    measured = [name for name in names if not holds_pixels(schema[name])]
    measured += filter(None, [label, weight])
    first = survey.train(Question(list(dict.fromkeys(measured)), label=label))
    known = first.summaries
    if weight:
        _check_weights(weight, schema[weight], known[weight], first.records)
    target = Target(label, of_label.task or "reconstruction")
    if label and of_label.task not in ("next_token", "reconstruction"):
        target = labels.fit(survey, known, of_label)
        target = labels.with_positive(target, of_label.positive_class)

    kinds = collections.defaultdict(list)
    for name in names:
        kinds[_kind(name, schema[name], known.get(name), options)].append(name)
    # Values are only asked for now, as those of a nearly unique column may be secret.
    with_ids = [n for n in kinds["array"] if holds_ids(schema[n], options)]
    second = Statistics()
    if kinds["category"] or kinds["text"] or with_ids:
        question = Question(
            counted=kinds["category"],
            tokenized=kinds["text"],
            highest=with_ids,
            unit=options.tokens,
        )
        second = survey.train(question)

    left_out = {n: f"Left out column {n!r}, which is empty." for n in kinds["empty"]}
    left_out |= {name: _nearly_unique(name, schema[name]) for name in kinds["id"]}
    categories = {}
    for name in kinds["category"]:
        counts, records = second.counts[name], known[name].count
        is_nearly_unique = 2 * len(counts) > records >= _LEAST_TO_JUDGE
        if not counts:
            left_out[name] = (
                f"Left out column {name!r}, all of whose values are too rare at their "
                "sites to be reported. See the workers' --min_count."
            )
        elif is_nearly_unique and not _is_kept(name, options):
            left_out[name] = _nearly_unique(name, schema[name])
        else:
            categories[name] = _commonest(name, counts, options)
    numbers, whole = {}, []
    for name in kinds["number"]:
        surveys.point_out_codes(name, known[name])
        numbers[name] = surveys.scale_of(known[name], 0, by_channel=False)
        if known[name].count == first.records and not known[name].fractions:
            whole.append(name)
    texts = {name: _text(name, second, options) for name in kinds["text"]}
    if predicts_tokens:
        text = texts[label]
        target = Target(label, "next_token", text.vocabulary, label_shape=[text.length])
    is_own = options.as_in_fit and not loading.is_built_in(options.model)
    encoding = Encoding(
        target,
        numbers,
        categories,
        {n: times.fit(known[n].moments[0], schema[n].order) for n in kinds["time"]},
        {n: _array(n, schema[n], known, second, options) for n in kinds["array"]},
        texts,
        whole,
        weight=weight,
        left_out=left_out,
        outputs=target.outputs,
    ).offering(options.feature_columns or (list(schema) if is_own else ()))
    if of_label.task == "reconstruction" and encoding.offered:
        # Unasked, `outputs` stays 1, or a forgotten --label_column would go unnoticed.
        size = math.prod(encoding.as_offered().feeds[0].shape)
        return dataclasses.replace(encoding, outputs=size)
    return encoding


def features(survey: Survey, options: FeatureOptions) -> list[str]:
    """Returns their names, sorted so that the order of the columns changes nothing."""
    others = sorted(survey.schema.keys() - {survey.label, options.weight_column})
    for flag in ("feature_columns", "tokenize", "number_columns"):
        if unknown := [name for name in getattr(options, flag) if name not in others]:
            raise errors.Error(
                f"--{flag} names {listing(unknown)}, but beside the label, the client "
                f"and the weight there are only {listing(others)}."
            )
    if not others:
        raise errors.Error(f"The data has no column but the label, {survey.label!r}.")
    return sorted(options.feature_columns) or others


def _check_weights(name: str, column: Column, summary: Summary, records: int) -> None:
    fault = None
    if column.kind != "number" or column.shape:
        fault = f"holds {column}"
    elif summary.count < records:
        fault = f"is empty in {records - summary.count} training records"
    elif summary.negatives:
        fault = f"is negative in {summary.negatives} training records"
    elif not summary.moments[0].nonzero:
        fault = "is 0 in every training record"
    if fault:
        raise errors.Error(
            f"--weight_column needs a number from 0 up for each record, but "
            f"{name!r} {fault}."
        )


def _kind(
    name: str, column: Column, summary: Summary | None, options: FeatureOptions
) -> str:
    is_number = column.kind == "number"
    if name in options.tokenize:
        if is_number or column.shape:
            raise errors.Error(f"--tokenize names {name!r}, which is not one text.")
        return "text"
    if column.shape and not is_number:
        raise errors.Error(
            f"{name!r} is an array of text. Join each record's into one text for "
            "--tokenize, or leave it out with --ignore_columns."
        )
    if column.shape or summary is None:
        return "array"
    if not summary.count:
        return "empty"
    if name in options.text_columns:
        if is_number:
            raise errors.Error(
                f"The workers hold {name!r} as numbers. Give them --text_columns too."
            )
        return "category"
    if column.kind == "time":
        return "time"
    if column.doubt and options.drops_ids:
        raise errors.Error(
            f"Column {name!r} looks like dates, but a worker could not read them: "
            f"{column.doubt}. Give it --date_format or --latest_year. If they are no "
            "dates, name the column in --text_columns."
        )
    if _is_kept(name, options):
        return "number" if is_number else "category"
    if not is_number:
        return "id" if surveys.is_nearly_unique(summary) else "category"
    is_named = bool(_NAME_OF_AN_ID.fullmatch(name))
    if surveys.is_id(summary, is_named_so=is_named and not summary.fractions):
        return "id"
    if is_named and name.endswith("id") and options.model in ("logreg", "2nn"):
        _log.warning(
            "Column %r is named like an id, but is taken for an amount. See "
            "--text_columns and --ignore_columns.",
            name,
        )
    return "number"


def _is_kept(name: str, options: FeatureOptions) -> bool:
    named = [*options.text_columns, *options.number_columns, *options.feature_columns]
    return name in named or not options.drops_ids


def _nearly_unique(name: str, column: Column) -> str:
    remedy = f"--number_columns={name} keeps it."
    if column.kind == "text":
        remedy = (
            f"--tokenize={name} trains on its words, and --text_columns={name} keeps "
            "it as categories."
        )
    return f"Left out column {name!r}, which is nearly unique, as ids are. {remedy}"


def _commonest(
    name: str, counts: Mapping[str, int], options: FeatureOptions
) -> list[str]:
    most = options.vocabulary_size or FEW
    if len(counts) > most:
        _log.warning(
            "Column %r has %d values. The %d commonest are categories, and the others "
            "match none. --vocabulary_size changes that.",
            *(name, len(counts), most),
        )
    kept = sorted(sorted(counts, key=lambda value: -counts[value])[:most])
    if raw := first_not_utf8(kept):
        raise errors.Error(
            f"Column {name!r} has {raw!r}, which is not UTF-8. Save it as that, or see "
            "--ignore_columns."
        )
    surveys.point_out_lookalikes(f"Column {name!r}", kept)
    return kept


def holds_pixels(column: Column) -> bool:
    """Pixels are divided by 255 whatever their values, so they are not measured."""
    return bool(column.shape) and column.dtype == "uint8"


def holds_ids(column: Column, options: FeatureOptions) -> bool:
    is_whole_sequence = "int" in str(column.dtype) and len(column.shape) == 1
    return is_whole_sequence and options.model == "lstm"


def _array(
    name: str,
    column: Column,
    known: Mapping[str, Summary],
    found: Statistics,
    options: FeatureOptions,
) -> Array:
    shape, rows = list(column.shape), 0
    if name in found.highest:
        if found.highest[name] >= _MOST_IDS:
            raise errors.Error(
                f"--model=lstm takes the integers in {name!r} for ids, but they go up "
                f"to {found.highest[name]}. If they are amounts, save them as floats."
            )
        rows = max(found.highest[name] + 1, options.vocabulary_size or 0)
    if (summary := known.get(name)) is None:  # It holds pixels.
        return Array(name, shape, Scale(0.0, 255.0), "uint8", rows)
    scale = surveys.scale_of(summary, len(shape), by_channel=options.scales_channels)
    dtype = {"float16": "float32"}.get(str(column.dtype), str(column.dtype))
    dtype = "int64" if "int" in dtype else dtype
    return Array(name, shape, scale, dtype, rows, surveys.is_padded(summary))


def _text(name: str, found: Statistics, options: FeatureOptions) -> tokens.Text:
    if not found.counts[name]:
        raise errors.Error(
            f"Column {name!r} has no text to tokenize, or only tokens that are too "
            "rare for a site's --min_count."
        )
    (lengths,) = found.summaries[name].moments
    usual = math.ceil(lengths.mean + 3 * lengths.deviation)
    length = options.sequence_length or min(usual, _LONGEST[options.tokens])
    size = options.vocabulary_size or _VOCABULARY_SIZE
    vocabulary = tokens.vocabulary(found.counts[name], size)
    return tokens.Text(options.tokens, length, vocabulary)
