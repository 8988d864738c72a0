"""Reads a folder of images that has a folder for each class."""

import collections
import contextlib
import functools
import logging
import math
import os
import zlib
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, ImageOps

from tffrun import errors
from tffrun.apps.data import folders, limits
from tffrun.apps.data.array_records import from_arrays
from tffrun.apps.data.folders import Listing
from tffrun.apps.data.records import ReadOptions, Records, Source
from tffrun.apps.data.stored import StoredRecords, StoredSource

_log = logging.getLogger(__name__)

SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff",
            ".webp")  # fmt: skip
_GREY_MODES = ("1", "L", "LA", "I;16", "I;16B")
_LOOKED_AT = 1000  # For the size and the colours of a large folder's images.
_BYTES_A_FILE = 2048  # Opening a file takes about as long as decoding this much.


def read(
    listings: list[Listing], options: ReadOptions, most_bytes: int | None
) -> Source | StoredSource:
    """Gives `image` and `label`. Pixels of over `most_bytes` stay in their files."""
    splits = [listing.only(SUFFIXES, "images") for listing in listings]
    if most_bytes is None:
        return _read(splits, options)
    count = len(splits[0].names)
    spread = splits[0].paths(range(0, count, -(-count // _LOOKED_AT)))
    mode, size = _common_form(spread, options.image_size)
    each = max(size[0] * size[1] * len(mode), _BYTES_A_FILE)
    if sum(len(split.names) for split in splits) * each <= most_bytes:
        return _read(splits, options)
    return StoredSource(*(_stored(split, mode, size, options) for split in splits))


def _read(splits: list[Listing], options: ReadOptions) -> Source:
    paths = [split.paths(range(len(split.names))) for split in splits]
    if shape := options.image_shape:
        mode, size = "RGB" if shape[2:] == (3,) else "L", (shape[1], shape[0])
    else:
        mode, size = _common_form(paths[0], options.image_size)
    parts = []
    for split, files in zip(splits, paths, strict=True):
        pixels, resized, _ = _pixels(files, mode, size)
        if resized:
            _log.warning(
                "Resized %d of %d images to %dx%d.", resized, len(files), *size
            )
        if shape[2:] == (1,):
            pixels = pixels[..., None]
        columns = {"image": pixels, "label": split.labels}
        columns |= folders.as_column(split.names, options)
        parts.append(from_arrays(columns, options, split.root))
    return Source(*parts)


def _stored(
    split: Listing, mode: str, size: tuple[int, int], options: ReadOptions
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


def _common_form(files: list[str], side: int | None) -> tuple[str, tuple[int, int]]:
    """Grey if all images are, and the size that most of them have."""
    if side and side > limits.IMAGE_SIDE:
        raise errors.Error(
            f"--image_size={side} is over the limit of {limits.IMAGE_SIDE}."
        )
    mode = "L"
    sizes: collections.Counter[tuple[int, int]] = collections.Counter()
    for path in files:
        with _opened(path) as image:
            on_its_side = image.getexif().get(ExifTags.Base.Orientation, 1) > 4
            sizes[image.size[::-1] if on_its_side else image.size] += 1
            if image.mode not in _GREY_MODES:
                mode = "RGB"
    width, height = (side, side) if side else sizes.most_common(1)[0][0]
    if width * height > limits.IMAGE_SIDE**2:
        raise errors.Error(
            f"Most images, such as those beside {files[0]}, have {width}x{height} "
            f"pixels, and the limit is {limits.IMAGE_SIDE**2:,}. Set --image_size."
        )
    return mode, (width, height)


def _pixels(
    files: list[str], mode: str, size: tuple[int, int]
) -> tuple[np.ndarray, int, int]:
    """Also returns how many images had another size, and how many are in colour."""
    shape = (len(files), size[1], size[0], *([3] if mode == "RGB" else []))
    what = f"Images of shape {shape}"
    limits.check_memory(math.prod(shape), what, "Set a smaller --image_size.")
    pixels = np.empty(shape, np.uint8)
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
            pixels[index] = np.asarray(image.convert(mode).resize(size))
    return pixels, resized, coloured


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    too_large = errors.Error(
        f"{path} has more pixels than the limit of {limits.IMAGE_FILE_PIXELS:,}. "
        "Shrink it, or cut it into tiles."
    )
    try:
        with Image.open(path) as image:
            if math.prod(image.size) > limits.IMAGE_FILE_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except (errors.Error, MemoryError):
        raise
    except Exception as error:  # Each of Pillow's decoders has its own kinds.
        raise errors.Error(f"{path} is not a readable image: {error}") from None
