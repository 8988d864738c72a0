"""Scoring a setting by its mean over several seeds."""

import statistics
from collections.abc import Iterable, Mapping, Sequence

from tffrun import errors
from tffrun.apps.training.settings import RULES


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


def pooled(runs: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """The mean and the sample deviation of each metric that every run has."""
    figures = {}
    for name in runs[0]:
        if all(name in run for run in runs):
            values = [run[name] for run in runs]
            figures[name] = statistics.fmean(values)
            if len(values) > 1:
                figures[deviation_of(name)] = statistics.stdev(values)
    return figures
