"""The flags that describe a training job, one for each field of `Settings`."""

import dataclasses

from absl import flags

from tffrun.apps.training.settings import Settings
from tffrun.commands import entry

_DEFINERS = {
    str: flags.DEFINE_string,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    bool: flags.DEFINE_bool,
    list: flags.DEFINE_list,
}


def define(flag_values: flags.FlagValues) -> None:
    for field in dataclasses.fields(Settings):
        kind = field.metadata["rule"].kind
        default = [] if kind is list else field.default
        with entry.subject(flag_values, field.metadata.get("subject", "Training")):
            _DEFINERS[kind](
                field.name, default, field.metadata["help"], flag_values=flag_values
            )


def settings(flag_values: flags.FlagValues) -> Settings:
    names = [field.name for field in dataclasses.fields(Settings)]
    return Settings(**{name: flag_values[name].value for name in names})
