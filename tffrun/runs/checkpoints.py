"""A run's state after a round, as an .npz of plain arrays, and its metrics so far.

The metrics are in one log that only grows, so saving costs the same in every round. A
checkpoint holds the length and the checksum of the part that belongs to it. Frozen
weights are in one file too, and a checkpoint holds only their numbers there.
"""

import dataclasses
import json
import logging
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tffrun import errors
from tffrun.runs import archives, migrations

_log = logging.getLogger(__name__)

Row = dict[str, Any]  # Numbers, but for the columns in SITE_COLUMNS, which have names.
SITE_COLUMNS = "sites", "sites_evaluated"

_KEPT = 2
_HISTORY = "history.jsonl"
_FROZEN = "frozen.npz"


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


def round_of(path: Path) -> int:
    return int(path.stem.removeprefix("round-"))


class Series:
    """The checkpoints in a folder. It goes on from the one that `latest` gave."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._logged = _Logged()
        self._frozen: list[np.ndarray] | None = None  # What the folder has of them.

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint that can be read, or None if there is none at all."""
        found = paths(self._folder)
        for path in reversed(found):
            try:
                checkpoint, self._logged, self._frozen = _load(path)
                return checkpoint
            except (
                zipfile.BadZipFile,
                ValueError,
                LookupError,
                EOFError,
                FileNotFoundError,
            ) as error:
                _log.warning("%s is damaged (%s).", path, error)
        if found:
            raise errors.Error(
                f"No checkpoint in {self._folder} can be read. Use another --out."
            )
        return None

    def save(self, checkpoint: Checkpoint, frozen: Sequence[np.ndarray] = ()) -> None:
        """`frozen` are the values of the leaves that are the same in every round."""
        self._folder.mkdir(exist_ok=True)
        if frozen and self._frozen is None:
            archives.write(
                self._folder / _FROZEN, {f"frozen_{i}": x for i, x in enumerate(frozen)}
            )
            self._frozen = list(frozen)
        logged = self._extend_log(checkpoint.history)
        state: dict[str, Any] = {"history": dataclasses.astuple(logged)}
        known = {_sketch(each): n for n, each in enumerate(self._frozen or ())}
        for prefix, leaves in ("state", checkpoint.leaves), ("best", checkpoint.best):
            for index, leaf in enumerate(map(archives.as_array, leaves)):
                number = known.get(_sketch(leaf))
                if number is None or not np.array_equal(
                    leaf, (self._frozen or [])[number]
                ):
                    state[f"{prefix}_{index}"] = leaf
                else:
                    state[f"{prefix}_{index}_is_frozen"] = number
        path = self._folder / f"round-{logged.rows:08}.npz"
        archives.write(path, state)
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


def _sketch(leaf: np.ndarray) -> tuple:
    """Tells most arrays apart at a glance."""
    flat = leaf.ravel()
    return leaf.dtype.str, leaf.shape, flat[:: len(flat) // 64 + 1].tobytes()


def _load(path: Path) -> tuple[Checkpoint, _Logged, list[np.ndarray] | None]:
    archive, frozen = archives.read(path), None
    if names := [name for name in archive if name.endswith("_is_frozen")]:
        frozen = _numbered(archives.read(path.with_name(_FROZEN)), "frozen_")
        for name in names:
            archive[name.removesuffix("_is_frozen")] = frozen[archive.pop(name)]
    leaves, best = (_numbered(archive, prefix) for prefix in ("state_", "best_"))
    if history := migrations.history(archive):  # The next checkpoint starts the log.
        return Checkpoint(leaves, history), _Logged(), frozen
    logged = _Logged(*archive["history"].tolist())
    log = path.with_name(_HISTORY)
    content = log.read_bytes()[: logged.size] if log.exists() else b""
    if zlib.crc32(content) != logged.checksum:
        raise ValueError(f"{log.name} has lost or changed some of its rounds")
    history = list(map(json.loads, content.splitlines()))
    return Checkpoint(leaves, history, best), logged, frozen


def _numbered(archive: Mapping[str, np.ndarray], prefix: str) -> list[np.ndarray]:
    count = sum(name.startswith(prefix) for name in archive)
    return [archive[f"{prefix}{index}"] for index in range(count)]
