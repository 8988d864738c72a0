"""Finds run folders, and reads their settings and metrics."""

import csv
import dataclasses
import json
import logging
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tffrun import errors
from tffrun.apps.training.settings import DEFAULTS
from tffrun.apps.tuning import search
from tffrun.apps.tuning.folder import SearchFolder
from tffrun.runs.checkpoints import SITE_COLUMNS
from tffrun.runs.choices import Choices
from tffrun.runs.run_folder import BUDGET_SPENT, RunFolder

_DEEPEST = 2  # Folders between one that is named and a run or a search.

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Run:
    """One run folder.

    Attributes:
        settings: With the defaults of those that its release did not have.
        architecture: What a search's hypermodel chose for it, beside settings.
        digests: Of the content of `data`, `eval_data` and `model`.
        encoding: What its network's shape follows from, as text that can be compared.
        history: The rows of metrics.csv by round, with their finite numbers only.
    """

    path: Path
    settings: dict[str, Any]
    architecture: dict[str, Any]
    digests: dict[str, str]
    encoding: str | None
    history: dict[int, dict[str, float]]

    @property
    def last_round(self) -> int:
        return max(self.history, default=0)

    def curve(self, metric: str) -> dict[int, float]:
        rows = sorted(self.history.items())
        return {round_: row[metric] for round_, row in rows if metric in row}

    def until(self, end: int) -> "Run":
        history = {round_: row for round_, row in self.history.items() if round_ <= end}
        return dataclasses.replace(self, history=history)

    @property
    def has_spent_budget(self) -> bool:
        return (self.path / BUDGET_SPENT).exists()


def read(paths: Iterable[Path]) -> list[Run]:
    """Each path is a run, a search, or a folder that holds some."""
    runs: dict[Path, Run] = {}
    try:
        for path in paths:
            found = list(_find(path, {}, _DEEPEST))
            # `runs/*` can take in the --out of an earlier comparison.
            if not found and not (path / "comparison.csv").exists():
                raise errors.Error(
                    f"{path} holds no run. Name the --out of tffrun-train or "
                    "tffrun-tune, or a folder of those."
                )
            for run in found:
                earlier = runs.setdefault(run.path.resolve(), run)
                if earlier is not run:
                    _log.warning("%s is named twice, and counts once.", run.path)
                    if run.architecture:
                        runs[run.path.resolve()] = run
    except OSError as error:
        raise errors.Error(f"Cannot read {error.filename}: {error.strerror}.") from None
    if not any(run.history for run in runs.values()):
        raise errors.Error("There is no run with a finished round to compare.")
    for run in runs.values():
        if not run.history:
            _log.warning("Left out %s, which has not finished a round.", run.path)
    return list(runs.values())


def _find(path: Path, architecture: dict[str, Any], depth: int) -> Iterator[Run]:
    if (path / "settings.json").exists():
        yield _read_run(path, architecture)
    elif (path / "search.json").exists():
        yield from _find_trials(path)
    elif depth:
        for child in sorted(path.iterdir()):
            if child.is_dir() and not child.name.startswith("."):
                yield from _find(child, architecture, depth - 1)


def _find_trials(path: Path) -> Iterator[Run]:
    """A trial that Hyperband has promoted is only the start of the later one."""
    record = SearchFolder(path).load()
    try:
        rows = {row["trial"]: dict(row) for row in record.ranking}
    except (KeyError, TypeError, ValueError):
        raise errors.Error(f"{path / 'search.json'} lists no trials.") from None
    known = {*search.columns(record.definition["objective"]), *DEFAULTS}
    for trial in sorted(rows.keys() - {row.get("continues") for row in rows.values()}):
        own = {name: v for name, v in rows[trial].items() if name not in known}
        folder = SearchFolder(path).run(trial)
        if rows[trial].get("status") == "failed":
            _log.warning("%s failed. %s", folder, rows[trial].get("error", ""))
        if folder.exists():
            yield from _find(folder, own, 1)


def _read_run(path: Path, architecture: dict[str, Any]) -> Run:
    record = RunFolder(path, DEFAULTS).read()
    if not all(isinstance(record.settings[name], int) for name in ("rounds", "seed")):
        raise errors.Error(f"{path / 'settings.json'} has no whole rounds and seed.")
    outline = _outline(record.encoding) if record.encoding else None
    history = _read_history(path / "metrics.csv")
    if record.choices != Choices():  # It splits and trains as an earlier release did.
        architecture = architecture | {"defaults": "earlier"}
    settings = record.settings
    if record.is_noise_derived:  # It follows from the clients that a seed deals.
        settings = settings | {"dp_noise_multiplier": None}
    return Run(path, settings, architecture, record.digests, outline, history)


def _outline(encoding: dict[str, Any]) -> str:
    """Leaves out the means, which differ with every split."""
    arrays, times, texts = encoding["arrays"], encoding["times"], encoding["texts"]
    facts = [
        encoding["label"],
        encoding["classes"],
        encoding["categories"],
        sorted(encoding["numbers"]),
        {name: [a["shape"], a.get("ids", 0)] for name, a in arrays.items()},
        {name: time["parts"] for name, time in times.items()},
        {name: [t["length"], len(t["vocabulary"])] for name, t in texts.items()},
    ]
    return json.dumps(facts, sort_keys=True)


def _read_history(file: Path) -> dict[int, dict[str, float]]:
    if not file.exists():
        return {}
    history = {}
    with file.open(newline="", encoding="utf-8-sig", errors="replace") as lines:
        reader = csv.DictReader(lines)
        try:
            for cells in reader:
                if None in cells.values() and next(lines, None) is None:
                    break  # A run was killed while it wrote its last row.
                row = {
                    name: float(text)
                    for name, text in cells.items()
                    if text != "" and name not in SITE_COLUMNS
                }
                if row:
                    round_ = int(row.pop("round"))
                    history[round_] = {n: v for n, v in row.items() if math.isfinite(v)}
        except (ArithmeticError, KeyError, TypeError, ValueError, csv.Error):
            raise errors.Error(
                f"{file}, line {reader.line_num}: expected a round and a number or a "
                "blank for each column, with commas between. Run the same "
                "tffrun-train command again to write the file anew."
            ) from None
    return history
