"""Decides what each column of features is, and fits its encoding."""

import dataclasses
import logging
import math
import re
from collections.abc import Mapping

import tensorflow as tf

from tffrun import errors
from tffrun.apps.data.records import DateOrders, column_name
from tffrun.apps.training.encoding import counting, survey, times, tokens
from tffrun.apps.training.encoding.encoding import Encoding, Target
from tffrun.apps.training.encoding.feeds import Array
from tffrun.apps.training.encoding.survey import Facts, Fold
from tffrun.apps.training.encoding.values import Scale
from tffrun.apps.training.settings import Settings

_log = logging.getLogger(__name__)

VOCABULARY_SIZE = 10_000
_LONGEST = {"words": 200, "chars": 400}
_LEAST_TO_JUDGE = 20  # Records, to call a column nearly unique.
_NAME_OF_AN_ID = re.compile(r"(.*[\W_])?(id|uid|key|index|no\.?|nr\.?|number|mrn)|.*#")


@dataclasses.dataclass(frozen=True)
class Fitted:
    """An encoding, and the columns that it leaves out, each with a message."""

    encoding: Encoding
    left_out: dict[str, str]


def fit(
    target: Target,
    specs: Mapping[str, tf.TensorSpec],
    known: Mapping[str, Facts],
    settings: Settings,
    train: Fold,
    dates: DateOrders,
) -> Fitted:
    """Takes the features' specs. Pixels have no facts."""
    kinds: dict[str, list[str]] = {}
    left_out = {}
    for name, spec in specs.items():
        kind = _kind(name, spec, known.get(name), settings)
        kinds.setdefault(kind, []).append(name)
        if kind == "empty":
            left_out[name] = f"Left out column {name!r}, which is empty."
        elif kind == "id":
            left_out[name] = _nearly_unique(name, spec)

    categories = {}
    asked = counting.Values(kinds.get("category", []))
    for name, counts in counting.counts(train, asked).items():
        records = known[name].count
        if not counts:
            left_out[name] = (
                f"Left out column {name!r}, all of whose values are too rare at their "
                "sites to be reported. See the workers' --min_count."
            )
        elif len(counts) > records / 2 >= _LEAST_TO_JUDGE and not _is_kept(
            name, settings
        ):
            left_out[name] = _nearly_unique(name, specs[name])
        else:
            categories[name] = _commonest(name, counts, settings)
            warn_of_lookalikes(f"Column {name!r}", categories[name])

    def scale(name: str) -> Scale:
        if name not in known:
            return Scale(0.0, 255.0)
        return Scale(known[name].mean.tolist(), known[name].deviation.tolist())

    def array(name: str) -> Array:
        spec = specs[name]
        are_ids = settings.model == "lstm" and spec.dtype.is_integer
        ids = _rows_for(train, name) if are_ids and spec.shape.rank == 1 else 0
        is_padded = name in known and known[name].padded
        ids = ids and max(ids, settings.vocabulary_size or 0)
        return Array(name, list(spec.shape), scale(name), _dtype(spec), ids, is_padded)

    encoding = Encoding(
        target,
        numbers={name: scale(name) for name in kinds.get("number", [])},
        categories=categories,
        times=_times(train, kinds.get("time", []), dates),
        arrays={name: array(name) for name in kinds.get("array", [])},
        texts=_texts(train, kinds.get("text", []), settings),
    )
    return Fitted(encoding.with_plain_inputs(), left_out)


def warn_of_lookalikes(subject: str, values: list) -> None:
    seen: dict[str, object] = {}
    for value in values:
        key = " ".join(str(value).casefold().split()).rstrip(".!")
        if key and (other := seen.setdefault(key, value)) != value:
            _log.warning("%s: %r and %r count as different.", subject, other, value)
            return


def _kind(
    name: str, spec: tf.TensorSpec, facts: Facts | None, settings: Settings
) -> str:
    is_text = spec.dtype == tf.string
    if name in map(column_name, settings.tokenize):
        if not is_text or spec.shape.rank:
            raise errors.Error(f"--tokenize names {name!r}, which is not one text.")
        return "text"
    if spec.shape.rank and is_text:
        raise errors.Error(
            f"{name!r} is an array of text. Join each record's into one text for "
            "--tokenize, or leave it out with --ignore_columns."
        )
    if spec.shape.rank or facts is None:
        return "array"
    if not facts.count:
        return "empty"
    if not is_text and name in map(column_name, settings.text_columns):
        raise errors.Error(
            f"The workers hold {name!r} as numbers. Give them --text_columns too."
        )
    if _is_kept(name, settings):
        return "category" if is_text else "number"
    if not is_text:
        is_named = facts.whole and _NAME_OF_AN_ID.fullmatch(name)
        if facts.whole and (facts.serial or (is_named and facts.nearly_unique)):
            return "id"
        if is_named and name.endswith("id") and settings.model in ("logreg", "2nn"):
            _log.warning(
                "Column %r is named like an id, but is taken for an amount. See "
                "--text_columns and --ignore_columns.",
                name,
            )
        return "number"
    if facts.times:
        return "time"
    if facts.unsettled:
        raise errors.Error(
            f"Column {name!r} looks like dates whose day and month cannot be told "
            "apart. Give --date_format to the workers that hold it, or to this command "
            "with a table. If they are no dates, name it in --text_columns."
        )
    # This comes before its values are asked for, since they may be secret.
    return "id" if facts.nearly_unique else "category"


def _is_kept(name: str, settings: Settings) -> bool:
    named = [*settings.text_columns, *settings.number_columns]
    return settings.predates_format_3 or name in map(column_name, named)


def _nearly_unique(name: str, spec: tf.TensorSpec) -> str:
    remedy = f"--number_columns={name} keeps it."
    if spec.dtype == tf.string:
        remedy = (
            f"--tokenize={name} trains on its words, and --text_columns={name} keeps "
            "it as categories."
        )
    return f"Left out column {name!r}, which is nearly unique, as ids are. {remedy}"


def _commonest(name: str, counts: Mapping[str, int], settings: Settings) -> list[str]:
    most = settings.vocabulary_size or survey.FEW
    if len(counts) > most:
        _log.warning(
            "Column %r has %d values. The %d commonest are categories, and the others "
            "match none. --vocabulary_size changes that.",
            name,
            len(counts),
            most,
        )
    return sorted(sorted(counts, key=lambda value: -counts[value])[:most])


def _dtype(spec: tf.TensorSpec) -> str:
    if spec.dtype == tf.uint8:
        return "uint8"
    return "int64" if spec.dtype.is_integer else "float32"


def _rows_for(train: Fold, name: str) -> int:
    def highest(batch: survey.Batch) -> tf.Tensor:
        return tf.maximum(tf.reduce_max(tf.cast(batch[name], tf.int64)), 0)

    rows = int(train(highest, lambda a, b: tf.maximum(a, b))) + 1
    if rows > survey.MOST_VALUES:
        raise errors.Error(
            f"--model=lstm takes the integers in {name!r} for ids, but they go up to "
            f"{rows - 1}. If they are amounts, save them as floats."
        )
    return rows


def _times(train: Fold, names: list[str], dates: DateOrders) -> dict[str, times.Time]:
    if not names:
        return {}
    measures = survey.derived(train, lambda b: {n: times.measures(b[n]) for n in names})
    specs = dict.fromkeys(names, tf.TensorSpec([None], tf.float64))
    return {
        name: times.fit(facts.mean, facts.deviation, dates.get(name))
        for name, facts in survey.facts(measures, specs).items()
    }


def _texts(train: Fold, names: list[str], settings: Settings) -> dict[str, tokens.Text]:
    if not names:
        return {}
    unit = str(settings.tokens)
    lengths = dict.fromkeys(names, settings.sequence_length or 0)
    if not settings.sequence_length:
        sizes = survey.derived(
            train, lambda b: {n: tokens.split(b[n], unit).row_lengths() for n in names}
        )
        specs = dict.fromkeys(names, tf.TensorSpec([], tf.int64))
        for name, facts in survey.facts(sizes, specs).items():
            usual = math.ceil(facts.mean + 3 * facts.deviation)
            lengths[name] = min(usual, _LONGEST[unit])
    size = settings.vocabulary_size or VOCABULARY_SIZE
    texts = {}
    for name, counts in counting.counts(train, counting.Values(names, unit)).items():
        if not counts:
            rare = ", but for tokens too rare for --min_count" * (
                settings.data == "workers"
            )
            raise errors.Error(f"Column {name!r} has no text to tokenize{rare}.")
        texts[name] = tokens.Text(unit, lengths[name], tokens.vocabulary(counts, size))
    return texts
