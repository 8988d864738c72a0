"""Finds which kind of data a folder holds, and reads it as its layout says."""

import collections
import dataclasses
import os
import re
import urllib.parse
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from tffrun import errors
from tffrun.records import files, layouts, sheets, split_names
from tffrun.records.formats import file_bytes, file_records, hdf5, idx, leaf
from tffrun.records.formats.file_records import Listing
from tffrun.records.layouts import Levels, Meaning
from tffrun.records.options import WAY_IN, ReadOptions
from tffrun.records.sheets import Delivery, Sheet

# The names of the files of one kind, by the path of their folder.
_Files = Mapping[Levels, list[str]]

_KINDS = (
    dict.fromkeys(files.TABLE_SUFFIXES, "tables")
    | dict.fromkeys(file_records.IMAGE_SUFFIXES, "images")
    | dict.fromkeys(hdf5.SUFFIXES, "HDF5 files")
    | {".txt": "texts", ".json": "JSON files"}
)
_TEXTS_AN_IMAGE = 10  # Images may each have a caption, and texts a stray picture.
_IMAGES = re.compile(r"(images?|imgs?)(tr)?", re.IGNORECASE)
_MASKS = re.compile(
    r"(masks?|labels?|annotations?|segmentations?|gt)(tr)?", re.IGNORECASE
)
_MASK_ENDING = re.compile(r"[-_. ](mask|seg(mentation)?|label|gt)$", re.IGNORECASE)


def deliver(path: Path, options: ReadOptions) -> Sequence[Delivery]:
    """Returns the training records of a file or a folder, and any held-out ones."""
    if not path.is_dir():
        return files.deliver(path, options)
    folder = _Folder(path, options)
    if found := [path / n for n in folder.all[()] if idx.NAME.fullmatch(n)]:
        return idx.deliver(found, options)
    return folder.deliver()


class _Folder:
    def __init__(self, root: Path, options: ReadOptions) -> None:
        self._root, self._options = root, options
        self.all = dict(layouts.walk(root))
        self._kinds: dict[str, dict[Levels, list[str]]] = collections.defaultdict(dict)
        for levels, names in self.all.items():
            for name in names:
                suffix = os.path.splitext(name.lower().removesuffix(".gz"))[1]
                self._kinds[_KINDS.get(suffix, "")].setdefault(levels, []).append(name)

    def deliver(self) -> Sequence[Delivery]:
        counts = collections.Counter(
            {k: sum(map(len, found.values())) for k, found in self._kinds.items()}
        )
        # A table of metadata may lie beside images, and a note beside anything.
        counts["images"] *= _TEXTS_AN_IMAGE
        at_top = len(self._kinds["tables"].get((), ()))
        if (
            counts["tables"]
            and (
                at_top >= sum(len(levels) == 1 for levels in self.all)
                if at_top
                else counts["tables"] >= max(counts["images"], counts["texts"])
            )
            and not self._kinds["images"].get((), ())[_TEXTS_AN_IMAGE * at_top :]
        ):
            return self._tables()
        if counts["images"] > counts["texts"]:
            return file_records.deliver_images(self._images(), self._options)
        if counts["HDF5 files"]:
            return self._hdf5()
        if counts["JSON files"] >= max(counts["texts"], 1):
            splits = self._by_split(self._many("JSON files"), "JSON files")
            return [leaf.deliver(list(split), self._options) for split in splits]
        if counts["texts"]:
            return file_records.deliver_texts(self._texts(), self._options)
        for levels, names in self._kinds[""].items():
            files.refuse_by_name(self._root.joinpath(*levels, names[0]))
        raise errors.Error(
            f"{self._root} holds no tables, images, texts, IDX files or LEAF's JSON "
            f"files. {WAY_IN}"
        )

    def _tables(self) -> list[Sheet]:
        found = []
        for split in self._by_split(self._many("tables"), "tables"):
            by_name: dict[Path, Path] = {}
            for path in split:
                name = file_bytes.unpacked(path).with_suffix("")
                if by_name.setdefault(name, path) != path and split[path].client:
                    raise errors.Error(
                        f"{by_name[name]} and {path} would both be client "
                        f"{split[path].client!r}."
                    )
            if not all(meaning.client for meaning in split.values()):
                split = {
                    p: dataclasses.replace(m, client=None) for p, m in split.items()
                }
            parts = [self._table(path, meaning) for path, meaning in split.items()]
            found.append(sheets.joined(parts, self._root) if parts[1:] else parts[0])
        return found

    def _table(self, path: Path, meaning: Meaning) -> Sheet:
        """A class's folder gives a column, and so does one of Hive's: `site=north`."""
        sheet = files.table(path, self._options)
        cells = {"label": meaning.label} if meaning.label else {}
        for level in path.relative_to(self._root).parts[:-1]:
            key, _, cell = map(urllib.parse.unquote, level.partition("="))
            if cell:
                cells[key] = "" if cell == "__HIVE_DEFAULT_PARTITION__" else cell
        for name, cell in zip(
            self._options.named(cells, path), cells.values(), strict=True
        ):
            sheet.columns.setdefault(
                name, pa.chunked_array([pa.repeat(cell, sheet.count)])
            )
        return sheet.owned_by(meaning.client) if meaning.client else sheet

    def _hdf5(self) -> list[Delivery]:
        splits = self._by_split(self._many("HDF5 files"), "HDF5 files")
        for first, second, *_ in (split for split in splits if len(split) > 1):
            raise errors.Error(
                f"{first} and {second} are not a pair to train and to test on. Name "
                "one file."
            )
        return [hdf5.deliver(min(split), self._options) for split in splits]

    def _many(self, kind: str) -> dict[Path, Meaning]:
        """Returns what the path means of each file that holds many records."""
        paths = {}
        for levels, names in self._kinds[kind].items():
            plain = [level for level in levels if "=" not in level]
            for name in names:
                if name[-3:].lower() == ".gz" and name[:-3] in names:
                    continue
                stem, suffix = os.path.splitext(re.sub(r"(?i)\.gz$", "", name))
                stem += suffix if suffix in (".train", ".test") else ""
                stem += (
                    ".train" if suffix == ".data" and f"{stem}.test" in names else ""
                )
                # The files in one of Hive's folders are only pieces.
                own = stem if len(plain) == len(levels) else "part-00000"
                paths[self._root.joinpath(*levels, name)] = (*plain, own)
        options = self._options
        if kind != "tables":  # They say themselves who their clients are.
            options = dataclasses.replace(
                options, layout=None, finds_layout=True, client_column="id"
            )
        meanings = layouts.settle(
            self._root, [*paths.values()], options, of_clients=True
        )
        return {path: meanings[own] for path, own in paths.items() if own in meanings}

    def _by_split(
        self, found: Mapping[Path, Meaning], kind: str
    ) -> list[dict[Path, Meaning]]:
        used = self._used_splits(found.values())
        taken = collections.defaultdict(list)
        for path in found:
            taken[path.relative_to(self._root).parts[:-1]].append(path.name)
        self._say_others(taken, kind)
        return [{p: m for p, m in found.items() if m.split == split} for split in used]

    def _texts(self) -> list[Listing]:
        """Texts that lie in no folder by class are each a client."""
        return [
            split
            if split.labels is not None
            else dataclasses.replace(
                split,
                owners=np.array([Path(name).stem for name in split.names], object),
            )
            for split in self._listings(self._kinds["texts"], "texts", {})
        ]

    def _images(self) -> list[Listing]:
        found, masks = dict(self._kinds["images"]), {}
        for levels in list(found):
            for at in (n for n, level in enumerate(levels) if _MASKS.fullmatch(level)):
                beside = [
                    other
                    for other in found
                    if (other[:at], other[at + 1 :]) == (levels[:at], levels[at + 1 :])
                    and other[at:]
                    and _IMAGES.fullmatch(other[at])
                ]
                if beside and self._options.finds_layout and levels in found:
                    masks[beside[0]] = levels, found.pop(levels)
        return self._listings(found, "images", masks)

    def _listings(
        self, found: _Files, kind: str, masks: Mapping[Levels, tuple[Levels, list[str]]]
    ) -> list[Listing]:
        if 2 * len(found.get((), ())) > sum(map(len, found.values())):
            found = {(): found[()]}
        meanings = layouts.settle(
            self._root, list(found), self._options, of_clients=False
        )
        taken = {levels: found[levels] for levels in meanings} | dict(masks.values())
        self._say_others(taken, kind)
        listings = []
        for split in self._used_splits(meanings.values()):
            rows = sorted(
                ((*levels, name), meaning)
                for levels, meaning in meanings.items()
                if meaning.split == split
                for name in found[levels]
            )
            names = np.array(["/".join(path) for path, _ in rows], object)
            labels = [meaning.label for _, meaning in rows]
            owners = [meaning.client for _, meaning in rows]
            paired = (
                self._masks_of([path for path, _ in rows], masks) if masks else None
            )
            if paired is not None:  # Its folders are then clients, and no classes.
                others = {
                    label for label in labels if not _IMAGES.fullmatch(label or "")
                }
                owners, labels = (
                    (labels if len(others) > 1 and not any(owners) else owners),
                    [],
                )
            listings.append(
                Listing(
                    self._root,
                    names,
                    np.array([os.fsencode(each or "") for each in labels], object)
                    if any(labels)
                    else None,
                    np.array(owners, object) if all(owners) else None,
                    paired,
                )
            )
        return listings

    def _masks_of(
        self, images: list[Levels], masks: Mapping[Levels, tuple[Levels, list[str]]]
    ) -> np.ndarray | None:
        """Returns each image's mask, which has its name. A split may have none at all."""
        by_image = {
            (*levels, _MASK_ENDING.sub("", Path(name).stem)): "/".join([*own, name])
            for levels, (own, names) in masks.items()
            for name in names
        }
        paired = [by_image.get((*path[:-1], Path(path[-1]).stem)) for path in images]
        if not any(path[:-1] in masks for path in images):
            return None
        if None in paired:
            alone = self._root.joinpath(*images[paired.index(None)])
            raise errors.Error(f"{alone} has no mask of the same name.")
        return np.array(paired, object)

    def _used_splits(self, meanings: Iterable[Meaning]) -> list[str]:
        splits = {meaning.split for meaning in meanings}
        return split_names.used(splits, self._options, self._root)

    def _say_others(self, taken: _Files, kind: str) -> None:
        others = [
            (*levels, name)
            for levels, names in self.all.items()
            for name in set(names).difference(taken.get(levels, ()))
        ]
        if others:
            example = self._root.joinpath(*min(others))
            said = f"Left out {len(others)} files that are not among the {kind}"
            self._options.notes.say("others", self._root, f"{said}, such as {example}.")
