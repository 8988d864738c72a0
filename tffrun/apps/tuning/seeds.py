"""Scoring a setting by its mean over several seeds."""

import dataclasses
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Self, TypeVar

from tffrun import errors
from tffrun.apps.training.flags import RULES

K = TypeVar("K")


@dataclasses.dataclass(frozen=True)
class Spread:
    """A mean, and the sample standard deviation if there is more than one value."""

    mean: float
    deviation: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        deviation = statistics.stdev(values) if len(values) > 1 else None
        return cls(statistics.fmean(values), deviation)


def parse(given: str | Iterable[int | str]) -> tuple[int, ...]:
    """Returns them in rising order. Takes a list, or text with commas."""
    listed = given.split(",") if isinstance(given, str) else given
    try:
        seeds = sorted(int(str(seed)) for seed in listed)
    except (TypeError, ValueError):
        seeds = []
    if not seeds or not all(map(RULES["seed"].accepts, seeds)):
        raise errors.Error(
            f"--seeds must list whole numbers, 0 or more, such as 1,2,3, not {given!r}."
        )
    if len(set(seeds)) < len(seeds):
        raise errors.Error("--seeds lists a seed twice, which would count it twice.")
    return tuple(seeds)


def deviation_of(column: str) -> str:
    return f"{column}_std"


def pooled(runs: Sequence[Mapping[K, float]]) -> dict[K, Spread]:
    """The spread of each figure that every run has."""
    return {
        key: Spread.of([run[key] for run in runs])
        for key in runs[0]
        if all(key in run for run in runs)
    }
