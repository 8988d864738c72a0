"""The settings that a search varies, and the values that each may take."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from tffrun import errors
from tffrun.apps.training import flags, rules

# These say what the data is or how to report, so trials must agree on them.
_SHARED = (
    *("data", "eval_data", "eval_fraction", "label_column", "client_column"),
    *("decimal", "image_size", "task", "survey_clients", "dp_delta", "eval_every"),
    *("eval_sample", "eval_clients", "checkpoint_every", "out", "date_format"),
    *("monitor", "positive_class", "finetune_epochs", "layout", "latest_year"),
    *("weight_column", "dp_epsilon", "dp_unit", "public_data"),
)
SEARCHABLE = tuple(
    name
    for name, rule in flags.RULES.items()
    if name not in _SHARED and rule.kind is not list
)

_FORMS = "log:LOW:HIGH, linear:LOW:HIGH or choice:A,B,C"
_SWITCH_VALUES = {"true": True, "false": False}


@dataclasses.dataclass(frozen=True)
class Dimension:
    """One setting's range.

    Attributes:
        scale: `log`, `linear` or `choice`.
        values: The two ends, or the choices.
    """

    name: str
    scale: str
    values: tuple[Any, ...]

    def declare(self, hp: Any) -> None:
        """Adds it to a `keras_tuner.HyperParameters`."""
        kind = flags.RULES[self.name].kind
        if self.scale != "choice":
            declare = hp.Int if kind is int else hp.Float
            declare(self.name, *self.values, sampling=self.scale)
        elif len(self.values) == 1:
            hp.Fixed(self.name, self.values[0])
        elif kind is bool:  # A `Choice` would turn them into 0 and 1.
            hp.Boolean(self.name)
        else:
            hp.Choice(self.name, list(self.values))

    def refuse_continuous(self) -> None:
        """A grid takes choices, or every whole number of a linear range."""
        kind = flags.RULES[self.name].kind
        if self.scale == "choice" or (self.scale, kind) == ("linear", int):
            return
        low, high = self.values
        middle = math.sqrt(low * high) if self.scale == "log" else (low + high) / 2
        middle = round(middle) if kind is int else float(f"{middle:.3g}")
        listed = ",".join(map(str, sorted({low, middle, high})))
        raise errors.Error(
            f"--oracle=grid cannot try every value of {self.name}={self}. List them, "
            f"as in --search={self.name}=choice:{listed}, or use --oracle=random."
        )

    def __str__(self) -> str:
        separator = "," if self.scale == "choice" else ":"
        return f"{self.scale}:{separator.join(map(str, self.values))}"


def parse(name: str, spec: str | Iterable[Any]) -> Dimension:
    """Reads a range in the form that --search takes, or a list of choices."""
    try:
        return _parse(name, spec)
    except errors.Error as error:
        raise errors.Error(f"--search={name}={spec}: {error}") from None


def refuse_unsearchable(name: str) -> None:
    flags.refuse_unknown([name])
    if name not in SEARCHABLE:
        raise errors.Error(
            f"{name} is the same for every trial. These can be searched: "
            f"{', '.join(SEARCHABLE)}."
        )


def refuse_stepless(hyperparameter: Any) -> None:
    """What `Dimension.refuse_continuous` is for a range that a hypermodel declares."""
    if getattr(hyperparameter, "step", 1) is None:
        raise errors.Error("a grid needs a step for its range, or an hp.Choice.")


def _parse(name: str, spec: str | Iterable[Any]) -> Dimension:
    refuse_unsearchable(name)
    rule = flags.RULES[name]
    if isinstance(spec, str):
        scale, _, rest = spec.strip().partition(":")
        texts = rest.split("," if scale == "choice" else ":")
    elif isinstance(spec, Iterable):
        scale, texts = "choice", [str(choice) for choice in spec]
    else:
        raise errors.Error(f"Give a list of choices, or {_FORMS}.")

    if scale == "choice":
        if not texts:
            raise errors.Error("There is nothing to choose from.")
    elif scale not in ("log", "linear") or len(texts) != 2:
        raise errors.Error(f"Write the range as {_FORMS}.")
    elif rule.kind not in (int, float):
        raise errors.Error(f"{name} is not a number, so write choice:A,B,C.")

    values = tuple(_value(text.strip(), name, rule) for text in texts)
    if scale != "choice" and values[0] >= values[1]:
        raise errors.Error("The low end must be below the high end.")
    if scale == "log" and values[0] <= 0:
        raise errors.Error("A log range must start above 0.")
    if len(set(values)) < len(values):
        raise errors.Error("A choice is listed twice.")
    return Dimension(name, scale, values)


def _value(text: str, name: str, rule: rules.Rule) -> Any:
    try:
        value = _SWITCH_VALUES[text.lower()] if rule.kind is bool else rule.kind(text)
    except (KeyError, ValueError):
        value = None
    if value is None or not rule.accepts(value):
        raise errors.Error(f"{name} must be {rule.expected}, not {text!r}.")
    return value
