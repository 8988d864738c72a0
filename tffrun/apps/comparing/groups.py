"""Finds the runs that differ only in their seed."""

import collections
import dataclasses
import json
import logging
from collections.abc import Sequence
from typing import Any

from tffrun.apps.comparing import contents
from tffrun.apps.comparing.runs import Run

# Beside the seed, these change neither the weights nor the value of any metric.
_FREE = (
    "seed",
    "out",
    "checkpoint_every",
    "eval_clients",
    "metrics",
    "finetune_epochs",
)
# With large data, the job chooses these by the size of the clients that a seed draws.
_SAMPLES = ("survey_clients", "eval_sample")

_log = logging.getLogger(__name__)

_Member = tuple[dict[str, Any], Run]


@dataclasses.dataclass(frozen=True)
class Group:
    """Runs with the same settings, each with a seed of its own.

    Attributes:
        settings: Only those in which some other group differs.
    """

    settings: dict[str, Any]
    runs: list[Run]


def of(runs: Sequence[Run]) -> list[Group]:
    """In the order of their first runs. Each has a run with a finished round."""
    members = []
    for run, settings in zip(runs, contents.settings_by_content(runs), strict=True):
        settings |= {name: settings[name] or 0 for name in _SAMPLES}  # Both mean all.
        shared = {name: v for name, v in settings.items() if name not in _FREE}
        members.append((shared | run.architecture, run))
    for alike in _split([m for m in members if m[0]["survey_clients"]], _SAMPLES):
        _overlook_sample_sizes(alike)

    groups = [g for g in _split(members) if any(run.history for _, run in g)]
    names = dict.fromkeys(name for settings, _ in members for name in settings)
    first, *others = (group[0][0] for group in groups)
    differing = [n for n in names if any(o.get(n) != first.get(n) for o in others)]
    return [
        Group({name: group[0][0].get(name) for name in differing}, _one_a_seed(group))
        for group in groups
    ]


def text(value: Any) -> str:
    """A setting's value, for a table or a legend."""
    if isinstance(value, list):
        return ",".join(map(str, value)) or "none"
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return "none" if value is None else str(value)


def labels(groups: Sequence[Group]) -> list[str]:
    """Names each by as few settings as tell the groups apart."""

    def short(value: Any) -> str:
        return f"{value:.4g}" if isinstance(value, float) else text(value)

    for show in (short, text):
        parts: list[tuple[str, ...]] = [()] * len(groups)
        for name in groups[0].settings:
            longer = [
                (*part, f"{name}={show(group.settings[name])}")
                for part, group in zip(parts, groups, strict=True)
            ]
            if len(set(longer)) > len(set(parts)):
                parts = longer
        if len(set(parts)) == len(groups):
            break
    return [", ".join(part) or "all runs" for part in parts]


def _split(members: list[_Member], ignored: Sequence[str] = ()) -> list[list[_Member]]:
    alike = collections.defaultdict(list)
    for settings, run in members:
        kept = {n: v for n, v in settings.items() if n not in ignored and v is not None}
        alike[json.dumps(kept, sort_keys=True)].append((settings, run))
    return list(alike.values())


def _overlook_sample_sizes(members: list[_Member]) -> None:
    """Unless one seed has had two sizes, which shows that the user chose them."""
    if len({run.settings["seed"] for _, run in members}) < len(members):
        return
    for name in _SAMPLES:
        sizes = [settings[name] for settings, _ in members]
        if 0 < min(sizes) < max(sizes):
            span = f"{min(sizes)} to {max(sizes)}"
            for settings, _ in members:
                settings[name] = span
            _log.warning(
                "--%s is %s in %s and its other seeds. They count as one group, since "
                "its default follows the seed.",
                *(name, span, members[0][1].path),
            )


def _one_a_seed(members: list[_Member]) -> list[Run]:
    """A repeat of a seed would make the deviation look smaller than it is."""
    by_seed = collections.defaultdict(list)
    for _, run in members:
        by_seed[run.settings["seed"]].append(run)
    runs = []
    for _, repeats in sorted(by_seed.items()):
        kept, *others = sorted(repeats, key=lambda run: -run.last_round)
        runs.append(kept)
        for run in others:
            _log.warning(
                "Left out %s, which has the settings and the seed of %s.",
                *(run.path, kept.path),
            )
    return runs
