"""A search's results: trials.csv, best.flags, the best model, and their summary."""

import csv
import dataclasses
import io
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tabulate

from tffrun import errors
from tffrun.apps.tuning import search as searches
from tffrun.apps.tuning import seeds
from tffrun.apps.tuning.folder import Record, SearchFolder
from tffrun.apps.tuning.search import Search, summary
from tffrun.runs import atomic, csv_files, run_folder

if TYPE_CHECKING:  # KerasTuner loads TensorFlow.
    from keras_tuner.engine.trial import Trial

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
        headline = (
            f"The best of {len(self.trials)} trials ({failed} failed) scores "
            f"{_score_text(self.score, self.deviation)} with {summary(self.best)}. "
            f"Results are in {self.out}"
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
    best, score, deviation = _parts(first, search.objective)
    return Result(search.out, best, score, record.ranking, deviation, _privacy(search))


def _privacy(search: Search) -> tuple[float, float] | None:
    """Adds up what each run's ledger has, that of a failed one too."""
    settings = search.first_settings().with_defaults()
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
    rows = []
    for row in result.trials[:_MOST_SHOWN]:
        if "rank" in row:
            values, score, deviation = _parts(row, objective)
            scored = _score_text(score, deviation)
            rows.append([row["rank"], row["trial"], scored, summary(values)])
    header = ["rank", "trial", objective, "settings"]
    return tabulate.tabulate(rows, header, disable_numparse=True)


def outcome(trial: "Trial", objective: str) -> str:
    """A line for the log about a trial that has ended."""
    name = f"Trial {int(trial.trial_id)} ({summary(_chosen(trial))})"
    if trial.status != "COMPLETED":
        return f"{name}: failed. {trial.message}"
    _, score, deviation = _parts(_measured(trial, objective), objective)
    return f"{name}: {objective} {_score_text(score, deviation)}"


def write_ranking(
    search: Search, folder: SearchFolder, trials: Sequence["Trial"]
) -> list[dict[str, Any]]:
    """Takes the best first. Returns trials.csv's rows, without their empty cells."""
    objective = search.objective
    rows = [_row(trial, rank, objective) for rank, trial in enumerate(trials, 1)]
    columns = ["rank", "trial", "status", objective]
    if len(search.seeds) > 1:
        columns.append(seeds.deviation_of(objective))
    columns += [name for trial in trials for name in _chosen(trial)]
    columns += [n for n in searches.measures(objective) if any(n in r for r in rows)]
    if search.oracle == "hyperband":
        columns.append("continues")
    columns = list(dict.fromkeys([*columns, "error"]))
    csv_files.write_table(folder.path / "trials.csv", columns, rows)
    return rows


def publish(search: Search, folder: SearchFolder, best: "Trial") -> None:
    """Copies the trial's model to the search's folder, and writes best.flags."""
    run = folder.run(best.trial_id, next(iter(search.seeds), None))
    for name in ("model.keras", "model.weights.h5", "best.keras", "encoding.json"):
        if (run / name).exists():
            with atomic.replacing(folder.path / name) as draft:
                shutil.copyfile(run / name, draft)
        else:
            (folder.path / name).unlink(missing_ok=True)

    settings = folder.as_begun(search.settings(best.hyperparameters.values))
    if search.hypermodel is not None:
        settings = dataclasses.replace(settings, model=folder.network(best.trial_id))
    flags = searches.changed_from_defaults(settings)
    flags |= {name: v for name, v in _chosen(best).items() if search.sets(name)}
    lines = [f"--{name}={_flag_text(value)}\n" for name, value in flags.items()]
    with atomic.replacing(folder.path / "best.flags") as draft:
        draft.write_text("".join(lines), errors="surrogateescape")


def _row(trial: "Trial", rank: int, objective: str) -> dict[str, Any]:
    row: dict[str, Any] = {"trial": int(trial.trial_id), "status": trial.status.lower()}
    if trial.status == "COMPLETED":
        row |= {"rank": rank} | _measured(trial, objective)
    if parent := trial.hyperparameters.values.get(searches.PARENT):
        row["continues"] = int(parent)
    if trial.message:
        row["error"] = trial.message
    return row | _chosen(trial)


def _chosen(trial: "Trial") -> dict[str, Any]:
    """The trial's hyperparameters, with Hyperband's budget by its name here."""
    values = trial.hyperparameters.values
    own = {name: v for name, v in sorted(values.items()) if "tuner/" not in name}
    if searches.BUDGET in values:
        own["rounds"] = values[searches.BUDGET]
    return own


def _measured(trial: "Trial", objective: str) -> dict[str, float]:
    names = filter(trial.metrics.exists, searches.measures(objective))
    return {name: float(trial.metrics.get_best_value(name)) for name in names}


def _parts(
    row: Mapping[str, Any], objective: str
) -> tuple[dict[str, Any], float, float | None]:
    """Returns a completed trial's hyperparameters, its score and its deviation."""
    others = searches.columns(objective)
    values = {name: value for name, value in row.items() if name not in others}
    return values, row[objective], row.get(seeds.deviation_of(objective))


def _score_text(score: float, deviation: float | None) -> str:
    return f"{score:.4g}" if deviation is None else f"{score:.4g} ± {deviation:.2g}"


def _flag_text(value: Any) -> str:
    if not isinstance(value, list):
        return str(value)
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(value)  # absl reads a list as CSV.
    return text.getvalue()
