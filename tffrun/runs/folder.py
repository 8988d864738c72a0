"""What the folders of a run and of a search share: one owner, and versioned JSON."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import filelock

from tffrun import errors
from tffrun.runs import atomic

_LOCK = ".lock"


@dataclasses.dataclass(frozen=True)
class Folder:
    """A subclass names its `RECORD`, the file that is written first."""

    RECORD: ClassVar[str]
    FORMAT_VERSION: ClassVar[int]

    path: Path

    def is_new(self) -> bool:
        """Refuses a folder that holds files, but no record."""
        try:
            names = {entry.name for entry in self.path.iterdir()}
        except FileNotFoundError:
            return True
        except OSError as error:
            raise errors.Error(
                f"Cannot write to {self.path}: {error.strerror}."
            ) from None
        ours = {_LOCK, atomic.DRAFT_PREFIX + self.RECORD}
        if self.RECORD not in names and names - ours:
            raise errors.Error(
                f"{self.path} is not empty, and has no {self.RECORD}. Use a new or "
                "empty folder as --out."
            )
        return self.RECORD not in names

    def locked(self) -> contextlib.AbstractContextManager:
        """The system lets go of the lock when its holder dies, however it dies."""
        self.is_new()  # Leave no lock file in a folder that is not ours.
        self.path.mkdir(parents=True, exist_ok=True)
        # Only `flock` on a file that stays in place also keeps earlier releases out.
        lock = filelock.FileLock(
            self.path / _LOCK, fallback_to_soft=False, preserve_lock_file=True
        )
        try:
            return lock.acquire(blocking=False)
        except filelock.Timeout:
            raise errors.Error(
                f"Another run is using {self.path}. Wait for it, or use another --out."
            ) from None

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[dict[str, Any]]:
        """Yields a JSON file's content, and explains a fault in making sense of it."""
        try:
            content = json.loads((self.path / name).read_bytes())
            if (version := content["format_version"]) > self.FORMAT_VERSION:
                raise errors.Error(
                    f"{self.path} is in format {version}, and this tffrun reads up to "
                    f"{self.FORMAT_VERSION}. Upgrade it, or use another folder."
                )
            yield content
        except (ValueError, LookupError, TypeError, AttributeError):
            raise errors.Error(
                f"{self.path} is not empty, but its {name} is damaged, or tffrun did "
                "not write it."
            ) from None

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        text = json.dumps({"format_version": self.FORMAT_VERSION, **content}, indent=2)
        with atomic.replacing(self.path / name) as draft:
            draft.write_text(text + "\n")
