"""Averages a group's runs, and says whenever they are not all of one length."""

import collections
import dataclasses
import logging
from collections.abc import Iterable, Sequence

from tffrun import errors
from tffrun.apps.comparing.groups import Group
from tffrun.apps.comparing.runs import Run
from tffrun.apps.training.monitoring import Monitor
from tffrun.apps.tuning.seeds import Spread, pooled
from tffrun.modeling import metric_names

_DEFAULTS = [
    f"{part}_{name}"
    for part in ("eval", "train")
    for name in ("accuracy", "mae", "loss")
]

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Figures:
    """A group's results.

    Attributes:
        counted: Those of its runs that the figures are of.
        final: Each column of metrics.csv that all of those have in their last round.
    """

    group: Group
    counted: list[Run]
    final: dict[str, Spread]

    @property
    def count(self) -> str:
        """How many runs count, and of how many if some do not."""
        counted, found = len(self.counted), len(self.group.runs)
        return str(counted) if counted == found else f"{counted} of {found}"

    def curve(self, metric: str) -> dict[int, Spread]:
        """For the rounds in which every run has a value."""
        return pooled([run.curve(metric) for run in self.counted])

    def rounds_to(self, metric: str, target: float) -> list[int] | None:
        """The first round as good as `target`, of each run that has one.

        None if the group does not have the metric.
        """
        if metric not in self.final:
            return None
        sign = 1 if metric_names.is_better_high(metric) else -1
        reached = (
            [r for r, v in run.curve(metric).items() if sign * (v - target) >= 0]
            for run in self.counted
        )
        return [rounds[0] for rounds in reached if rounds]


def in_order(names: Iterable[str]) -> list[str]:
    """Returns those that are metrics: the held-out ones first, and ours first."""
    found = {
        name for name in names if metric_names.is_column(name) or name == "epsilon"
    }
    ours = [name for name in (*metric_names.COLUMNS, "epsilon") if name in found]
    metrics = ours + sorted(found.difference(ours))
    return sorted(
        metrics, key=lambda name: (name == "epsilon", name.startswith("train_"))
    )


def of(group: Group) -> Figures:
    runs = _comparable([run for run in group.runs if run.history])
    rows = [run.history[run.last_round] for run in runs]
    final = pooled(rows)
    for name in in_order(name for row in rows for name in row if name not in final):
        lacking = next(run for run in runs if name not in run.history[run.last_round])
        _log.warning(
            "%s ends without %s, so its group has no mean of that.", lacking.path, name
        )
    return Figures(group, runs, final)


def choose_metric(every: Sequence[Figures], asked: str | None) -> str:
    """By default the held-out accuracy or error, or else what most groups have."""
    counts = collections.Counter(name for each in every for name in each.final)
    if asked is None:
        metric = max(_DEFAULTS, key=counts.__getitem__)
    else:
        metric = asked if asked == "epsilon" else metric_names.column(asked)
    if not counts[metric]:
        found = ", ".join(in_order(counts)) or "none"
        raise errors.Error(f"No run ends with {metric}. --metric can be: {found}.")
    for each in every:
        if metric not in each.final:
            _log.warning("The group of %s has no %s.", each.counted[0].path, metric)
    return metric


def _comparable(runs: list[Run]) -> list[Run]:
    """The complete runs, or if none is, all of them up to a round that they share."""
    complete = [run for run in runs if _is_complete(run)]
    if not complete:
        shared = set.intersection(*(set(run.history) for run in runs))
        if not shared:
            raise errors.Error(f"{runs[0].path} shares no round with its other seeds.")
        evaluated = [r for r in shared if "eval_loss" in runs[0].history[r]]
        end = max(evaluated or shared)
        for run in runs:
            _log.warning("%s Its group is shown at round %d.", _cut_short(run), end)
        return [run.until(end) for run in runs]
    for run in runs:
        if run not in complete:
            _log.warning("%s It is left out of its group's figures.", _cut_short(run))
    if len({run.last_round for run in complete}) > 1:
        causes = [f"--{n}" for n in ("patience", "dp_epsilon") if runs[0].settings[n]]
        _log.warning(
            "%s ended runs of one group in different rounds: %s. Each counts with its "
            "last, and their curve ends with the shortest.",
            " or ".join(causes) or "--patience",
            ", ".join(f"{run.path} in {run.last_round}" for run in complete),
        )
    return complete


def _is_complete(run: Run) -> bool:
    """Whether it has had all its rounds, or has run out of privacy or patience."""
    if run.last_round >= run.settings["rounds"] or run.has_spent_budget:
        return True
    monitor = metric_names.column(run.settings["monitor"] or "loss")
    rows = ({"round": n, monitor: value} for n, value in run.curve(monitor).items())
    patience, every = run.settings["patience"], run.settings["eval_every"]
    return Monitor(monitor, patience, every, rows).has_run_out


def _cut_short(run: Run) -> str:
    return (
        f"{run.path} has only {run.last_round} of {run.settings['rounds']} rounds: it "
        "diverged, was stopped or is still going."
    )
