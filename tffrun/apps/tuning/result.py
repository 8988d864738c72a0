"""What a finished search hands back."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tabulate

from tffrun import errors
from tffrun.apps.tuning import seeds
from tffrun.apps.tuning.folder import Record, SearchFolder
from tffrun.apps.tuning.search import Search, columns, summary
from tffrun.runs import run_folder

_MOST_SHOWN = 10


@dataclasses.dataclass(frozen=True)
class Result:
    """A finished search. Printing it gives a summary.

    Attributes:
        out: The search's folder.
        best: The hyperparameters of the best trial.
        score: That trial's value of the objective, or its mean over the seeds.
        trials: The rows of trials.csv, the best first, without their empty cells.
        deviation: The score's sample standard deviation, if there are several seeds.
        privacy: The epsilon and the delta of all trials together, if they are private.
    """

    out: Path
    best: dict[str, Any]
    score: float
    trials: list[dict[str, Any]] = dataclasses.field(repr=False)
    deviation: float | None = None
    privacy: tuple[float, float] | None = None

    def __str__(self) -> str:
        failed = sum(row["status"] == "failed" for row in self.trials)
        spread = "" if self.deviation is None else f" ± {self.deviation:.2g}"
        headline = (
            f"The best of {len(self.trials)} trials ({failed} failed) scores "
            f"{self.score:.4g}{spread} with {summary(self.best)}. Results are in "
            f"{self.out}"
        )
        if not self.privacy:
            return headline
        epsilon, delta = self.privacy
        return (
            f"All the trials together have spent epsilon {epsilon:.3g} at delta "
            f"{delta:.3g}.\n{headline}"
        )


def of(search: Search, record: Record) -> Result:
    first = record.ranking[0]
    if first["status"] != "completed":
        raise errors.Error(
            f"Every trial failed, as {search.out / 'trials.csv'} shows. Mend the cause "
            f"and use another --out. Trial {first['trial']} said: {first['error']}"
        )
    score = first[search.objective]
    deviation = first.get(seeds.deviation_of(search.objective))
    return Result(
        search.out,
        _chosen(first, search.objective),
        score,
        record.ranking,
        deviation,
        _privacy(search),
    )


def _privacy(search: Search) -> tuple[float, float] | None:
    """Adds up what each run's ledger has, that of a failed one too."""
    settings = search.settings(search.first_values()).with_defaults()
    if not (delta := settings.dp_delta):
        return None
    from tffrun.privacy.ledger import Ledger

    if not SearchFolder(search.out).as_begun(settings).choices.covers_encoding:
        return None  # Its first trials have no ledger.
    paths = (search.out / "trials").glob(f"[0-9]*/**/{run_folder.LEDGER}")
    each = [Ledger(path, delta).epsilon for path in paths]
    return sum(each), delta * len(each)


def table(result: Result, objective: str) -> str:
    """The best trials, so that their scores can be set against their deviations."""
    rows = [
        [
            row["rank"],
            row["trial"],
            score_text(row, objective),
            summary(_chosen(row, objective)),
        ]
        for row in result.trials[:_MOST_SHOWN]
        if "rank" in row
    ]
    header = ["rank", "trial", objective, "settings"]
    return tabulate.tabulate(rows, header, disable_numparse=True)


def score_text(row: Mapping[str, Any], objective: str) -> str:
    deviation = row.get(seeds.deviation_of(objective))
    return f"{row[objective]:.4g}" + (
        "" if deviation is None else f" ± {deviation:.2g}"
    )


def _chosen(row: Mapping[str, Any], objective: str) -> dict[str, Any]:
    return {
        name: value for name, value in row.items() if name not in columns(objective)
    }
