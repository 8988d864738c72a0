"""Keeps lowered modules and compiled functions on disk, so that a run starts warm."""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

_SUFFIX = ".compiled"
_SOURCES = "engines/compiled", "graphs"

_T = TypeVar("_T")
_log = logging.getLogger(__name__)


def default_folder() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(root, "tffrun")


class Store:
    """Drops what was used least recently. Threads and processes may share a folder.

    An entry is code that will run, so the folder must be the user's alone. Entries are
    named after tffrun's source too, so no version reads another's.
    """

    def __init__(self, folder: Path | None = None, budget: int = 0) -> None:
        self._folder, self._budget = folder if budget else None, budget

    def fetch(
        self,
        key: object,
        make: Callable[[], _T],
        pack: Callable[[_T], Any] = lambda made: made,
        unpack: Callable[[Any], _T] = lambda kept: kept,
    ) -> _T:
        """Returns what is kept under the `repr` of `key`, or makes and keeps it."""
        if not (folder := self._usable_folder()):
            return make()
        name = hashlib.sha256(repr((_source_digest(), key)).encode()).hexdigest()
        file = folder / (name + _SUFFIX)
        # zlib has a checksum. An entry that is damaged, or that JAX turns down, is made
        # again.
        with contextlib.suppress(OSError, zlib.error, RuntimeError, ValueError):
            kept = pickle.loads(zlib.decompress(file.read_bytes()))
            os.utime(file)
            return unpack(kept)
        made = make()
        try:
            self._write(file, zlib.compress(pickle.dumps(pack(made)), 1))
        except (OSError, RuntimeError, ValueError) as error:
            self._do_without(str(error))
        return made

    def _usable_folder(self) -> Path | None:
        if folder := self._folder:
            try:
                folder.mkdir(0o700, parents=True, exist_ok=True)
                status = folder.stat()
            except OSError as error:
                self._do_without(str(error))
            else:
                if status.st_uid != os.getuid() or status.st_mode & 0o022:
                    self._do_without(f"Others can write to {folder}")
        return self._folder

    def _do_without(self, problem: str) -> None:
        self._folder = None
        _log.warning(
            "Compiled code is not kept on disk. %s. Choose another folder with "
            "tffrun-worker --compile_cache.",
            problem,
        )

    def _write(self, file: Path, content: bytes) -> None:
        if len(content) > self._budget:
            return
        with tempfile.NamedTemporaryFile(
            dir=file.parent, suffix=_SUFFIX, delete=False
        ) as draft:
            draft.write(content)
        with contextlib.suppress(FileNotFoundError):  # Another process is tidying too.
            os.replace(draft.name, file)
            found = [(path.stat(), path) for path in file.parent.glob(f"*{_SUFFIX}")]
            room = self._budget
            for status, path in sorted(found, key=lambda each: -each[0].st_mtime_ns):
                if (room := room - status.st_size) < 0:
                    path.unlink()


@functools.cache
def _source_digest() -> str:
    package = Path(__file__).parents[2]
    files = sorted(f for part in _SOURCES for f in (package / part).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
