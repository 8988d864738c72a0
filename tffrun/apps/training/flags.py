"""What a job can be told. Each field is a flag and a keyword of `tffrun.train`."""

# ruff: noqa: RUF009 (`_subject` makes dataclass fields)

import dataclasses
import difflib
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tffrun import errors
from tffrun.apps.training import rules
from tffrun.apps.training.rules import Rule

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
class Flags:
    """Each value is checked by its rule. None means that the job chooses."""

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

    def __post_init__(self) -> None:
        for field in FIELDS:
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                checked = RULES[field.name].checked(field.name, value)
                object.__setattr__(self, field.name, checked)


FIELDS = dataclasses.fields(Flags)
RULES: dict[str, Rule] = {field.name: field.metadata["rule"] for field in FIELDS}


def refuse_unknown(names: Iterable[str]) -> None:
    if unknown := set(names) - RULES.keys():
        name = min(unknown)
        close = difflib.get_close_matches(name, RULES, 1)
        hint = f" Is it {close[0]!r}?" if close else ""
        raise errors.Error(f"There is no setting {name!r}.{hint}")
