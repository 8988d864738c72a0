"""A run's clients before they are encoded: which data, which label, and where it is."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from tffrun import errors
from tffrun.apps import reading, well_known
from tffrun.apps.training.settings import Settings
from tffrun.modeling.options import BUILT_IN
from tffrun.records import stores
from tffrun.records.labelling import Labelling
from tffrun.records.options import WAY_IN, ReadOptions, Schema
from tffrun.records.records import column_name, digest, listing
from tffrun.records.sources import EVAL_FRACTION
from tffrun.records.stores import Data, Rows, Store

if TYPE_CHECKING:
    from tffrun.apps.training.federation import Federation
    from tffrun.modeling.encoding import Encoding
    from tffrun.modeling.ranges import Ranges
    from tffrun.modeling.survey import Survey
    from tffrun.records.private_statistics import Privacy
    from tffrun.runs.seen_clients import SeenClients
    from tffrun.runs.seen_sites import SeenSites

_log = logging.getLogger(__name__)

# Data whose records take more than this is read as rounds need it.
LARGE_BYTES = 256 << 20

_WEIGHTS = "sample_weight"
_PIECE_LENGTHS = {"words": 20, "chars": 80}

# `Cluster.client_data`, which keeps what it has read and sent.
Host = Callable[[Any], Any]


class Population(Protocol):
    """Clients that are dealt and split, at the driver or at sites.

    Attributes:
        settings: With the choices about the label and the clients made.
        schema: Of the columns that the run reads.
        clients: How many there are.
        digests: By setting, to tell whether a resumed run has the same data.
        withheld: See `Encoding`.
        sizes: The training records of each client that is surveyed.
        units_together: How many units of differential privacy a typical holder of
            records has, as each adds noise of its own to a survey.
    """

    settings: Settings
    schema: Schema
    clients: int
    digests: dict[str, str]
    survey: "Survey"
    withheld: list[dict[str, list[str]]]
    sizes: dict[str, int]
    units_together: float

    @property
    def seen(self) -> "SeenClients | SeenSites | None":
        """Watches the clients, if `digests` cannot cover them all."""

    def settle(self, privacy: "Privacy") -> "Privacy":
        """Returns that of the noisy survey, which an earlier try may have begun."""

    def federate(
        self, settings: Settings, encoding: "Encoding", ranges: "Ranges | None"
    ) -> "Federation":
        """Encodes the clients, and checks their labels and ids."""


def read_options(settings: Settings, schema: Schema | None = None) -> ReadOptions:
    """`schema` is that of the run's first rounds, if it is resumed."""
    most_bytes: int | None = LARGE_BYTES
    if settings.survey_clients is not None:  # 0 asks for all records, in memory.
        most_bytes = 0 if settings.survey_clients else None
    options = settings.config(
        ReadOptions,
        text_columns=[*settings.text_columns, *settings.tokenize],
        schema=schema or {},
        most_bytes=most_bytes,
        keeps_clients=settings.partition in (None, "natural"),
    )
    if not settings.feature_columns:
        return options
    wanted = [*settings.feature_columns, settings.weight_column or _WEIGHTS]
    wanted += [*options.labels_among(("label",)), "y", "labels"]
    return dataclasses.replace(options, only_columns=set(map(column_name, wanted)))


def read(settings: Settings, schema: Schema | None = None) -> Data:
    """Opens --data, with the records that are held out if they are apart from it."""
    options = read_options(settings, schema)
    apart = _path(settings.eval_data) if settings.choices.finds_layout else None
    data = reading.open_data(
        settings.data, dataclasses.replace(options, held_out_path=apart)
    )
    parts = label_of(settings, data.train.schema, quiet=True)[1].parts
    if settings.eval_data is not None:
        if apart and apart == _path(settings.data) and data.test is None:
            _log.warning("--eval_data is --data, so no record is really held out.")
        # It stays in its files only if it and --data are large.
        is_large = settings.survey_clients or not stores.is_in_memory(data.train)
        options = dataclasses.replace(
            reading.with_classes_of(data.train, options),
            most_bytes=LARGE_BYTES if is_large else None,
        )
        return Data(data.train, read_held_out(settings, options, data.train.schema))
    if data.test is None or settings.eval_fraction is not None:
        return Data(data.train)
    if any(name not in data.test.schema for name in parts):
        _log.warning("The test split has no labels, so it is not used.")
        return Data(data.train)
    return Data(data.train, _checked(data.test, settings, data.train.schema))


def read_held_out(settings: Settings, options: ReadOptions, schema: Schema) -> Store:
    return _checked(
        reading.open_held_out(settings.eval_data, options, schema), settings, schema
    )


def usual_eval_fraction(settings: Settings) -> float:
    """Exact scores of a client's held-out records would undo that client's privacy."""
    return (
        0.0 if settings.hides_records and settings.samples_in_secret else EVAL_FRACTION
    )


def content_of(data: Data) -> str:
    """Tells data that has no name from other data, to name its run's folder."""
    store = data.train
    return (
        store.digest() if isinstance(store, Rows) else digest([store.ids, store.schema])
    )


def label_of(
    settings: Settings, schema: Schema, *, quiet: bool = False
) -> tuple[Settings, Labelling]:
    """Settles which columns are the label, the weights, and text to tokenize."""
    options = read_options(settings)
    texts = [name for name, column in schema.items() if column.kind == "text"]
    tokenize = list(map(column_name, settings.tokenize))
    is_text_alone = len(schema) == len(texts) == 1 and not settings.label_columns
    if settings.task == "next_token" or (settings.task is None and is_text_alone):
        parts = tokenize = tokenize or texts
        if len(parts) != 1 or parts[0] not in texts:
            raise errors.Error(
                "Say with --tokenize which one column of text to predict, of "
                f"{listing(texts) or 'none'}."
            )
        settings = settings.filled(task="next_token")
    else:
        parts = list(dict.fromkeys(options.labels_among(schema)))
        # The user's own model may be an autoencoder, which is known once it is built.
        needs_label = settings.task != "reconstruction" and bool(
            settings.task or settings.model in BUILT_IN
        )
        if needs_label and not parts and list(schema) == ["image"]:
            raise errors.Error(
                "The images have no labels. Put them in a folder for each class, or "
                f"beside a folder of masks. {WAY_IN}"
            )
        if (needs_label and not parts) or any(name not in schema for name in parts):
            flag = "label_columns" if settings.label_columns else "label_column"
            raise errors.Error(
                f"Say with --{flag} which of {listing(schema)} to predict."
            )
        if settings.data in well_known.NAMES and not settings.label_column:
            settings = settings.filled(task="classification")
    settings = _with_weights(settings, schema, parts, quiet)

    others = schema.keys() - {*parts, settings.weight_column}
    is_prose = others == {"text"} and "text" in texts and settings.choices.finds_text
    if is_prose and not (tokenize or settings.text_columns):
        tokenize = ["text"]
    for name in () if tokenize else ("tokens", "sequence_length"):
        if getattr(settings, name):
            raise errors.Error(f"--{name} needs --tokenize.")
    if tokenize:
        unit = settings.tokens or (
            "chars" if settings.data == "shakespeare" else "words"
        )
        settings = dataclasses.replace(settings, tokenize=tokenize, tokens=unit)
    if settings.task == "next_token":
        settings = settings.filled(sequence_length=_PIECE_LENGTHS[str(settings.tokens)])
        return settings, Labelling(
            parts, settings.sequence_length or 0, str(settings.tokens)
        )
    no_label = settings.choices.words_for_no_label(settings.extra_classes)
    return settings, Labelling(parts, no_label=no_label)


def _with_weights(
    settings: Settings, schema: Mapping[str, Any], parts: list[str], quiet: bool
) -> Settings:
    if settings.weight_column:
        name = column_name(settings.weight_column)
        if name not in schema or name in parts or settings.task == "next_token":
            raise errors.Error(
                f"--weight_column names {name!r}, but beside the label there are only "
                f"{listing([n for n in schema if n not in parts])}."
            )
        return dataclasses.replace(settings, weight_column=name)
    named = [*parts, *map(column_name, settings.feature_columns)]
    is_found = _WEIGHTS in schema and _WEIGHTS not in named
    if (
        not (is_found and settings.choices.finds_weights)
        or settings.task == "next_token"
    ):
        return settings
    if not quiet:
        _log.info("Column %r weighs the records. See --weight_column.", _WEIGHTS)
    return settings.filled(weight_column=_WEIGHTS)


def _path(data: object) -> Path | None:
    return Path(data).expanduser().resolve() if isinstance(data, str | Path) else None


def _checked(held_out: Store, settings: Settings, schema: Schema) -> Store:
    weight = column_name(settings.weight_column or _WEIGHTS)
    for name in schema:
        if name not in (*held_out.schema, weight):
            raise errors.Error(f"The held-out data has no column {name!r}.")
    return held_out
