"""What clients keep between rounds, as files on the host that has their records.

A state is never overwritten. Each gets a new name, which the run's checkpoint holds. So
a round that is tried again starts from the same state as its first attempt.
"""

import dataclasses
import re
import secrets
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tffrun import errors
from tffrun.records.records import digest
from tffrun.runs import archives

_NAME = re.compile(r"\d{8}-[0-9a-f]{32}")


@dataclasses.dataclass(frozen=True)
class ClientStates:
    """Has a folder in `root` for each `store`, which is one run's random name."""

    root: Path

    def read(self, store: str, client: str, name: str) -> list[np.ndarray]:
        try:
            if not _NAME.fullmatch(name):
                raise FileNotFoundError
            path = self._folder(store, client) / f"{name}.npz"
            return list(archives.read(path).values())
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            raise errors.Error(
                f"The state that client {client!r} kept in round "
                f"{name[:8].lstrip('0')} is gone or damaged. Put {self.root} back as "
                "it was, or start a new run."
            ) from None

    def write(
        self,
        store: str,
        client: str,
        round_: int,
        oldest: int,
        state: Sequence[np.ndarray | bytes],
    ) -> str:
        """Returns its name, and drops the states that no round from `oldest` on has."""
        folder = self._folder(store, client)
        name = f"{round_:08}-{secrets.token_hex(16)}"
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(exist_ok=True)
        tensors = {f"arr_{place}": each for place, each in enumerate(state)}
        archives.write(folder / f"{name}.npz", tensors)
        rounds = {file: int(file.name[:8]) for file in folder.glob("[0-9]*.npz")}
        needed = max((each for each in rounds.values() if each <= oldest), default=0)
        for file in (file for file, each in rounds.items() if each < needed):
            file.unlink(missing_ok=True)
        return name

    def _folder(self, store: str, client: str) -> Path:
        return self.root / digest([store])[:16] / digest([client])[:32]
