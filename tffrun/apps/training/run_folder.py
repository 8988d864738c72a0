"""A run's folder: who may write to it, and which settings it belongs to."""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tffrun import errors
from tffrun.apps.training import atomic, checkpoints, lock, user_code
from tffrun.apps.training.settings import FIRST_NAMES, Settings

FORMAT_VERSION = 3
ENCODING = "encoding.json"
UNFINISHED = "unfinished.txt"

# These may change when a run goes on. The weights do not depend on them.
_FREE = (
    *("rounds", "eval_clients", "checkpoint_every", "out", "metrics", "patience"),
    "finetune_epochs",
)
# The settings that format 1 did not have, as its runs were trained.
_IN_FORMAT_1 = {"extra_classes": [], "survey_clients": 0, "eval_sample": None}


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def model(self) -> Path:
        return self.path / "model.keras"

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION} | content, indent=2)
        with atomic.replacing(self.path / name) as draft:
            draft.write_text(text + "\n")


def default_path(settings: Settings) -> Path:
    """The same for the same command, so that it resumes."""
    defaults = _described(Settings())
    fixed = {
        name: value
        for name, value in _described(settings).items()
        # Unless a later setting is given, a folder keeps its name.
        if name not in _FREE and (name in FIRST_NAMES or value != defaults[name])
    }
    digest = hashlib.sha256(json.dumps(fixed).encode()).hexdigest()[:8]
    name = re.sub(r"\W+", "_", Path(fixed["data"]).stem)[:40]
    return Path("runs", f"{name}-{digest}")


def as_begun(path: Path, settings: Settings) -> Settings:
    """A run that goes on keeps its first choices, whatever the defaults are now."""
    if not (record := _under_way(path)):
        return settings
    was = record["settings"]
    kept = {"predates_format_3": was["predates_format_3"]}
    if f"{was.get('client_lr_schedule')}:".startswith(
        f"{settings.client_lr_schedule}:"
    ):
        kept["client_lr_schedule"] = was.get("client_lr_schedule")
    samples = {name: was.get(name) for name in ("survey_clients", "eval_sample")}
    return dataclasses.replace(settings.filled(**samples), **kept)


def stored_model_digest(path: Path) -> str | None:
    """That of a run that can go on."""
    record = _under_way(path)
    return record["digests"].get("model") if record else None


def stored_encoding(
    path: Path, settings: Settings, digests: dict[str, str]
) -> dict[str, Any] | None:
    """That of a run that can go on. Before format 3, only a finished run stored it."""
    if not (record := _under_way(path)):
        return None
    _refuse_changes(
        record, {"settings": _described(settings), "digests": digests}, path
    )
    try:
        return dict(json.loads((path / ENCODING).read_text()))
    except (OSError, ValueError, TypeError):  # The same data gives it again.
        return None


def _under_way(path: Path) -> dict[str, Any] | None:
    try:
        record = _read_record(RunFolder(path))
    except (errors.Error, OSError):  # `claim` explains it.
        return None
    return record if checkpoints.paths(RunFolder(path).checkpoints) else None


@contextlib.contextmanager
def claim(
    path: Path, settings: Settings, digests: dict[str, str]
) -> Iterator[RunFolder]:
    """Locks the folder for a run with these settings, and explains failures to write.

    Args:
        path: Absent, empty, or the folder of a run with the same settings.
        settings: With every choice made.
        digests: For the settings that are compared by content, not by name.
    """
    import tensorflow as tf

    folder = RunFolder(path)
    record = {"settings": _described(settings), "digests": digests}
    try:
        _read_record(folder)  # Leave no lock file in a folder that is not ours.
        path.mkdir(parents=True, exist_ok=True)
        with lock.held(path):
            earlier = _read_record(folder)
            if earlier and checkpoints.paths(folder.checkpoints):
                _refuse_changes(earlier, record, path)
                _refuse_fewer_rounds(folder, settings.rounds)
            elif folder.model.exists():
                raise errors.Error(
                    f"{path} holds a model but no checkpoint to go on from. Use "
                    "another --out."
                )
            folder.write_json("settings.json", record)
            yield folder
    except (OSError, tf.errors.OpError) as error:
        reason = getattr(error, "strerror", None) or getattr(error, "message", error)
        raise errors.Error(
            f"Cannot write to {path}: {reason}. {last_good(folder)} Once that is "
            "mended, run the same command again."
        ) from error


def last_good(folder: RunFolder) -> str:
    """A sentence for the message with which a run stops."""
    for path in checkpoints.paths(folder.checkpoints)[-1:]:
        return f"The last good checkpoint is {path}."
    return "There is no checkpoint yet."


def _described(settings: Settings) -> dict[str, Any]:
    values = {f.name: getattr(settings, f.name) for f in dataclasses.fields(settings)}
    for name in ("data", "eval_data", "model", "out"):
        values[name] = values[name] and user_code.describe(values[name])
    return values


def _read_record(folder: RunFolder) -> dict[str, Any] | None:
    if not folder.path.exists():
        return None
    file = folder.path / "settings.json"
    ours = (lock.FILE, atomic.DRAFT_PREFIX + file.name)
    if all(entry.name in ours for entry in folder.path.iterdir()):
        return None
    try:
        record = json.loads(file.read_text())
        if record["format_version"] not in (1, 2, FORMAT_VERSION):
            raise errors.Error(
                f"{folder.path} is in format {record['format_version']}, and this "
                f"tffrun reads formats up to {FORMAT_VERSION}. Upgrade, or use another "
                "--out."
            )
        if record["format_version"] == 1:
            record["settings"] = _IN_FORMAT_1 | record["settings"]
        record["settings"].setdefault("predates_format_3", record["format_version"] < 3)
        return {key: dict(record[key]) for key in ("settings", "digests")}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise errors.Error(
            f"{folder.path} is not empty, and has no readable settings.json of a run. "
            "Use a new or empty folder as --out."
        ) from None


def _refuse_changes(earlier: dict[str, Any], now: dict[str, Any], path: Path) -> None:
    changes = []
    for name, value in now["settings"].items():
        was = earlier["settings"].get(name, getattr(Settings, name))
        was = list(was) if isinstance(was, tuple) else was
        if name in now["digests"]:
            changed = earlier["digests"].get(name) != now["digests"][name]
        else:
            changed = name not in _FREE and was != value
        if changed and was != value:
            changes.append(f"--{name} was {was} and is now {value}")
        elif changed:
            # Without --eval_data, the held-out records are part of --data.
            changes.append(f"the content of --{name if value else 'data'} has changed")
    if listed := "; ".join(dict.fromkeys(changes)):
        raise errors.Error(
            f"{path} holds a run with other settings: {listed}. Put them back to "
            "resume it, or use another --out."
        )


def _refuse_fewer_rounds(folder: RunFolder, rounds: int) -> None:
    done = int(checkpoints.paths(folder.checkpoints)[-1].stem.removeprefix("round-"))
    if done > rounds:
        raise errors.Error(
            f"{folder.path} has done {done} rounds, more than --rounds={rounds}. Raise "
            "it to go on, or use another --out."
        )
