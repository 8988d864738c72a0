"""The kinds of value that a setting can accept."""

import dataclasses
import math
import numbers
import os
import re
from collections.abc import Callable
from typing import Any

from tffrun.apps.training import schedules
from tffrun.modeling import metric_names
from tffrun.modeling.user_code import Given

MOST = 99_999_999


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


def at_least(least: int, most: float = MOST) -> Rule:
    limit = f" (up to {most:,})" * math.isfinite(most)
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
SOURCE = Rule(str, "a name, path or function", lambda v: _is_path(v) or callable(v))
DATA = Rule(
    str,
    "a name, a path, a function, a DataFrame, arrays (x, y) or a ClientData",
    lambda value: isinstance(value, Given) or SOURCE.accepts(value),
)
CODES = _list_of("codes", LABEL.accepts)
RENAMES = _list_of("OLD:NEW", lambda pair: isinstance(pair, str) and ":" in pair)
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
LOSS = Rule(str, "the name of a Keras loss, or compiled", NAME.accepts)
METRICS = _list_of(
    f"some of {', '.join(metric_names.NAMES)}", lambda name: name in metric_names.NAMES
)
METRIC = Rule(
    str,
    f"one of {', '.join(metric_names.NAMES)}, perhaps after eval_ or train_",
    lambda name: name in (*metric_names.NAMES, *metric_names.COLUMNS),
)
SCHEDULE = Rule(str, schedules.FORMS, schedules.is_valid)
