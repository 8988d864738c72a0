"""Reads a folder of images that has a folder for each class."""

import collections
import contextlib
import logging
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from tffrun import errors
from tffrun.apps.data.records import ReadOptions, Source, from_arrays

_log = logging.getLogger(__name__)

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff",
             ".webp")  # fmt: skip
_HELD_OUT_FOLDERS = ("test", "val", "valid", "validation")
_GREY_MODES = ("1", "L", "LA", "I;16", "I;16B")


def read(folder: Path, options: ReadOptions) -> Source:
    """Reads CLASS/*, or train/CLASS/* beside test/CLASS/*, as `image` and `label`."""
    splits = [_labelled_files(root) for root in _split_folders(folder)]
    mode, size = _common_form(splits[0], options.image_size)
    return Source(
        *(from_arrays(_columns(files, mode, size), options, folder) for files in splits)
    )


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


def _labelled_files(root: Path) -> dict[Path, bytes]:
    labels = {}
    others = [p for p in root.iterdir() if p.is_file() and _is_visible(p.name)]
    for folder in _subfolders(root):
        label = os.fsencode(unicodedata.normalize("NFC", folder.name))
        for path in sorted(folder.rglob("*")):
            if path.is_dir() or not all(map(_is_visible, path.relative_to(root).parts)):
                continue
            if path.suffix.lower() in _SUFFIXES:
                labels[path] = label
            else:
                others.append(path)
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
    return labels


def _common_form(
    files: dict[Path, bytes], side: int | None
) -> tuple[str, tuple[int, int]]:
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


def _columns(
    files: dict[Path, bytes], mode: str, size: tuple[int, int]
) -> dict[str, np.ndarray]:
    shape = (len(files), size[1], size[0], *([3] if mode == "RGB" else []))
    try:
        pixels = np.empty(shape, np.uint8)
    except MemoryError:
        raise errors.Error(
            f"Images of shape {shape} do not fit in memory. Set --image_size."
        ) from None
    resized = 0
    for index, path in enumerate(files):
        with _opened(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode in ("I", "F"):
                raise errors.Error(f"{path} has 32-bit pixels. Save it with 8 or 16.")
            if image.mode.startswith("I;16"):  # `convert` would clip these.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            resized += image.size != size
            pixels[index] = image.convert(mode).resize(size)
    if resized:
        _log.warning("Resized %d of %d images to %dx%d.", resized, len(files), *size)
    return {"image": pixels, "label": np.array(list(files.values()), object)}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise errors.Error(f"{path} is not a readable image: {error}") from None
