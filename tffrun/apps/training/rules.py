"""The kinds of value that a setting can accept."""

import dataclasses
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from tffrun import errors
from tffrun.apps.training import schedules
from tffrun.modeling import metric_names
from tffrun.modeling.user_code import Given, is_function, is_object

MOST = 99_999_999


@dataclasses.dataclass(frozen=True)
class Rule:
    """The values that a setting accepts.

    Attributes:
        kind: `str`, `int`, `float`, `bool` or `list`, for parsing a flag.
        expected: Ends the sentence "It must be".
        takes_objects: Whether the value may be an object, which becomes a `Given`.
        takes_pairs: Whether a list of OLD:NEW may be given as a dict.
    """

    kind: type
    expected: str
    accepts: Callable[[Any], bool]
    takes_objects: bool = False
    takes_pairs: bool = False

    def checked(self, flag: str, value: Any) -> Any:
        """Returns the value as `Settings` holds it, or raises an error for `flag`."""
        if self.kind is list and isinstance(value, str):  # As a flag has it.
            value = value.split(",")
        if self.takes_pairs and isinstance(value, Mapping):
            value = [f"{old}:{new}" for old, new in value.items()]
        if self.takes_objects and is_object(value):
            value = Given(value)
        if not self.accepts(value):
            is_plain = isinstance(value, str | numbers.Number | list | tuple | None)
            shown = repr(value)[:200] if is_plain else f"a {type(value).__name__}"
            raise errors.Error(f"--{flag} must be {self.expected}, not {shown}.")
        if self.kind is str and not isinstance(value, numbers.Number):
            return value  # It may be a path or a function.
        return self.kind(value)  # One of JSON's types, and not one of NumPy's.


def at_least(least: int, most: float = MOST) -> Rule:
    limit = f" (up to {most:,})" if math.isfinite(most) else ""
    return Rule(
        int,
        f"a whole number{limit}, {least} or more",
        lambda value: (
            isinstance(value, numbers.Integral) and least <= int(value) <= most
        ),
    )


def number(expected: str, accepts: Callable[[Any], bool]) -> Rule:
    return Rule(
        float,
        f"a number {expected}",
        lambda v: isinstance(v, numbers.Real) and accepts(v),
    )


def one_of(*choices: str) -> Rule:
    return Rule(str, " or ".join(map(repr, choices)), lambda value: value in choices)


def _list_of(expected: str, accepts: Callable[[Any], bool]) -> Rule:
    return Rule(
        list,
        f"a list of {expected}",
        lambda values: isinstance(values, list | tuple) and all(map(accepts, values)),
    )


def _is_partition(value: Any) -> bool:
    match = re.fullmatch(r"dirichlet:(\d*\.?\d+(e-?\d\d?)?)", str(value))
    return float(match[1]) > 0 if match else value in ("natural", "iid", "shards")


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and value != ""


def _is_source(value: Any) -> bool:
    return _is_path(value) or isinstance(value, Given) or callable(value)


# The models compute in single precision, which ends not far beyond these.
POSITIVE = number("above 0, from 1e-30 to 1e30", lambda value: 1e-30 <= value <= 1e30)
NOT_NEGATIVE = number("from 0 to 1e30", lambda value: 0 <= value <= 1e30)
FRACTION = number("from 0 to below 1", lambda value: 0 <= value < 1)
SWITCH = Rule(bool, "True or False", lambda value: isinstance(value, bool))
NAME = Rule(str, "a column's name", lambda v: isinstance(v, str) and bool(v.strip()))
NAMES = _list_of("column names", NAME.accepts)
LABEL = Rule(str, "a label", lambda v: isinstance(v, str | int | float) and v != "")
LABELS = _list_of("labels", LABEL.accepts)
DATE_FORMAT = Rule(
    str,
    "unix, excel or strptime's codes, such as %d/%m/%Y",
    lambda v: isinstance(v, str) and (v in ("unix", "excel") or "%" in v),
)
PATH = Rule(str, "a path", _is_path)
DATA = Rule(
    str,
    "a name, a path, a function, a DataFrame, arrays (x, y) or a ClientData",
    _is_source,
    takes_objects=True,
)
MODEL = Rule(
    str, "a name, a path, a function or a model", _is_source, takes_objects=True
)
_ALGORITHMS = (
    "fedavg",
    "fedprox",
    "fedsgd",
    "mime_lite",
    "scaffold",
    "local",
    "pooled",
)
ALGORITHM = Rule(
    str,
    f"{', '.join(_ALGORITHMS)}, or a function from a model_fn to a LearningProcess",
    lambda value: value in _ALGORITHMS or is_function(value),
)
AGGREGATOR = Rule(
    str,
    "file.py:function, or one of TFF's aggregation factories",
    lambda value: isinstance(value, Given) or is_function(value),
    takes_objects=True,
)
CODES = _list_of("codes", LABEL.accepts)
RENAMES = dataclasses.replace(
    _list_of("OLD:NEW", lambda pair: isinstance(pair, str) and ":" in pair),
    takes_pairs=True,
)
LAYOUT = Rule(
    str,
    "split, client, class or * for each level of a folder, as in client/class",
    lambda text: bool(
        re.fullmatch(r"((split\+)?(client|class)/|split/|\*/)+", f"{text}/")
    ),
)
PARTITION = Rule(
    str, "natural, iid, shards or dirichlet:ALPHA with ALPHA above 0", _is_partition
)
LOSS = Rule(
    str,
    "the name of a Keras loss, compiled, default or a loss",
    _is_source,
    takes_objects=True,
)
METRICS = _list_of(
    f"some of {', '.join(metric_names.NAMES)}, or Keras's metrics",
    lambda metric: callable(metric) or metric in metric_names.NAMES,
)
METRIC = Rule(str, "the name of a metric, such as auc or train_loss", NAME.accepts)
SCHEDULE = Rule(str, schedules.FORMS, schedules.is_valid)
