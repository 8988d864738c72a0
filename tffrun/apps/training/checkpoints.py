"""A run's state and metrics after a round, as an .npz of plain arrays."""

import dataclasses
import io
import logging
import math
import zipfile
from pathlib import Path

import numpy as np

from tffrun import errors
from tffrun.apps.training import atomic

_log = logging.getLogger(__name__)

Row = dict[str, float]

_KEPT = 2


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The leaves of the learning process's state, and a row for each round so far."""

    leaves: list[np.ndarray]
    history: list[Row]


def paths(folder: Path) -> list[Path]:
    """From oldest to newest."""
    return sorted(folder.glob(f"round-{'[0-9]' * 8}.npz"))


def save(folder: Path, checkpoint: Checkpoint) -> None:
    history = checkpoint.history
    columns = list(dict.fromkeys(name for row in history for name in row))
    state = {f"state_{i}": _plain(leaf) for i, leaf in enumerate(checkpoint.leaves)}
    path = folder / f"round-{len(history):08}.npz"
    folder.mkdir(exist_ok=True)
    metrics = [[row.get(name, math.nan) for name in columns] for row in history]
    archive = io.BytesIO()  # `savez` does not clean up after a failed write.
    np.savez(archive, metric_names=columns, metrics=metrics, **state)
    with atomic.replacing(path) as draft:
        draft.write_bytes(archive.getvalue())
    for old in [each for each in paths(folder) if each <= path][:-_KEPT]:
        old.unlink()


def latest(folder: Path) -> Checkpoint | None:
    """The newest checkpoint that can be read, or None if there is none at all."""
    found = paths(folder)
    for path in reversed(found):
        try:
            return _load(path)
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError) as error:
            _log.warning("%s is damaged (%s).", path, error)
    if found:
        raise errors.Error(f"No checkpoint in {folder} can be read. Use another --out.")
    return None


def _plain(leaf: np.ndarray) -> np.ndarray:
    """NumPy would pickle an array of Python strings."""
    leaf = np.asarray(leaf)
    return leaf.astype(bytes) if leaf.dtype == object else leaf


def _load(path: Path) -> Checkpoint:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        count = sum(name.startswith("state_") for name in archive.files)
        leaves = [archive[f"state_{index}"] for index in range(count)]
        names, rows = archive["metric_names"].tolist(), archive["metrics"].tolist()
    history = [
        {n: value for n, value in zip(names, row, strict=True) if not math.isnan(value)}
        | {"round": number}
        for number, row in enumerate(rows, 1)
    ]
    return Checkpoint(leaves, history)
