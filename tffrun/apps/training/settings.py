"""What a job can be told. Each field is a flag and a keyword of `tffrun.train`."""

# ruff: noqa: RUF009 (`_setting` returns a dataclass field)

import dataclasses
import difflib
import hashlib
import json
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from tffrun import errors
from tffrun.apps import well_known
from tffrun.apps.training import conflicts, rules, schedules
from tffrun.apps.training.rules import Rule
from tffrun.modeling import metric_names, user_code
from tffrun.privacy.releases import DpSgd
from tffrun.runs import run_folder
from tffrun.runs.choices import Choices

T = TypeVar("T")
Location = str | os.PathLike[str]


def _subject(subject: str) -> Callable[[Any, Rule, str], Any]:
    """Makes settings that --help lists under that heading."""
    return lambda default, rule, help: dataclasses.field(
        default=default, metadata={"rule": rule, "help": help, "subject": subject}
    )


_data = _subject("Reading the data")
_features = _subject("Features and labels")
_clients = _subject("Clients and held-out records")
_model = _subject("Model and loss")
_algorithm = _subject("Algorithm and server")
_recipe = _subject("Training on a client")
_privacy = _subject("Privacy")
_scores = _subject("Evaluation")
_run = _subject("The run")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A job's settings, checked. None means that the job chooses."""

    data: Any = _data(
        "digits",
        rules.DATA,
        "A .csv, .xlsx, .parquet, .npz, .json, .h5 or .sqlite file; a folder of "
        "tables, images, texts or IDX files; digits, mnist, fashion_mnist, cifar10, "
        "cifar100, emnist or shakespeare; module:function returning a DataFrame, "
        "arrays or a TFF ClientData; or workers, for what they hold.",
    )
    eval_data: Any = _data(
        None, rules.DATA, "Held-out data, in any form that --data takes but workers."
    )
    eval_fraction: float | None = _clients(
        None,
        rules.FRACTION,
        "The share of each client's records to hold out. By default the data's own "
        "test split is used, or else 0.2.",
    )
    label_column: str | None = _features(
        None,
        rules.NAME,
        "The column to predict. By default the one named label, y or labels.",
    )
    label_columns: Sequence[str] = _features(
        (),
        rules.NAMES,
        "Several columns of numbers, or of 0 and 1, to predict together.",
    )
    client_column: str | None = _data(
        None, rules.NAME, "The column that says which client a record belongs to."
    )
    feature_columns: Sequence[str] = _features(
        (), rules.NAMES, "The features, in order. By default all other columns."
    )
    weight_column: str | None = _features(
        None,
        rules.NAME,
        "Each record's weight in training. By default a column named sample_weight.",
    )
    may_differ: Sequence[str] = _features(
        (),
        rules.NAMES,
        "Columns in which sites truly differ, although it looks like another unit or "
        "spelling.",
    )
    text_columns: Sequence[str] = _features(
        (),
        rules.NAMES,
        "Columns that are categories although they look like numbers, dates or ids.",
    )
    number_columns: Sequence[str] = _features(
        (),
        rules.NAMES,
        "Columns that are features although they look like record numbers.",
    )
    tokenize: Sequence[str] = _features(
        (), rules.NAMES, "Columns of text to train on, as sequences of tokens."
    )
    tokens: str | None = _features(
        None,
        rules.one_of("words", "chars"),
        "words or chars. By default words, but chars for shakespeare.",
    )
    sequence_length: int | None = _features(
        None,
        rules.at_least(1, 100_000),
        "The tokens of a text that the model gets. By default enough for most texts; "
        "for the next token, 20 words or 80 characters.",
    )
    vocabulary_size: int | None = _features(
        None,
        rules.at_least(3, 1_000_000),
        "The most ids for a text's tokens, by default 10,000, and the most categories "
        "of a column, by default 1,000.",
    )
    scaling: str = _features(
        "auto",
        rules.one_of("auto", "raw", "standard"),
        "Whether the model gets its numbers raw or standard, which is standardised, or "
        "pixels over 255. auto is standard for a built-in model, and raw for your own.",
    )
    ignore_columns: Sequence[str] = _data((), rules.NAMES, "Columns to leave out.")
    column_names: Sequence[str] = _data(
        (), rules.NAMES, "The header of a table that has none."
    )
    rename_columns: Sequence[str] = _data(
        (),
        rules.RENAMES,
        "Other names for columns, as OLD:NEW. All other flags take the new ones.",
    )
    missing_values: Sequence[str | float] = _data(
        (),
        rules.CODES,
        "Codes for no value, such as -999, or COLUMN:CODE for one column.",
    )
    layout: str | None = _data(
        None,
        rules.LAYOUT,
        "What a folder's levels name, as in client/split/class, if that is unclear.",
    )
    latest_year: int | None = _data(
        None,
        rules.at_least(100, 9999),
        "The latest year that one of two digits can be.",
    )
    decimal: str | None = _data(
        None, rules.one_of(".", ","), "A table's decimal mark, where it is ambiguous."
    )
    date_columns: Sequence[str] = _data(
        (),
        rules.NAMES,
        "Columns that are dates or times although they look like numbers.",
    )
    date_format: str | None = _data(
        None,
        rules.DATE_FORMAT,
        "How dates are written, where that is ambiguous: strptime's codes, such as "
        "%d/%m/%Y, or unix or excel for numbers.",
    )
    image_size: int | None = _data(
        None, rules.at_least(1), "Resize a folder's images to this many pixels a side."
    )
    task: str | None = _features(
        None,
        rules.one_of(
            "classification", "regression", "tags", "next_token", "reconstruction"
        ),
        "classification, regression, tags (several at once), next_token, or "
        "reconstruction for an autoencoder. By default the labels decide.",
    )
    extra_classes: Sequence[str | float] = _features(
        (),
        rules.LABELS,
        "Labels that get an output, although no record that is read before round 1 "
        "has them.",
    )
    survey_clients: int | None = _data(
        None,
        rules.at_least(0),
        "Fit the encoding on a sample of this many clients, and read the others when "
        "a round needs them. 0 reads all records first. By default that is done for "
        "small data, and large data has a sample of up to 500.",
    )
    partition: str | None = _clients(
        None,
        rules.PARTITION,
        "natural, iid, shards or dirichlet:ALPHA. By default natural where the data "
        "has clients, or else iid.",
    )
    clients: int | None = _clients(
        None,
        rules.at_least(1),
        "How many clients to deal the records to. By default one for every 100 "
        "records, from 2 to 100.",
    )
    model: Any = _model(
        "2nn",
        rules.MODEL,
        "logreg, 2nn, cnn, resnet or lstm; a .keras or .h5 file, or a SavedModel; or "
        "file.py:function returning a model of Keras 3 or Keras 2.",
    )
    loss: Any = _model(
        None,
        rules.LOSS,
        "A Keras loss by name; file.py:function of the labels and the outputs; "
        "compiled for the model's own; or default for cross-entropy or the squared "
        "error. Without it, a compiled model has its own.",
    )
    class_weight: str = _model(
        "none",
        rules.one_of("none", "balanced"),
        "balanced makes each class weigh the same in training.",
    )
    algorithm: Any = _algorithm(
        "fedavg",
        rules.ALGORITHM,
        "fedavg, fedprox, fedsgd, mime_lite, scaffold, or file.py:function from a "
        "model_fn to a LearningProcess. To compare with: local trains each client "
        "alone, and pooled trains on all records together.",
    )
    aggregator: Any = _algorithm(
        None,
        rules.AGGREGATOR,
        "file.py:function that returns one of TFF's aggregation factories.",
    )
    rounds: int = _algorithm(
        50, rules.at_least(1), "Rounds in all. Raise it to continue."
    )
    clients_per_round: int | None = _algorithm(
        None,
        rules.at_least(1),
        "Clients in each round. By default 10, or all if fewer.",
    )
    epochs: int = _recipe(
        1, rules.at_least(1), "Passes over a client's data in a round."
    )
    batch_size: int = _recipe(20, rules.at_least(1), "Records in a client's step.")
    client_lr: float = _recipe(0.05, rules.POSITIVE, "The clients' learning rate.")
    client_optimizer: str = _recipe("sgd", rules.one_of("sgd", "adam"), "sgd or adam.")
    client_momentum: float | None = _recipe(
        None,
        rules.FRACTION,
        "Momentum of the clients' sgd. By default 0, or 0.9 for mime_lite.",
    )
    weight_decay: float = _recipe(
        0.0, rules.NOT_NEGATIVE, "This times each weight is added to its gradient."
    )
    clip_norm: float | None = _recipe(
        None,
        rules.NOT_NEGATIVE,
        "The L2 norm to which each step's gradient is clipped, or 0 for none. By "
        "default 10 for a built-in model's regression, up to the default --client_lr.",
    )
    client_lr_schedule: str | None = _recipe(
        None,
        rules.SCHEDULE,
        "How --client_lr falls over the rounds: constant, exponential[:FACTOR] each "
        "round, step[:ROUNDS[:FACTOR]], or cosine[:ROUNDS].",
    )
    warmup_rounds: int = _recipe(
        0, rules.at_least(0), "Rounds over which --client_lr rises at first."
    )
    max_steps: int | None = _recipe(
        None, rules.at_least(1), "The most steps that a client takes in a round."
    )
    proximal_strength: float | None = _algorithm(
        None, rules.NOT_NEGATIVE, "FedProx's mu. By default 0.01."
    )
    server_optimizer: str = _algorithm(
        "sgd",
        rules.one_of("sgd", "adam", "yogi", "adagrad"),
        "sgd, adam, yogi or adagrad.",
    )
    server_lr: float | None = _algorithm(
        None,
        rules.POSITIVE,
        "The server's learning rate. By default 1 for sgd (--client_lr with fedsgd), "
        "and 0.01 for the others.",
    )
    server_momentum: float = _algorithm(
        0.0, rules.FRACTION, "Momentum of the server's sgd."
    )
    dp_epsilon: float | None = _privacy(
        None,
        rules.number("from 0.001 to 1000", lambda value: 1e-3 <= value <= 1e3),
        "Train with differential privacy, and spend at most this. The noise is set so "
        "that it lasts for --rounds.",
    )
    dp_unit: str | None = _privacy(
        None,
        rules.one_of("client", "record"),
        "What is protected: each client, which is the default, or each record, by "
        "DP-SGD at its client.",
    )
    dp_noise_multiplier: float | None = _privacy(
        None,
        rules.POSITIVE,
        "Train with differential privacy, with noise whose standard deviation is this "
        "times --dp_clip.",
    )
    dp_clip: float | None = _privacy(
        None,
        rules.POSITIVE,
        "The L2 norm to which a client's update or a record's gradient is clipped. By "
        "default 1.",
    )
    public_data: Any = _privacy(
        None,
        rules.DATA,
        "Public or made-up records, from which a private run takes its means, "
        "categories and classes. By default it spends some epsilon on a noisy survey.",
    )
    dp_delta: float | None = _privacy(
        None,
        rules.number("between 0 and 1", lambda value: 1e-300 <= value < 1),
        "The delta at which epsilon is reported. By default 1e-5.",
    )
    compression: bool = _algorithm(
        False,
        rules.SWITCH,
        "Quantise updates to 8 bits, in tensors of over 20,000 values.",
    )
    robust: bool = _algorithm(
        False,
        rules.SWITCH,
        "Drop updates that are far too large or not finite, and clip the others, by "
        "norms that adapt.",
    )
    seed: int = _run(
        0,
        rules.at_least(0, math.inf),
        "Fixes the split, first weights, sampling and shuffling.",
    )
    metrics: Sequence[Any] = _scores(
        (),
        rules.METRICS,
        "More metrics: auc, pr_auc, precision, recall, f1, balanced_accuracy, top5, "
        "rmse or r2.",
    )
    positive_class: str | None = _scores(
        None,
        rules.LABEL,
        "Of two classes, the one that precision and recall are about. By default the "
        "higher number, a yes, or a text that is clearly rarer.",
    )
    monitor: str | None = _scores(
        None, rules.METRIC, "Keep the round that is best by this metric as best.keras."
    )
    patience: int | None = _scores(
        None,
        rules.at_least(1),
        "Stop once --monitor, by default the held-out loss, has not improved in this "
        "many evaluations.",
    )
    eval_every: int = _scores(
        5,
        rules.at_least(1),
        "Rounds between evaluations. The last round always has one.",
    )
    eval_sample: int | None = _scores(
        None,
        rules.at_least(0),
        "Evaluate on the held-out records of a sample of this many clients, the same "
        "each time. 0 is all. By default all, or up to 500 if the survey has a sample.",
    )
    eval_clients: bool = _scores(
        False,
        rules.SWITCH,
        "Evaluate the final model on each client, into clients.csv.",
    )
    finetune_epochs: int | None = _scores(
        None,
        rules.at_least(1),
        "In clients.csv, also score each client after this many epochs of its own.",
    )
    checkpoint_every: int = _run(1, rules.at_least(1), "Rounds between checkpoints.")
    out: Location | None = _run(
        None,
        rules.PATH,
        "The run folder. By default one under runs/ for these settings.",
    )
    choices: Choices = dataclasses.field(default_factory=Choices)  # It is no flag.

    def __post_init__(self) -> None:
        for field in FIELDS:
            value, rule = getattr(self, field.name), field.metadata["rule"]
            if value is None and field.default is None:
                continue
            if rule.kind is list and isinstance(value, str):  # As a flag has it.
                value = value.split(",")
            if rule is rules.RENAMES and isinstance(value, Mapping):
                value = [f"{old}:{new}" for old, new in value.items()]
            if rule.takes_objects and user_code.is_object(value):
                object.__setattr__(self, field.name, value := user_code.Given(value))
            if not rule.accepts(value):
                is_plain = _is_plain(value) or isinstance(value, list | tuple)
                shown = repr(value)[:200] if is_plain else f"a {type(value).__name__}"
                raise errors.Error(
                    f"--{field.name} must be {rule.expected}, not {shown}."
                )
            if rule.kind is not str or rule is rules.LABEL:  # They become JSON's types.
                object.__setattr__(self, field.name, rule.kind(value))
        conflicts.refuse(self)

    @property
    def scores_clients(self) -> bool:
        return bool(
            self.eval_clients or self.finetune_epochs or self.algorithm == "local"
        )

    @property
    def metric_names(self) -> list[str]:
        """Those of `metrics` that are tffrun's, and not objects of Keras's."""
        return [metric for metric in self.metrics if isinstance(metric, str)]

    @property
    def has_own_algorithm(self) -> bool:
        """Whether a function builds it, as one does for scaffold."""
        return self.algorithm == "scaffold" or user_code.is_function(self.algorithm)

    @property
    def is_private(self) -> bool:
        return bool(self.dp_epsilon or self.dp_noise_multiplier)

    @property
    def samples_in_secret(self) -> bool:
        """Whether privacy is for clients, so that nobody may know who trains."""
        return self.is_private and self.dp_unit != "record"

    @property
    def dp_sgd(self) -> DpSgd | None:
        """What each client does in a round, if differential privacy is for records."""
        if self.dp_unit != "record":
            return None
        noise = self.dp_noise_multiplier or 0.0
        return DpSgd(noise, self.batch_size, self.epochs, self.max_steps)

    @property
    def hides_records(self) -> bool:
        """Whether the encoding may not be fitted on the records as they are."""
        is_public = isinstance(self.data, str) and self.data in well_known.NAMES
        return self.is_private and self.choices.covers_encoding and not is_public

    @property
    def monitored(self) -> str | None:
        """The column by which rounds are ranked, once the defaults are in."""
        return self.monitor or ("eval_loss" if self.patience else None)

    @property
    def varies_rate(self) -> bool:
        return bool(self.client_lr_schedule or self.warmup_rounds)

    def with_defaults(self) -> "Settings":
        """Makes the choices that do not depend on the data."""
        sgd_lr = self.client_lr if self.algorithm == "fedsgd" else 1.0
        defaults: dict[str, Any] = {
            "server_lr": sgd_lr if self.server_optimizer == "sgd" else 0.01
        }
        if self.algorithm == "fedprox":
            defaults["proximal_strength"] = 0.01
        if self.is_private:
            defaults |= {"dp_clip": 1.0, "dp_delta": 1e-5, "dp_unit": "client"}
        if self.dp_sgd:  # Its noise depends on the size of every client.
            defaults["survey_clients"] = 0
        if self.algorithm == "mime_lite" and self.client_optimizer == "sgd":
            defaults["client_momentum"] = 0.9
        if self.algorithm == "pooled":
            defaults["survey_clients"] = 0
        monitor = self.monitor and metric_names.column(self.monitor)
        schedule = self.client_lr_schedule
        return dataclasses.replace(
            self.filled(**defaults),
            monitor=monitor,
            client_lr_schedule=schedule and schedules.completed(schedule, self.rounds),
        ).measuring(monitor)

    def measuring(self, column: str | None) -> "Settings":
        """A copy whose metrics give that column of metrics.csv."""
        name = str(column).partition("_")[2]
        is_usual = name in ("loss", "accuracy", "mae", *self.metric_names)
        if is_usual or name not in metric_names.NAMES:
            return self
        return dataclasses.replace(self, metrics=[*self.metrics, name])

    def config(self, kind: type[T], **others: Any) -> T:
        """Makes the options of one part of the job, such as `ReadOptions`."""
        return self.choices.config(kind, vars(self), **others)

    def described(self) -> dict[str, Any]:
        """Returns the flags as JSON takes them."""
        values = {name: getattr(self, name) for name in RULES}
        for name in (
            "data",
            "eval_data",
            "public_data",
            "model",
            "loss",
            "algorithm",
            "aggregator",
            "out",
        ):
            values[name] = values[name] and user_code.describe(values[name])
        values["metrics"] = list(map(user_code.describe, self.metrics))
        return values

    def default_out(self, content: str = "") -> Path:
        """Returns the same folder for the same command, so that it resumes.

        `content` tells apart data that has no name.
        """
        fixed = {
            name: value
            for name, value in self.described().items()
            # Unless a later setting is given, a folder keeps its name.
            if name not in run_folder.FREE
            and (name in FIRST_NAMES or value != DEFAULTS[name])
        }
        digest = hashlib.sha256((json.dumps(fixed) + content).encode()).hexdigest()[:8]
        name = re.sub(r"\W+", "_", Path(fixed["data"]).stem.strip("<>"))[:40]
        return Path("runs", f"{name}-{digest}")

    def as_begun(self, record: run_folder.Record | None) -> "Settings":
        """A run that goes on keeps its first choices, whatever the defaults are now."""
        if record is None:
            return self
        was, schedule = record.settings, self.client_lr_schedule
        if f"{was['client_lr_schedule']}:".startswith(f"{schedule}:"):
            schedule = was["client_lr_schedule"]
        begun = self.filled(
            survey_clients=was["survey_clients"], eval_sample=was["eval_sample"]
        )
        if self.dp_epsilon and was["dp_epsilon"]:
            begun = begun.filled(dp_noise_multiplier=was["dp_noise_multiplier"])
        return dataclasses.replace(
            begun, choices=record.choices, client_lr_schedule=schedule
        )

    def filled(self, **choices: Any) -> "Settings":
        """A copy with `choices` in place of the settings that are None."""
        open_ = {name: v for name, v in choices.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **open_)


FIELDS = [field for field in dataclasses.fields(Settings) if field.metadata]
# Those of the first release. Its folders are named after them, and only they are set
# by a hypermodel's hyperparameter of the same name.
FIRST_NAMES = (
    *("data", "eval_data", "eval_fraction", "label_column", "client_column"),
    *("text_columns", "ignore_columns", "decimal", "image_size", "task", "partition"),
    *("clients", "model", "algorithm", "rounds", "clients_per_round", "epochs"),
    *("batch_size", "client_lr", "proximal_strength", "server_optimizer", "server_lr"),
    *("server_momentum", "dp_noise_multiplier", "dp_clip", "dp_delta", "compression"),
    *("seed", "eval_every", "eval_clients", "checkpoint_every", "out"),
)
RULES: dict[str, Rule] = {field.name: field.metadata["rule"] for field in FIELDS}


def _is_plain(value: Any) -> bool:
    return isinstance(value, str | numbers.Number | None)


DEFAULTS = Settings().described()


def refuse_unknown(names: Iterable[str]) -> None:
    for name in sorted(set(names) - RULES.keys()):
        hints = [f" Is it {n!r}?" for n in difflib.get_close_matches(name, RULES, 1)]
        raise errors.Error(f"There is no setting {name!r}.{''.join(hints)}")
