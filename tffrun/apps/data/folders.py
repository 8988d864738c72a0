"""Lists a folder's files by split and by class."""

import dataclasses
import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from tffrun import errors
from tffrun.apps.data.records import Columns, ReadOptions

_log = logging.getLogger(__name__)

_HELD_OUT = ("test", "val", "valid", "validation")


@dataclasses.dataclass(frozen=True)
class Listing:
    """Files in the class folders under `root`: their paths from there, and classes."""

    root: Path
    names: list[str]
    labels: np.ndarray

    def paths(self, rows: Iterable[int]) -> list[str]:
        return [os.path.join(self.root, self.names[row]) for row in rows]

    def count(self, suffixes: tuple[str, ...]) -> int:
        return sum(name.lower().endswith(suffixes) for name in self.names)

    def only(self, suffixes: tuple[str, ...], what: str) -> "Listing":
        """Says which files are left out."""
        is_kept = np.array([n.lower().endswith(suffixes) for n in self.names], bool)
        if not is_kept.any():
            raise errors.Error(f"{self.root} holds no folders of {what} by class.")
        others = [p for p in self.root.iterdir() if p.is_file() and _is_visible(p.name)]
        others = others if any(self.labels) else []
        others += [self.root / self.names[row] for row in np.flatnonzero(~is_kept)]
        if others:
            _log.warning(
                "Left out %d files that are not %s in a class's folder, such as %s.",
                len(others),
                what,
                min(others),
            )
        names = [self.names[row] for row in np.flatnonzero(is_kept)]
        return Listing(self.root, names, self.labels[is_kept])


def entries(folder: Path) -> list[Path]:
    """Without hidden files, Excel's locks and Spark's markers, which hold no data."""
    skipped = ".", "~$", "__", "_SUCCESS"
    return sorted(p for p in folder.iterdir() if not p.name.startswith(skipped))


def splits(folder: Path) -> list[Path]:
    """Its train/ and any held-out folder beside that, or none."""
    inside = {path.name.lower(): path for path in subfolders(folder)}
    if "train" not in inside:
        return []
    return [inside[name] for name in ("train", *_HELD_OUT) if name in inside][:2]


def has_only_splits(folder: Path) -> bool:
    names = {path.name.lower() for path in subfolders(folder)}
    return "train" in names and names <= {"train", *_HELD_OUT}


def warn_of_unused(folder: Path, used: list[Path]) -> None:
    if used != [folder]:
        for path in sorted(set(subfolders(folder)) - set(used)):
            _log.warning("%s is not used.", path)


def by_class(folder: Path) -> list[Listing]:
    """Lists CLASS/*, or train/CLASS/* and test/CLASS/*."""
    roots = splits(folder)
    # "train" can also be a class, next to "car" and "ship".
    return list(map(_listing, roots if roots and subfolders(roots[0]) else [folder]))


def unlabelled(folder: Path) -> Listing:
    """Lists the files that lie in the folder itself, each with an empty label."""
    names = [path.name for path in entries(folder) if not path.is_dir()]
    return Listing(folder, names, np.full(len(names), b"", object))


def as_column(names: list[str], options: ReadOptions) -> Columns:
    """The files' names as `file`, if that is to be kept."""
    is_kept = "file" in options.written_columns
    return {"file": np.array(names, object)} if is_kept else {}


def subfolders(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.is_dir() and _is_visible(p.name))


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__"))


def _listing(root: Path) -> Listing:
    names: list[str] = []
    labels: list[bytes] = []
    for folder in subfolders(root):
        names += _files(root, folder.name)
        label = os.fsencode(unicodedata.normalize("NFC", folder.name))
        labels += [label] * (len(names) - len(labels))
    return Listing(root, names, np.array(labels, object))


def _files(root: Path, folder: str) -> Iterator[str]:
    """The visible files below `root / folder`, in order, by their paths from `root`."""
    for entry in sorted(os.scandir(root / folder), key=lambda entry: entry.name):
        if _is_visible(entry.name) and not entry.is_dir():
            yield f"{folder}/{entry.name}"
        elif _is_visible(entry.name) and not entry.is_symlink():
            yield from _files(root, f"{folder}/{entry.name}")
