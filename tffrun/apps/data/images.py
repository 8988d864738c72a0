"""Reads a folder of images that has a folder for each class."""

import collections
import contextlib
import dataclasses
import functools
import logging
import os
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from tffrun import errors
from tffrun.apps.data.records import ReadOptions, Records, Source, from_arrays
from tffrun.apps.data.stored import StoredRecords, StoredSource

_log = logging.getLogger(__name__)

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff",
             ".webp")  # fmt: skip
_HELD_OUT_FOLDERS = ("test", "val", "valid", "validation")
_GREY_MODES = ("1", "L", "LA", "I;16", "I;16B")
_LOOKED_AT = 1000  # For the size and the colours of a large folder's images.
_BYTES_A_FILE = 2048  # Opening a file takes about as long as decoding this much.


@dataclasses.dataclass(frozen=True)
class _Listing:
    """Images under `root`: their paths from there, and their classes."""

    root: Path
    names: list[str]
    labels: np.ndarray

    def paths(self, rows: Iterable[int]) -> list[str]:
        return [os.path.join(self.root, self.names[row]) for row in rows]


def read(folder: Path, options: ReadOptions) -> Source:
    """Reads CLASS/*, or train/CLASS/* beside test/CLASS/*, as `image` and `label`."""
    return _read([_listing(root) for root in _split_folders(folder)], options, folder)


def read_or_leave(
    folder: Path, options: ReadOptions, most_bytes: int
) -> Source | StoredSource:
    """Only lists the images, if their pixels would take more than `most_bytes`."""
    splits = [_listing(root) for root in _split_folders(folder)]
    count = len(splits[0].names)
    spread = splits[0].paths(range(0, count, -(-count // _LOOKED_AT)))
    mode, size = _common_form(spread, options.image_size)
    each = max(size[0] * size[1] * len(mode), _BYTES_A_FILE)
    if sum(len(split.names) for split in splits) * each <= most_bytes:
        return _read(splits, options, folder)
    return StoredSource(*(_stored(split, mode, size, options) for split in splits))


def _read(splits: list[_Listing], options: ReadOptions, folder: Path) -> Source:
    paths = [split.paths(range(len(split.names))) for split in splits]
    mode, size = _common_form(paths[0], options.image_size)
    parts = []
    for split, files in zip(splits, paths, strict=True):
        pixels, resized, _ = _pixels(files, mode, size)
        if resized:
            _log.warning(
                "Resized %d of %d images to %dx%d.", resized, len(files), *size
            )
        columns = {"image": pixels, "label": split.labels}
        parts.append(from_arrays(columns, options, folder))
    return Source(*parts)


def _stored(
    split: _Listing, mode: str, size: tuple[int, int], options: ReadOptions
) -> StoredRecords:
    warn_once = functools.cache(_log.warning)

    def take(rows: np.ndarray) -> Records:
        pixels, resized, coloured = _pixels(split.paths(rows), mode, size)
        if resized:
            warn_once("Images of other sizes are resized to %dx%d.", *size)
        if coloured and mode == "L":
            warn_once("Images in colour are made grey, as all in a sample were grey.")
        columns = {"image": pixels, "label": split.labels[rows]}
        return from_arrays(columns, options, split.root)

    names = zlib.crc32(os.fsencode("\0".join(split.names)))
    return StoredRecords(Records({"label": split.labels}), take, names)


def _split_folders(folder: Path) -> list[Path]:
    inside = {path.name.lower(): path for path in _subfolders(folder)}
    # "train" can also be a class, next to "car" and "ship".
    if "train" not in inside or not _subfolders(inside["train"]):
        return [folder]
    names = ["train", *[name for name in _HELD_OUT_FOLDERS if name in inside][:1]]
    for name in inside.keys() - names:
        _log.warning("%s is not used.", inside[name])
    return [inside[name] for name in names]


def _subfolders(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.is_dir() and _is_visible(p.name))


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__"))


def _listing(root: Path) -> _Listing:
    names: list[str] = []
    labels: list[bytes] = []
    others = [p for p in root.iterdir() if p.is_file() and _is_visible(p.name)]
    for folder in _subfolders(root):
        label = os.fsencode(unicodedata.normalize("NFC", folder.name))
        for name in _files(root, folder.name):
            if name.lower().endswith(_SUFFIXES):
                names.append(name)
                labels.append(label)
            else:
                others.append(root / name)
    if not labels:
        raise errors.Error(
            f"{root} holds no tables, no IDX files and no folders of images by class."
        )
    if others:
        _log.warning(
            "Left out %d files that are not images in a class's folder, such as %s.",
            len(others),
            min(others),
        )
    return _Listing(root, names, np.array(labels, object))


def _files(root: Path, folder: str) -> Iterator[str]:
    """The visible files below `root / folder`, in order, by their paths from `root`."""
    for entry in sorted(os.scandir(root / folder), key=lambda entry: entry.name):
        if _is_visible(entry.name) and not entry.is_dir():
            yield f"{folder}/{entry.name}"
        elif _is_visible(entry.name) and not entry.is_symlink():
            yield from _files(root, f"{folder}/{entry.name}")


def _common_form(files: list[str], side: int | None) -> tuple[str, tuple[int, int]]:
    """Grey if all images are, and the size that most of them have."""
    mode = "L"
    sizes: collections.Counter[tuple[int, int]] = collections.Counter()
    for path in files:
        with _opened(path) as image:
            on_its_side = image.getexif().get(ExifTags.Base.Orientation, 1) > 4
            sizes[image.size[::-1] if on_its_side else image.size] += 1
            if image.mode not in _GREY_MODES:
                mode = "RGB"
    return mode, (side, side) if side else sizes.most_common(1)[0][0]


def _pixels(
    files: list[str], mode: str, size: tuple[int, int]
) -> tuple[np.ndarray, int, int]:
    """Also returns how many images had another size, and how many are in colour."""
    shape = (len(files), size[1], size[0], *([3] if mode == "RGB" else []))
    try:
        pixels = np.empty(shape, np.uint8)
    except MemoryError:
        raise errors.Error(
            f"Images of shape {shape} do not fit in memory. Set --image_size."
        ) from None
    resized = coloured = 0
    for index, path in enumerate(files):
        with _opened(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode in ("I", "F"):
                raise errors.Error(f"{path} has 32-bit pixels. Save it with 8 or 16.")
            if image.mode.startswith("I;16"):  # `convert` would clip these.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            resized += image.size != size
            coloured += image.mode not in _GREY_MODES
            pixels[index] = image.convert(mode).resize(size)
    return pixels, resized, coloured


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise errors.Error(f"{path} is not a readable image: {error}") from None
