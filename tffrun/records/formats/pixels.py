"""Decodes image files into one form, which loses nothing or says what it loses."""

import collections
import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence

from tffrun import errors
from tffrun.records import limits
from tffrun.records.options import Column, ReadOptions

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # By their number of channels.
_FEW_COLOURS = 64
_LEAST_TRANSPARENT = 0.1  # The share of the images from which alpha is a channel.
# Pillow keeps only the upper byte of 16-bit colour, and can be given the other order.
_DEEP_COLOUR = re.compile("(RGBA?;16)([BLN])")


@dataclasses.dataclass(frozen=True)
class Form:
    """What every image is brought to. The pages of a TIFF are channels too."""

    size: tuple[int, int]
    channels: int
    dtype: str

    @classmethod
    def of(cls, column: Column) -> "Form":
        height, width, channels = (*column.shape, 1)[:3]
        return cls((width, height), channels, column.dtype or "uint8")

    @property
    def shape(self) -> tuple[int, ...]:
        plane = self.size[::-1]
        return (*plane, self.channels) if self.channels > 1 else plane


def common_form(paths: Sequence[str], options: ReadOptions) -> Form:
    """Returns the commonest size, with the colours and the depth that any image has."""
    side = options.image_size
    if side and side > limits.IMAGE_SIDE:
        raise errors.Error(
            f"--image_size={side} is over the limit of {limits.IMAGE_SIDE}."
        )
    sizes: collections.Counter[tuple[int, int]] = collections.Counter()
    pages: dict[int, str] = {}
    dtypes, colours, transparent = set(), 1, 0
    for path in paths:
        with _opened(path) as image:
            dtypes.add(_dtype(image))
            pages.setdefault(_pages(image), path)
            colours = max(colours, _colours(image))
            on_its_side = image.getexif().get(ExifTags.Base.Orientation, 1) > 4
            sizes[image.size[::-1] if on_its_side else image.size] += 1
            transparent += _is_transparent(image)
    width, height = (side, side) if side else sizes.most_common(1)[0][0]
    if width * height > limits.IMAGE_SIDE**2:
        raise errors.Error(
            f"Most images, such as those beside {paths[0]}, have {width}x{height} "
            f"pixels, and the limit is {limits.IMAGE_SIDE**2:,}. Set --image_size."
        )
    if not options.keeps_pixels:
        return Form((width, height), colours, "uint8")
    if len(pages) > 1:
        (few, one), (many, other) = sorted(pages.items())[:2]
        raise errors.Error(
            f"{other} has {many} pages, and {one} has {few}. Pages become channels, so "
            "every image needs as many."
        )
    has_alpha = transparent >= _LEAST_TRANSPARENT * len(paths) and max(pages) == 1
    channels = (colours + has_alpha) * max(pages)
    return Form((width, height), channels, np.result_type(*dtypes).name)


def read(path: str, form: Form, options: ReadOptions) -> np.ndarray:
    """Returns an array of shape (height, width, channels)."""

    def say(topic: str, change: str) -> None:
        options.notes.say(topic, None, f"Some images, such as {path}, {change}.")

    with _opened(path) as image:
        pages, dtype = _pages(image), _dtype(image)
        if form.channels % pages or form.channels // pages not in _MODES:
            if form.channels not in _MODES:
                raise errors.Error(
                    f"{path} has {pages} pages, but the other images have "
                    f"{form.channels} channels."
                )
            pages = 1
        if getattr(image, "n_frames", 1) > pages:
            say("pages", "have several pages or frames, and only the first is used")
        mode = _MODES[form.channels // pages]
        if _colours(image) > 1 and mode.startswith("L"):
            say("colour", "are in colour, and are made grey like the training images")
        if _colours(image) == 1 and mode.startswith("RGB"):
            say("grey", "are grey, and get three equal channels like those in colour")
        if dtype != "uint8" and form.dtype == "uint8":
            say("depth", "have over 8 bits a value, and keep only the upper 8")
        if dtype == "uint8" and form.dtype == "uint16":
            say("depth", "have 8 bits a value, and are scaled to the others' 16")
        used = itertools.islice(ImageSequence.Iterator(image), pages)
        layers = [_values(page, path, mode, form.dtype) for page in used]
        if not mode.endswith("A") and _is_transparent(image):
            say("alpha", "have an alpha channel, which is left out")
    values = np.dstack(layers)
    if values.shape[1::-1] == form.size:
        return values
    say("size", "have another size, and are resized to {}x{}".format(*form.size))
    planes = (
        Image.fromarray(plane if form.dtype == "uint8" else plane.astype("f4"))
        for plane in np.moveaxis(values, -1, 0)
    )
    values = np.dstack([np.asarray(plane.resize(form.size)) for plane in planes])
    return values.round().clip(0, 65535) if form.dtype == "uint16" else values


def read_mask(path: str, size: tuple[int, int]) -> np.ndarray:
    """Returns each pixel's class: its grey value, or its colour as 0x1RRGGBB."""
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored).resize(size, Image.Resampling.NEAREST)
        if stored.format == "JPEG":
            return _black_and_white(np.asarray(image.convert("L"), np.int32), path)
        if len(image.getbands()) == 1:
            return np.asarray(image).astype(np.int32)
        colours = np.asarray(image.convert("RGB"), np.int32)
    red, green, blue = np.moveaxis(colours, -1, 0)
    is_grey = (red == green) & (green == blue)
    return np.where(is_grey, red, 1 << 24 | red << 16 | green << 8 | blue)


def has_few_colours(path: object) -> bool:
    with _opened(str(path)) as image:
        return image.convert("RGB").getcolors(_FEW_COLOURS) is not None


def _black_and_white(grey: np.ndarray, path: str) -> np.ndarray:
    """Undoes what JPEG does to a mask's edges, which works for two classes."""
    mask = np.where(grey > 127, 255, 0).astype(np.int32)
    if np.mean(np.abs(grey - mask) > 40) > 0.05 or (grey.any() and not mask.any()):
        raise errors.Error(
            f"{path} is a mask in JPEG, which blurs its classes. Save the masks as "
            "PNG, or in black and white."
        )
    return mask


def _values(page: Image.Image, path: str, mode: str, dtype: str) -> np.ndarray:
    own, is_deep_colour = _dtype(page), _DEEP_COLOUR.search(_raw_mode(page))
    turned = ImageOps.exif_transpose(page)
    if own == "uint8" or is_deep_colour:
        values = np.asarray(turned.convert(mode)).astype(dtype)
        if dtype == "uint16" and own == "uint8":
            return values * 257
        if is_deep_colour and dtype != "uint8":
            lower = _lower_bytes(path, page.tell())
            return values * 256 + np.asarray(lower.convert(mode))
        return values
    grey = np.asarray(turned)
    if dtype == "uint8":
        grey = np.clip(grey // 256, 0, 255)
    opaque = np.full_like(grey, 255 if dtype == "uint8" else 65535)
    return np.dstack([opaque if band == "A" else grey for band in mode]).astype(dtype)


def _lower_bytes(path: str, page: int) -> Image.Image:
    """Decodes a page of 16-bit colour with its bytes in the other order."""

    def swapped(args: Any) -> Any:
        """Takes a decoder's raw mode, or a tuple that starts with it."""
        if not isinstance(args, str):
            return (swapped(args[0]), *args[1:])
        return _DEEP_COLOUR.sub(lambda m: m[1] + ("L" if m[2] == "B" else "B"), args)

    with Image.open(path) as image:
        image.seek(page)
        image.tile = [tile._replace(args=swapped(tile.args)) for tile in image.tile]
        return ImageOps.exif_transpose(image)


def _raw_mode(image: Any) -> str:
    """Returns how the file stores a pixel, which Pillow forgets once it decodes it."""
    return str(image.tile[0].args) if image.tile else ""


def _dtype(image: Image.Image) -> str:
    if image.mode.startswith("I;16") or _DEEP_COLOUR.search(_raw_mode(image)):
        return "uint16"
    return "float32" if image.mode in ("I", "F") else "uint8"


def _colours(image: Image.Image) -> int:
    return 1 if Image.getmodebase(image.mode) == "L" else 3


def _pages(image: Image.Image) -> int:
    return getattr(image, "n_frames", 1) if image.format == "TIFF" else 1


def _is_transparent(image: Image.Image) -> bool:
    if not image.has_transparency_data:
        return False
    return bool(np.asarray(image.convert("RGBA").getchannel("A")).min() < 255)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            if math.prod(image.size) > limits.IMAGE_FILE_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise errors.Error(
            f"{path} has more pixels than the limit of {limits.IMAGE_FILE_PIXELS:,}. "
            "Shrink it, or cut it into tiles."
        ) from None
    except (errors.Error, MemoryError):
        raise
    except Exception as error:  # Each of Pillow's decoders has its own kinds.
        raise errors.Error(f"{path} is not a readable image: {error}") from None
