"""Finds a trained model's files, and keeps the predictions from replacing any."""

import dataclasses
import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from tffrun import errors
from tffrun.apps.training.settings import DEFAULTS
from tffrun.modeling import metric_names, user_code
from tffrun.runs import run_folder

_log = logging.getLogger(__name__)

_OF_A_RUN = re.compile(r"(metrics|confusion|trials|clients(-round-\d+)?)\.csv")


@dataclasses.dataclass(frozen=True)
class Trained:
    """What a run has stored.

    Attributes:
        model: The `.keras` file. Only the weights beside it may exist.
        metrics: Those that it reported beside the loss and the usual score.
    """

    model: Path
    record: run_folder.Record
    metrics: list[str]


def read(path: Path, best: bool) -> Trained:
    """Takes the folder of a run, or of a search for its best trial."""
    try:
        return _read(_best_trial(path) if _is_search(path) else path, best)
    except OSError as error:
        raise errors.Error(f"Cannot read {error.filename}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError) as error:
        raise errors.Error(
            f"A JSON file in {path} is damaged. {errors.describe(error)}"
        ) from None


def refuse_as_out(out: Path, data: Any, run: Trained) -> None:
    if out.suffix.lower() != ".csv" or (out.exists() and not out.is_file()):
        raise errors.Error(f"--out must name a .csv file, not {out}.")
    sources = {
        "--data": data,
        "the run's training data": run.record.settings["data"],
        "the run's held-out data": run.record.settings["eval_data"],
    }
    for what, source in sources.items():
        if not isinstance(source, str | os.PathLike) or user_code.is_function(source):
            continue
        path = Path(source).expanduser()
        if path.exists() and out.exists() and out.samefile(path):
            raise errors.Error(f"{out} is {what}. Use another --out.")
        if path.is_dir() and out.resolve().is_relative_to(path.resolve()):
            raise errors.Error(f"{out} would be part of {what}. Use another --out.")
    is_ours = _is_search(out.parent) or (out.parent / run_folder.ENCODING).exists()
    if is_ours and _OF_A_RUN.fullmatch(out.name):
        raise errors.Error(f"{out} is a run's own file. Use another --out.")


def _is_search(path: Path) -> bool:
    return (path / "search.json").exists()


def _best_trial(search: Path) -> Path:
    """Under --seeds, a search's model is that of the lowest."""
    ranking = json.loads((search / "search.json").read_bytes())["ranking"]
    if not ranking or ranking[0]["status"] != "completed":
        raise errors.Error(f"No trial of the search in {search} is complete.")
    trial = search / "trials" / str(int(ranking[0]["trial"]))
    by_seed = {int(run.name.removeprefix("seed-")): run for run in trial.glob("seed-*")}
    folder = by_seed[min(by_seed)] if by_seed else trial
    _log.info("The search's best trial is %s.", folder)
    return folder


def _read(folder: Path, best: bool) -> Trained:
    if not (folder / "settings.json").exists():
        raise errors.Error(
            f"{folder} is not the folder of a run or of a search, which has a "
            "settings.json or a search.json."
        )
    record = run_folder.RunFolder(folder, DEFAULTS).read()
    model = _model(folder, record.settings, best)
    if record.encoding is None:
        raise errors.Error(
            f"{folder} has no {run_folder.ENCODING}. Repeat its training command."
        )
    metrics = [
        name for name in record.settings["metrics"] if name in metric_names.NAMES
    ]
    history = folder / "metrics.csv"
    if history.exists() and re.search(rb"\beval_auc\b", history.read_bytes()):
        metrics.append("auc")  # A run with skewed classes has it unasked.
    return Trained(model, record, metrics)


def _model(folder: Path, settings: dict[str, Any], best: bool) -> Path:
    def has(name: str) -> bool:
        return any((folder / f"{name}.{s}").exists() for s in ("keras", "weights.h5"))

    if settings["algorithm"] == "local":
        raise errors.Error(f"{folder} has no model, since each client trained alone.")
    if not has("model"):
        raise errors.Error(
            f"{folder} has no model.keras yet. Repeat its training command."
        )
    if best and not has("best"):
        raise errors.Error(f"{folder} has no best.keras, which --monitor keeps.")
    if (notice := folder / run_folder.UNFINISHED).exists():
        _log.warning("%s: %s", folder, notice.read_text().strip())
    elif has("best") and not best:
        _log.warning("This is the last round's model. --best uses best.keras.")
    return folder / ("best.keras" if best else "model.keras")
