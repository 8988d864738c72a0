"""A run's state after a round, as an .npz of plain arrays, and its metrics so far.

The metrics are in one log that only grows, so saving costs the same in every round. A
checkpoint holds the length and the checksum of the part that belongs to it.
"""

import dataclasses
import io
import json
import logging
import math
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tffrun import errors
from tffrun.apps.training import atomic

_log = logging.getLogger(__name__)

Row = dict[str, float]

_KEPT = 2
_HISTORY = "history.jsonl"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The leaves of the learning process's state, and a row for each round so far.

    Attributes:
        best: The weights of the round that is best by --monitor, if any.
    """

    leaves: list[np.ndarray]
    history: list[Row]
    best: list[np.ndarray] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class _Logged:
    """A first part of the log."""

    rows: int = 0
    size: int = 0
    checksum: int = 0


def paths(folder: Path) -> list[Path]:
    """From oldest to newest."""
    return sorted(folder.glob(f"round-{'[0-9]' * 8}.npz"))


class Series:
    """The checkpoints in a folder. It goes on from the one that `latest` gave."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._logged = _Logged()

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint that can be read, or None if there is none at all."""
        found = paths(self._folder)
        for path in reversed(found):
            try:
                checkpoint, self._logged = _load(path)
                return checkpoint
            except (zipfile.BadZipFile, ValueError, KeyError, EOFError) as error:
                _log.warning("%s is damaged (%s).", path, error)
        if found:
            raise errors.Error(
                f"No checkpoint in {self._folder} can be read. Use another --out."
            )
        return None

    def save(self, checkpoint: Checkpoint) -> None:
        self._folder.mkdir(exist_ok=True)
        logged = self._extend_log(checkpoint.history)
        state: dict[str, Any] = {"history": dataclasses.astuple(logged)}
        state |= {f"state_{i}": _plain(x) for i, x in enumerate(checkpoint.leaves)}
        state |= {f"best_{i}": leaf for i, leaf in enumerate(checkpoint.best)}
        path = self._folder / f"round-{logged.rows:08}.npz"
        archive = io.BytesIO()  # `savez` does not clean up after a failed write.
        np.savez(archive, **state)
        with atomic.replacing(path) as draft:
            draft.write_bytes(archive.getvalue())
        self._logged = logged
        for old in [each for each in paths(self._folder) if each <= path][:-_KEPT]:
            old.unlink()

    def _extend_log(self, history: list[Row]) -> _Logged:
        before = self._logged
        text = "".join(json.dumps(row) + "\n" for row in history[before.rows :])
        added = text.encode()
        with (self._folder / _HISTORY).open("ab") as log:
            log.truncate(before.size)  # A killed run may have got further.
            log.write(added)
            log.flush()
            os.fsync(log.fileno())
        checksum = zlib.crc32(added, before.checksum)
        return _Logged(len(history), before.size + len(added), checksum)


def _plain(leaf: np.ndarray) -> np.ndarray:
    """NumPy would pickle an array of Python strings."""
    leaf = np.asarray(leaf)
    return leaf.astype(bytes) if leaf.dtype == object else leaf


def _load(path: Path) -> tuple[Checkpoint, _Logged]:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        leaves, best = (_numbered(archive, prefix) for prefix in ("state_", "best_"))
        if "metrics" in archive.files:
            return Checkpoint(leaves, _history_of_format_1(archive)), _Logged()
        logged = _Logged(*archive["history"].tolist())
    log = path.with_name(_HISTORY)
    content = log.read_bytes()[: logged.size] if log.exists() else b""
    if zlib.crc32(content) != logged.checksum:
        raise ValueError(f"{log.name} has lost or changed some of its rounds")
    return Checkpoint(leaves, list(map(json.loads, content.splitlines())), best), logged


def _numbered(archive: Mapping[str, np.ndarray], prefix: str) -> list[np.ndarray]:
    count = sum(name.startswith(prefix) for name in archive)
    return [archive[f"{prefix}{index}"] for index in range(count)]


def _history_of_format_1(archive: Mapping[str, np.ndarray]) -> list[Row]:
    """There each checkpoint holds all of it. The next one starts the log."""
    names, rows = archive["metric_names"].tolist(), archive["metrics"].tolist()
    return [
        {n: value for n, value in zip(names, row, strict=True) if not math.isnan(value)}
        | {"round": number}
        for number, row in enumerate(rows, 1)
    ]
