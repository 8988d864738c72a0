"""A search's results for people: trials.csv, best.flags and the best model."""

import csv
import dataclasses
import io
import shutil
from typing import Any

from keras_tuner.engine.trial import Trial, TrialStatus

from tffrun.apps.tuning import search as searches
from tffrun.apps.tuning import seeds
from tffrun.apps.tuning.folder import SearchFolder
from tffrun.apps.tuning.oracles import Oracle
from tffrun.runs import atomic, csv_files


def chosen(trial: Trial) -> dict[str, Any]:
    """The trial's hyperparameters, with Hyperband's budget by its name here."""
    values = trial.hyperparameters.values
    own = {name: v for name, v in sorted(values.items()) if "tuner/" not in name}
    if searches.BUDGET in values:
        own["rounds"] = values[searches.BUDGET]
    return own


def measured(trial: Trial, objective: str) -> dict[str, float]:
    names = filter(trial.metrics.exists, searches.measures(objective))
    return {name: float(trial.metrics.get_best_value(name)) for name in names}


class Reports:
    """Keeps the files up to date with an oracle."""

    def __init__(self, search: searches.Search, folder: SearchFolder) -> None:
        self._search = search
        self._folder = folder
        self._published: Trial | None = None

    def write(self, oracle: Oracle) -> list[dict[str, Any]]:
        """Returns the rows of trials.csv, the best first, without their empty cells."""
        trials = oracle.get_best_trials(len(oracle.trials))
        objective = self._search.objective
        rows = [_row(trial, rank, objective) for rank, trial in enumerate(trials, 1)]
        searched = dict.fromkeys(name for trial in trials for name in chosen(trial))
        found = [
            n for n in searches.measures(objective) if any(n in row for row in rows)
        ]
        deviation = seeds.deviation_of(objective)
        score = [objective, deviation] if len(self._search.seeds) > 1 else [objective]
        columns = ["rank", "trial", "status", *score, *searched, *found]
        if self._search.oracle == "hyperband":
            columns.append("continues")
        columns.append("error")
        table = self._folder.path / "trials.csv"
        csv_files.write_table(table, list(dict.fromkeys(columns)), rows)
        if rows and "rank" in rows[0] and trials[0] is not self._published:
            self._publish(trials[0])
        return rows

    def _publish(self, best: Trial) -> None:
        folder = self._folder
        run = folder.run(best.trial_id, next(iter(self._search.seeds), None))
        for name in ("model.keras", "model.weights.h5", "best.keras", "encoding.json"):
            if not (run / name).exists():
                (folder.path / name).unlink(missing_ok=True)
                continue
            with atomic.replacing(folder.path / name) as draft:
                shutil.copyfile(run / name, draft)

        settings = folder.as_begun(self._search.settings(best.hyperparameters.values))
        if self._search.hypermodel is not None:
            settings = dataclasses.replace(
                settings, model=folder.network(best.trial_id)
            )
        flags = searches.changed_from_defaults(settings)
        flags |= {
            name: v for name, v in chosen(best).items() if self._search.sets(name)
        }
        lines = [f"--{name}={_flag_text(value)}\n" for name, value in flags.items()]
        with atomic.replacing(folder.path / "best.flags") as draft:
            draft.write_text("".join(lines), errors="surrogateescape")
        self._published = best


def _row(trial: Trial, rank: int, objective: str) -> dict[str, Any]:
    row: dict[str, Any] = {"trial": int(trial.trial_id), "status": trial.status.lower()}
    if trial.status == TrialStatus.COMPLETED:
        row |= {"rank": rank} | measured(trial, objective)
    if parent := trial.hyperparameters.values.get(searches.PARENT):
        row["continues"] = int(parent)
    if trial.message:
        row["error"] = trial.message
    return row | chosen(trial)


def _flag_text(value: Any) -> str:
    if not isinstance(value, list):
        return str(value)
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(value)  # absl reads a list as CSV.
    return text.getvalue()
