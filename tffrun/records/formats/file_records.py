"""Reads images and texts, of which each file is one record."""

import dataclasses
import math
import os
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from tffrun import errors
from tffrun.records import cells, limits
from tffrun.records.formats import file_bytes, pixels
from tffrun.records.options import ReadOptions
from tffrun.records.sheets import ByRow, Delivery, Sheet

IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif",
                  ".tiff", ".webp")  # fmt: skip

_LOOKED_AT = 1000  # For the form of a large folder's images.
_BYTES_A_FILE = 2048  # Opening a file takes about as long as decoding this much.


@dataclasses.dataclass(frozen=True)
class Listing:
    """The files of one split. Each array has an object for each file.

    Attributes:
        names: Their paths from `root`. So are `masks`, those of the images' masks.
    """

    root: Path
    names: np.ndarray
    labels: np.ndarray | None
    owners: np.ndarray | None
    masks: np.ndarray | None = None

    def paths(self, names: Collection[str]) -> list[str]:
        return [os.path.join(self.root, name) for name in names]

    def sheet(
        self,
        own: dict[str, np.ndarray | None],
        rows: np.ndarray | None,
        options: ReadOptions,
    ) -> Sheet:
        """Returns the columns in `own`, with what the paths of these rows say."""
        taken = slice(None) if rows is None else rows
        names = self.names[taken]
        if self.labels is not None:
            own["label"] = self.labels[taken]
        if "file" in options.written_columns:
            own["file"] = names
        return Sheet(
            dict(zip(options.named(own, self.root), own.values(), strict=True)),
            len(names),
            str(self.root),
            lambda row: os.path.join(self.root, names[row]),
            owners=None if self.owners is None else self.owners[taken],
            is_part=rows is not None,
        )


def deliver_images(splits: Sequence[Listing], options: ReadOptions) -> list[Delivery]:
    """Gives the columns `image` and `label`."""
    paths = [path for split in splits for path in split.paths(split.names)]
    known = options.schema.get(options.renamed("image"))
    if known and len(known.shape) not in (2, 3):
        raise errors.Error(f"{splits[0].root} holds images, not {known}.")
    spread = paths[:: math.ceil(len(paths) / _LOOKED_AT)]
    form = pixels.Form.of(known) if known else pixels.common_form(spread, options)
    each = math.prod(form.shape) * np.dtype(form.dtype).itemsize
    most = options.most_bytes
    is_large = most is not None and len(paths) * max(each, _BYTES_A_FILE) > most
    if not (is_large or known or len(spread) == len(paths)):
        form = pixels.common_form(paths, options)
    shape = known.shape if known else form.shape
    found = [_images(split, form, shape, options) for split in splits]
    return [each if is_large else each.take(None, None) for each in found]


def deliver_texts(splits: Sequence[Listing], options: ReadOptions) -> list[Delivery]:
    """Gives the column `text`, and `label` if the folders are classes."""
    return [s.sheet({"text": _texts(s, options)}, None, options) for s in splits]


def _images(
    split: Listing, form: pixels.Form, shape: tuple[int, ...], options: ReadOptions
) -> ByRow:
    def take(rows: np.ndarray | None, names: Collection[str] | None) -> Sheet:
        taken = slice(None) if rows is None else rows
        own: dict[str, np.ndarray | None] = {"image": None}
        if names is None or options.renamed("image") in names:
            paths = split.paths(split.names[taken])
            size = len(paths) * math.prod(shape) * np.dtype(form.dtype).itemsize
            what = f"{len(paths)} images of shape {shape}"
            limits.check_memory(size, what, "Set a smaller --image_size.")
            own["image"] = images = np.empty((len(paths), *shape), form.dtype)
            for image, path in zip(images, paths, strict=True):
                image[...] = pixels.read(path, form, options).reshape(shape)
        if split.masks is not None:
            own["label"] = None
            if names is None or options.renamed("label") in names:
                paths = split.paths(split.masks[taken])
                own["label"] = np.stack([pixels.read_mask(p, form.size) for p in paths])
        return split.sheet(own, rows, options)

    def checksum() -> object:
        names = [*split.names, *(() if split.masks is None else split.masks)]
        return names, file_bytes.checksum(split.paths(names))

    return ByRow(len(split.names), take, checksum)


def _texts(split: Listing, options: ReadOptions) -> np.ndarray:
    paths = list(map(Path, split.paths(split.names)))
    sizes = [path.stat().st_size for path in paths]
    if max(sizes) > limits.TEXT_FILE_BYTES:
        raise errors.Error(
            f"{paths[sizes.index(max(sizes))]} is larger than the limit of "
            f"{limits.TEXT_FILE_BYTES >> 20:,} MB for one text. Split it."
        )
    limits.check_memory(sum(sizes), f"The texts such as {paths[0]}", "Use fewer.")
    texts = (file_bytes.decode(path, options)[0] for path in paths)
    texts = (text.replace("\r\n", "\n").replace("\r", "\n") for text in texts)
    return np.array([cells.spelled_one_way(text).encode() for text in texts], object)
