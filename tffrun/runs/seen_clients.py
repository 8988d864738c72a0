"""Notices a change to clients that have no file whose checksum could be taken.

A `ClientData` may be too large to read before a round. So a run notes the digest of
each client that it reads, and compares it whenever it reads that client again.
"""

import dataclasses
import json
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tffrun import errors
from tffrun.records.records import Records, digest
from tffrun.records.sources import ClientSource

_FILE = "clients.jsonl"
_READ_AGAIN = 1000  # When a run resumes. The others are compared in their rounds.


class SeenClients:
    """Any thread may read `source`, which is the given one under watch."""

    def __init__(self, source: ClientSource) -> None:
        self._read, self._names = source.read, sorted(source.schema)
        self.source = dataclasses.replace(source, read=self._watched)
        self._digests: dict[str, str] = {}
        self._new: dict[str, str] = {}
        self._lock = threading.Lock()

    def resume(self, folder: Path) -> None:
        """Reads the latest clients that `save` has noted in that folder again."""
        stored: dict[str, str] = {}
        if (path := folder / _FILE).exists():
            for line in path.read_bytes().splitlines():
                if line.endswith(b'"}'):  # A kill may have cut it short.
                    stored |= json.loads(line)
        known, self._digests, self._new = self._digests, stored, {}
        self._note(known)
        latest = list(stored)[-_READ_AGAIN:]
        for start in range(0, len(latest), 50):
            self._watched(latest[start : start + 50])

    def save(self, folder: Path, *, is_first: bool) -> None:
        with self._lock:
            new, self._new = self._new, {}
        with (folder / _FILE).open("w" if is_first else "a") as file:
            file.write(f"\n{json.dumps(new)}" if new else "")

    def _watched(self, ids: Sequence[str]) -> tuple[Records, np.ndarray]:
        records, sizes = self._read(ids)
        columns = [
            np.split(records[name], np.cumsum(sizes)[:-1]) for name in self._names
        ]
        self._note(
            {id_: digest(own)[:16] for id_, *own in zip(ids, *columns, strict=True)}
        )
        return records, sizes

    def _note(self, digests: dict[str, str]) -> None:
        with self._lock:
            for client, now in digests.items():
                if client not in self._digests:
                    self._digests[client] = self._new[client] = now
                elif self._digests[client] != now:
                    raise errors.Error(
                        f"The content of --data has changed: client {client!r} has "
                        "other records than when this run read it before. Put them "
                        "back, or use another --out."
                    )
