"""A file of all that has been released, so that no crash or restart forgets any."""

import contextlib
import fcntl
import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from tffrun import errors
from tffrun.privacy import accounting
from tffrun.privacy.releases import Release

# A client's id and a release of its records. With None, every client's are meant.
Entry = tuple[str | None, Release]


class OverBudget(errors.Error):
    """A release would take epsilon past the budget, so it was not noted."""


class Ledger:
    """Each line lists the entries of one round or survey, and is written before it.

    Any thread or process may use the file. Each has its own turn, under a lock.
    """

    def __init__(self, path: Path, delta: float, budget: float | None = None) -> None:
        self.path, self._delta, self._budget = path, delta, budget or math.inf
        self._spent: dict[str | None, tuple[Release, ...]] = {None: ()}
        self._epsilon, self._bytes_read = 0.0, 0

    @property
    def epsilon(self) -> float:
        """That of the client which has spent the most."""
        with self._turn():
            return self._epsilon

    @property
    def releases(self) -> tuple[Release, ...]:
        """Those that every client was in."""
        with self._turn():
            return self._spent[None]

    def affords(self, entries: Sequence[Entry]) -> bool:
        with self._turn():
            return self._with(entries)[1] <= self._budget

    def spend(self, entries: Sequence[Entry]) -> None:
        """Notes the entries on the disk, or else raises `OverBudget`."""
        with self._turn() as file:
            changed, epsilon = self._with(entries)
            if epsilon > self._budget:
                raise OverBudget(
                    f"epsilon would go from {self._epsilon:.4g} to {epsilon:.4g}, past "
                    f"the budget of {self._budget:g}"
                )
            file.write(json.dumps(entries).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
            self._spent |= changed
            self._epsilon, self._bytes_read = epsilon, file.tell()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[BinaryIO]:
        with self.path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if file.seek(0, os.SEEK_END) < self._bytes_read:
                raise errors.Error(f"{self.path} has lost some of its lines.")
            file.seek(self._bytes_read)
            *lines, torn = file.read().split(b"\n")
            if lines:
                changed, self._epsilon = self._with(self._parsed(lines))
                self._spent |= changed
            self._bytes_read = file.tell() - len(torn)
            if torn:  # Its writer died, and so never made the release.
                file.truncate(self._bytes_read)
            yield file

    def _parsed(self, lines: Sequence[bytes]) -> list[Entry]:
        try:
            entries = (entry for line in lines for entry in json.loads(line))
            return [(client, Release(*release)) for client, release in entries]
        except (ValueError, TypeError):
            raise errors.Error(
                f"{self.path} is damaged, so it is unknown what privacy has been spent."
            ) from None

    def _with(
        self, entries: Sequence[Entry]
    ) -> tuple[dict[str | None, tuple[Release, ...]], float]:
        """Returns what the entries change, and the epsilon after them."""
        added: dict[str | None, list[Release]] = {}
        for client, release in entries:
            added.setdefault(client, [*self._spent.get(client, ())]).append(release)
        changed = {client: accounting.merged(each) for client, each in added.items()}
        common = changed.get(None, self._spent[None])
        affected = self._spent | changed if None in changed else changed
        kinds = {own if client is not None else () for client, own in affected.items()}
        worst = accounting.worst_epsilon((common + own for own in kinds), self._delta)
        return changed, max(self._epsilon, worst)
