"""The flags that describe a training job, one for each field of `Settings`."""

from collections.abc import Callable
from typing import Any

from absl import flags

from tffrun.apps.training.flags import FIELDS, RULES
from tffrun.apps.training.settings import Settings
from tffrun.commands import entry

_DEFINERS: dict[type, Callable[..., object]] = {
    str: flags.DEFINE_string,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    bool: flags.DEFINE_bool,
    list: flags.DEFINE_list,
}


def define(flag_values: flags.FlagValues) -> None:
    for field in FIELDS:
        kind = field.metadata["rule"].kind
        default = [] if kind is list else field.default
        with entry.subject(flag_values, field.metadata["subject"]):
            _DEFINERS[kind](
                field.name, default, field.metadata["help"], flag_values=flag_values
            )


def settings(flag_values: flags.FlagValues) -> Settings:
    given: dict[str, Any] = {name: flag_values[name].value for name in RULES}
    return Settings(**given)
