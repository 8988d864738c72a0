"""What a job can be told. Each field is a flag and a keyword of `tffrun.train`."""

# ruff: noqa: RUF009 (`_setting` returns a dataclass field)

import dataclasses
import difflib
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tffrun import errors

Location = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Rule:
    """The values that a setting accepts.

    Attributes:
        kind: `str`, `int`, `float`, `bool` or `list`, for parsing a flag.
        expected: Ends the sentence "It must be".
    """

    kind: type
    expected: str
    accepts: Callable[[Any], bool]


def _at_least(least: int) -> Rule:
    return Rule(
        int,
        f"a whole number, {least} or more",
        lambda value: isinstance(value, numbers.Integral) and int(value) >= least,
    )


def _number(expected: str, accepts: Callable[[Any], bool]) -> Rule:
    return Rule(
        float,
        f"a number {expected}",
        lambda v: isinstance(v, numbers.Real) and math.isfinite(v) and accepts(v),
    )


def _one_of(*choices: str) -> Rule:
    return Rule(str, " or ".join(map(repr, choices)), lambda value: value in choices)


def _is_partition(value: Any) -> bool:
    match = re.fullmatch(r"dirichlet:(\d*\.?\d+(e-?\d\d?)?)", str(value))
    return float(match[1]) > 0 if match else value in ("natural", "iid", "shards")


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and value != ""


_POSITIVE = _number("above 0", lambda value: value > 0)
_FRACTION = _number("from 0 to below 1", lambda value: 0 <= value < 1)
_SWITCH = Rule(bool, "True or False", lambda value: isinstance(value, bool))
_NAME = Rule(str, "a column's name", lambda v: isinstance(v, str) and bool(v.strip()))
_NAMES = Rule(
    list,
    "a list of column names",
    lambda v: isinstance(v, list | tuple) and all(map(_NAME.accepts, v)),
)
_LABELS = Rule(
    list,
    "a list of labels",
    lambda v: (
        isinstance(v, list | tuple)
        and all(isinstance(label, str | int | float) and label != "" for label in v)
    ),
)
_DATE_FORMAT = Rule(
    str,
    "unix, excel or strptime's codes, such as %d/%m/%Y",
    lambda v: isinstance(v, str) and (v in ("unix", "excel") or "%" in v),
)
_PATH = Rule(str, "a path", _is_path)
_SOURCE = Rule(str, "a name, path or function", lambda v: _is_path(v) or callable(v))
_PARTITION = Rule(
    str, "natural, iid, shards or dirichlet:ALPHA with ALPHA above 0", _is_partition
)


def _setting(default: Any, rule: Rule, help: str) -> Any:
    return dataclasses.field(default=default, metadata={"rule": rule, "help": help})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A job's settings, checked. None means that the job chooses."""

    data: Location | Callable[[], Any] = _setting(
        "digits",
        _SOURCE,
        "A .csv, .tsv, .parquet or .npz file; a folder of tables, of images by class "
        "or of IDX files; digits, mnist, fashion_mnist, cifar10 or emnist; "
        "module:function returning a TFF ClientData; or workers, for what they hold.",
    )
    eval_data: Location | Callable[[], Any] | None = _setting(
        None, _SOURCE, "Held-out data, in any form that --data takes but workers."
    )
    eval_fraction: float | None = _setting(
        None,
        _FRACTION,
        "The share of each client's records to hold out. By default the data's own "
        "test split is used, or else 0.2.",
    )
    label_column: str | None = _setting(
        None, _NAME, "The column to predict. By default the one named label or y."
    )
    client_column: str | None = _setting(
        None, _NAME, "The column that says which client a record belongs to."
    )
    text_columns: Sequence[str] = _setting(
        (), _NAMES, "Columns that are categories although they look like numbers."
    )
    ignore_columns: Sequence[str] = _setting((), _NAMES, "Columns to leave out.")
    decimal: str | None = _setting(
        None, _one_of(".", ","), "A table's decimal mark, where it is ambiguous."
    )
    date_columns: Sequence[str] = _setting(
        (), _NAMES, "Columns that are dates or times although they look like numbers."
    )
    date_format: str | None = _setting(
        None,
        _DATE_FORMAT,
        "How dates are written, where that is ambiguous: strptime's codes, such as "
        "%d/%m/%Y, or unix or excel for numbers.",
    )
    image_size: int | None = _setting(
        None, _at_least(1), "Resize a folder's images to this many pixels a side."
    )
    task: str | None = _setting(
        None,
        _one_of("classification", "regression"),
        "classification or regression. By default the labels decide.",
    )
    extra_classes: Sequence[str | float] = _setting(
        (),
        _LABELS,
        "Labels that get an output, although no record that is read before round 1 "
        "has them.",
    )
    survey_clients: int | None = _setting(
        None,
        _at_least(0),
        "Fit the encoding on a sample of this many clients, and read the others when "
        "a round needs them. 0 reads all records first. By default that is done for "
        "small data, and large data has a sample of up to 500.",
    )
    partition: str | None = _setting(
        None,
        _PARTITION,
        "natural, iid, shards or dirichlet:ALPHA. By default natural where the data "
        "has clients, or else iid.",
    )
    clients: int | None = _setting(
        None,
        _at_least(1),
        "How many clients to deal the records to. By default one for every 100 "
        "records, from 2 to 100.",
    )
    model: Location | Callable[..., Any] = _setting(
        "2nn",
        _SOURCE,
        "logreg, 2nn, cnn, a .keras file, or module:function returning a Keras model.",
    )
    algorithm: str = _setting(
        "fedavg", _one_of("fedavg", "fedprox", "fedsgd"), "fedavg, fedprox or fedsgd."
    )
    rounds: int = _setting(50, _at_least(1), "Rounds in all. Raise it to continue.")
    clients_per_round: int | None = _setting(
        None, _at_least(1), "Clients in each round. By default 10, or all if fewer."
    )
    epochs: int = _setting(1, _at_least(1), "Passes over a client's data in a round.")
    batch_size: int = _setting(20, _at_least(1), "Records in a client's step.")
    client_lr: float = _setting(0.05, _POSITIVE, "The clients' learning rate.")
    proximal_strength: float | None = _setting(
        None, _number("from 0", lambda v: v >= 0), "FedProx's mu. By default 0.01."
    )
    server_optimizer: str = _setting(
        "sgd", _one_of("sgd", "adam", "yogi"), "sgd, adam or yogi."
    )
    server_lr: float | None = _setting(
        None,
        _POSITIVE,
        "The server's learning rate. By default 1 for sgd (--client_lr with fedsgd), "
        "and 0.01 for adam and yogi.",
    )
    server_momentum: float = _setting(0.0, _FRACTION, "Momentum of the server's sgd.")
    dp_noise_multiplier: float | None = _setting(
        None,
        _POSITIVE,
        "Train with client-level differential privacy: the noise's standard "
        "deviation over --dp_clip.",
    )
    dp_clip: float | None = _setting(
        None, _POSITIVE, "The L2 norm to which updates are clipped. By default 1."
    )
    dp_delta: float | None = _setting(
        None,
        _number("between 0 and 1", lambda value: 0 < value < 1),
        "The delta at which epsilon is reported. By default 1e-5.",
    )
    compression: bool = _setting(
        False, _SWITCH, "Quantise updates to 8 bits, in tensors of over 20,000 values."
    )
    seed: int = _setting(
        0, _at_least(0), "Fixes the split, first weights, sampling and shuffling."
    )
    eval_every: int = _setting(
        5, _at_least(1), "Rounds between evaluations. The last round always has one."
    )
    eval_sample: int | None = _setting(
        None,
        _at_least(0),
        "Evaluate on the held-out records of a sample of this many clients, the same "
        "each time. 0 is all. By default all, or up to 500 if the survey has a sample.",
    )
    eval_clients: bool = _setting(
        False, _SWITCH, "Evaluate the final model on each client, into clients.csv."
    )
    checkpoint_every: int = _setting(1, _at_least(1), "Rounds between checkpoints.")
    out: Location | None = _setting(
        None, _PATH, "The run folder. By default one under runs/ for these settings."
    )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, rule = getattr(self, field.name), field.metadata["rule"]
            if value is None and field.default is None:
                continue
            if not rule.accepts(value):
                raise errors.Error(
                    f"--{field.name} must be {rule.expected}, not {value!r}."
                )
            if rule.kind is not str:  # NumPy's numbers and tuples become JSON's.
                object.__setattr__(self, field.name, rule.kind(value))
        self._refuse_conflicts()

    def with_defaults(self) -> "Settings":
        """Makes the choices that do not depend on the data."""
        sgd_lr = self.client_lr if self.algorithm == "fedsgd" else 1.0
        defaults = {"server_lr": sgd_lr if self.server_optimizer == "sgd" else 0.01}
        if self.algorithm == "fedprox":
            defaults["proximal_strength"] = 0.01
        if self.dp_noise_multiplier:
            defaults |= {"dp_clip": 1.0, "dp_delta": 1e-5}
        return self.filled(**defaults)

    def filled(self, **choices: Any) -> "Settings":
        """A copy with `choices` in place of the settings that are None."""
        open_ = {name: v for name, v in choices.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **open_)

    def _refuse_conflicts(self) -> None:
        """A setting that would have no effect is a mistake, not a no-op."""
        private = self.dp_noise_multiplier is not None
        conflicts = [
            (self.algorithm != "fedprox", "needs --algorithm=fedprox",
             ["proximal_strength"]),
            (self.algorithm == "fedsgd", "does not apply to fedsgd, which is one step",
             ["epochs"]),
            (self.server_optimizer != "sgd", "needs --server_optimizer=sgd",
             ["server_momentum"]),
            (not private, "needs --dp_noise_multiplier", ["dp_clip", "dp_delta"]),
            (private, "cannot be combined with differential privacy", ["compression"]),
            (self.eval_data is not None, "cannot be combined with --eval_data",
             ["eval_fraction"]),
            (self.data == "workers", "goes to the workers that hold the data",
             ["client_column", "text_columns", "decimal", "date_columns",
              "date_format", "image_size"]),
            (self.data == "workers" and self.survey_clients != 0,
             "does not apply to workers, which survey all that they hold",
             ["survey_clients"]),
            (self.task == "regression", "does not apply to regression",
             ["extra_classes"]),
            (self.eval_fraction == 0 and self.eval_sample != 0,
             "needs held-out records", ["eval_sample"]),
        ]  # fmt: skip
        for applies, reason, names in conflicts:
            for name in names:
                if applies and getattr(self, name) not in (getattr(Settings, name), []):
                    raise errors.Error(f"--{name} {reason}.")
        if self.eval_data == "workers":
            raise errors.Error("--eval_data cannot be workers; use --eval_fraction.")
        if self.data == "workers" and self.partition not in (None, "natural"):
            raise errors.Error("Records that workers hold cannot be partitioned anew.")


RULES: dict[str, Rule] = {
    field.name: field.metadata["rule"] for field in dataclasses.fields(Settings)
}


def refuse_unknown(names: Iterable[str]) -> None:
    for name in sorted(set(names) - RULES.keys()):
        hints = [f" Is it {n!r}?" for n in difflib.get_close_matches(name, RULES, 1)]
        raise errors.Error(f"There is no setting {name!r}.{''.join(hints)}")
