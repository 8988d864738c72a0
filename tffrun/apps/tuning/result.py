"""What a finished search hands back."""

import dataclasses
from pathlib import Path
from typing import Any

from tffrun import errors
from tffrun.apps.tuning.folder import Record
from tffrun.apps.tuning.search import COLUMNS, Search, summary


@dataclasses.dataclass(frozen=True)
class Result:
    """A finished search. Printing it gives a summary.

    Attributes:
        out: The search's folder.
        best: The hyperparameters of the best trial.
        score: That trial's value of the objective.
        trials: The rows of trials.csv, the best first, without their empty cells.
    """

    out: Path
    best: dict[str, Any]
    score: float
    trials: list[dict[str, Any]] = dataclasses.field(repr=False)

    def __str__(self) -> str:
        failed = sum(row["status"] == "failed" for row in self.trials)
        return (
            f"The best of {len(self.trials)} trials ({failed} failed) scores "
            f"{self.score:.4g} with {summary(self.best)}. Results are in {self.out}"
        )


def of(search: Search, record: Record) -> Result:
    first = record.ranking[0]
    if first["status"] != "completed":
        raise errors.Error(
            f"Every trial failed, as {search.out / 'trials.csv'} shows. Mend the cause "
            f"and use another --out. Trial {first['trial']} said: {first['error']}"
        )
    best = {name: value for name, value in first.items() if name not in COLUMNS}
    return Result(search.out, best, first[search.objective], record.ranking)
