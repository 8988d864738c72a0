"""Finds the images that are other images' masks, and so are labels and no records."""

import collections
import os
import re
from collections.abc import Mapping
from pathlib import Path

from tffrun.records import split_names
from tffrun.records.formats import pixels
from tffrun.records.layouts import Levels

_IMAGES = re.compile("image|img", re.IGNORECASE)
_MASKS = re.compile(
    r"mask|label|annotation|segmentation|ground.?truth|(\b|_)gt(\b|_)", re.IGNORECASE
)
_ENDING = re.compile(
    r"[-_. ](mask|seg(mentation)?|label|gt)([-_ ]\d+)?$", re.IGNORECASE
)


def find(root: Path, folders: Mapping[Levels, list[str]]) -> dict[Levels, list[Levels]]:
    """Returns the masks of each image that has any. All paths start below `root`.

    A mask has its image's name. It lies in a folder such as `masks` beside the image's,
    or has an ending such as `_mask`, or both.
    """
    found = collections.defaultdict(list)
    for folder, names in folders.items():
        images = _images_beside(root, folder, folders) or folder
        by_stem = {_stem(name): name for name in folders[images]}
        for name in names:
            image = by_stem.get(_ENDING.sub("", _stem(name)))
            if image and (images, image) != (folder, name):
                found[*images, image].append((*folder, name))
    return dict(found)


def _images_beside(
    root: Path, folder: Levels, folders: Mapping[Levels, list[str]]
) -> Levels | None:
    """Returns the folder of whose images this one has the masks, if it has any."""
    for at in (at for at, name in enumerate(folder) if _MASKS.search(name)):
        stems = {_ENDING.sub("", _stem(name)) for name in folders[folder]}
        example = root.joinpath(*folder, folders[folder][0])
        for other, names in folders.items():
            if (
                len(other) == len(folder)
                and (other[:at], other[at + 1 :]) == (folder[:at], folder[at + 1 :])
                and not _MASKS.search(other[at])
                and split_names.parse(other[at])[0] == split_names.parse(folder[at])[0]
                and 2 * len(stems.intersection(map(_stem, names))) > len(stems)
                # Photographs of faces lie in `mask` and `bare`, with the same numbers.
                and (_IMAGES.search(other[at]) or pixels.has_few_colours(example))
            ):
                return other
    return None


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]
