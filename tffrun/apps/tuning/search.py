"""What a search is: the fixed settings, the space, and how trials are judged."""

import dataclasses
import hashlib
import itertools
import json
import numbers
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tffrun import errors
from tffrun.apps.training.flags import refuse_unknown
from tffrun.apps.training.settings import DEFAULTS, FIRST_NAMES, Settings
from tffrun.apps.tuning import seeds, space
from tffrun.modeling import metric_names

ORACLES = ("random", "grid", "bayesian", "hyperband")
_OTHER_COLUMNS = ("rank", "trial", "status", "continues", "error")

# Hyperband hands these out among a trial's hyperparameters.
BUDGET, PARENT = "tuner/epochs", "tuner/trial_id"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Search:
    """A search, checked as far as it can be without data. `tffrun.Tuner` has the terms.

    Attributes:
        fixed: The settings that were given, which all trials share.
        seeds: Each trial has a run for each. If empty, it is one run.
    """

    fixed: Mapping[str, Any]
    dimensions: tuple[space.Dimension, ...]
    hypermodel: Any = None
    oracle: str = "random"
    objective: str = "eval_loss"
    trials: int | None = None
    parallel_trials: int = 1
    seeds: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        refuse_unknown(self.fixed)
        self._check_options()
        if not self.dimensions and self.hypermodel is None:
            raise errors.Error(
                "There is nothing to search. Give a range, such as "
                "--search=client_lr=log:0.001:1."
            )
        if self.hypermodel is not None and "model" in self.fixed:
            raise errors.Error("Give a hypermodel or a model, not both.")
        if self.seeds and "seed" in self.fixed:
            raise errors.Error("Give --seed or --seeds, not both.")
        if self.fixed.get("dp_epsilon") and (
            self.oracle == "hyperband" or not self.limit
        ):
            raise errors.Error(
                "--dp_epsilon is for the whole search, and is shared out before it. So "
                "a grid needs --trials, and hyperband cannot be used."
            )
        names = [dimension.name for dimension in self.dimensions]
        for name in names:
            if names.count(name) > 1:
                raise errors.Error(f"--search has two ranges for {name}.")
            self.refuse_to_vary(name)
        for dimension in self.dimensions if self.oracle == "grid" else ():
            dimension.refuse_continuous()
        self._check_combinations()

    @property
    def limit(self) -> int | None:
        """The most trials. A grid and Hyperband have counts of their own."""
        return self.trials or (None if self.oracle in ("grid", "hyperband") else 10)

    @property
    def out(self) -> Path:
        """By default the same for the same search, so that it resumes."""
        text = json.dumps(self.definition(), sort_keys=True)
        default = f"runs/search-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
        return Path(self.fixed.get("out") or default).expanduser()

    def first_values(self) -> dict[str, Any]:
        return {dimension.name: dimension.values[0] for dimension in self.dimensions}

    def settings(self, values: Mapping[str, Any]) -> Settings:
        """The settings of a trial with these hyperparameters, but for its folder.

        With several seeds, they are those of its first run.
        """
        chosen = {name: value for name, value in values.items() if self.sets(name)}
        if BUDGET in values:  # A promoted trial goes on with the schedule that it has.
            whole = Settings(**{**self.fixed, **chosen}).with_defaults()
            chosen["client_lr_schedule"] = whole.client_lr_schedule
            chosen["rounds"] = values[BUDGET]
        if self.seeds:
            chosen["seed"] = self.seeds[0]
        if budget := self.fixed.get("dp_epsilon"):
            # The runs' epsilons and deltas add up.
            runs = (self.limit or 1) * max(len(self.seeds), 1)
            whole = Settings(**{**self.fixed, **chosen}).with_defaults()
            chosen |= {
                "dp_epsilon": budget / runs,
                "dp_delta": (whole.dp_delta or 0) / runs,
            }
        return Settings(**{**self.fixed, **chosen, "out": None}).measuring(
            self.objective
        )

    def sets(self, name: str) -> bool:
        """Whether a hyperparameter of that name is a setting."""
        return name in FIRST_NAMES or any(name == each.name for each in self.dimensions)

    def definition(self) -> dict[str, Any]:
        """What must not change when it resumes, by flag and fit for JSON."""
        flags = changed_from_defaults(self.settings(self.first_values()))
        flags.pop("checkpoint_every", None)
        if flags.get("dp_epsilon"):  # Each run's share follows from these.
            flags |= {name: self.fixed.get(name) for name in ("dp_epsilon", "dp_delta")}
            flags["trials"] = self.limit
        if self.seeds:
            flags.pop("seed", None)
            flags["seeds"] = ",".join(map(str, self.seeds))
        flags |= {dimension.name: str(dimension) for dimension in self.dimensions}
        return flags | {"oracle": self.oracle, "objective": self.objective}

    def refuse_to_vary(self, name: str) -> None:
        """Raises if something else decides that setting."""
        if name in self.fixed:
            raise errors.Error(f"{name} is both set and searched. Leave one out.")
        if name == "seed" and self.seeds:
            raise errors.Error("seed cannot be searched beside --seeds.")
        if name == "rounds" and self.oracle == "hyperband":
            raise errors.Error("Hyperband chooses the rounds, up to --rounds.")
        if name == "model" and self.hypermodel is not None:
            raise errors.Error("model cannot be searched beside a hypermodel.")

    def _check_options(self) -> None:
        if self.oracle not in ORACLES:
            raise errors.Error(
                f"--oracle must be one of {', '.join(ORACLES)}, not {self.oracle!r}."
            )
        if not metric_names.is_column(str(self.objective)):
            raise errors.Error(
                "--objective must be a column of metrics.csv, such as eval_loss or "
                f"train_accuracy, not {self.objective!r}."
            )
        counts = {"trials": self.trials, "parallel_trials": self.parallel_trials}
        for name, count in counts.items():
            if isinstance(count, numbers.Integral) and int(count) >= 1:
                object.__setattr__(self, name, int(count))
            elif (name, count) != ("trials", None):
                raise errors.Error(
                    f"--{name} must be a whole number, 1 or more, not {count!r}."
                )

    def _check_combinations(self) -> None:
        """Settings conflict two at a time, so pairs of values find every conflict."""
        first = self.first_values()
        _refuse_unwritable(self.settings(first))
        points = [(d.name, value) for d in self.dimensions for value in d.values]
        for pair in map(dict, itertools.product(points, repeat=2)):
            try:
                _refuse_unwritable(self.settings(first | pair))
            except errors.Error as error:
                raise errors.Error(
                    f"--search can give {summary(first | pair)}, but {error}"
                ) from None


def changed_from_defaults(settings: Settings) -> dict[str, Any]:
    """With paths and functions as a flag would name them."""
    return {
        name: value
        for name, value in settings.described().items()
        if value != DEFAULTS[name]
    }


def measures(objective: str) -> list[str]:
    """Returns the metrics that trials.csv can have, each with its deviation."""
    names = dict.fromkeys([*metric_names.COLUMNS, objective, "epsilon"])
    return [column for name in names for column in (name, seeds.deviation_of(name))]


def columns(objective: str) -> set[str]:
    """Returns those of trials.csv, beside one for each hyperparameter."""
    return {*_OTHER_COLUMNS, *measures(objective)}


def summary(values: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in values.items()
    )


def _refuse_unwritable(settings: Settings) -> None:
    """A flag file has no quoting: a line break would start another flag."""
    for name, value in changed_from_defaults(settings).items():
        for text in map(str, value if isinstance(value, list) else [value]):
            if len(text.splitlines()) > 1 or text != text.rstrip():
                raise errors.Error(
                    f"--{name}={text!r} has a line break or ends in a space, which "
                    "best.flags cannot hold."
                )
