"""Finds which kind of data a folder holds, and reads it as its layout says."""

import collections
import dataclasses
import os
import re
import urllib.parse
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from tffrun import errors
from tffrun.records import files, layouts, masks, sheets, split_names
from tffrun.records.formats import file_bytes, file_records, hdf5, idx, leaf
from tffrun.records.formats.file_records import Listing
from tffrun.records.layouts import Levels, Meaning
from tffrun.records.options import WAY_IN, ReadOptions
from tffrun.records.records import listing
from tffrun.records.sheets import Delivery, Sheet

# The names of the files of one kind, by the path of their folder.
_Files = Mapping[Levels, list[str]]
# The files of one split, each with what its path means.
_Split = Mapping[Levels, Meaning]

_KINDS = (
    dict.fromkeys(files.TABLE_SUFFIXES, "tables")
    | dict.fromkeys(file_records.IMAGE_SUFFIXES, "images")
    | dict.fromkeys(hdf5.SUFFIXES, "HDF5 files")
    | {".txt": "texts", ".json": "JSON files"}
)
_TEXTS_AN_IMAGE = 10  # Images may each have a caption, and texts a stray picture.


def deliver(path: Path, options: ReadOptions) -> Sequence[Delivery]:
    """Returns the training records of a file or a folder, and any held-out ones."""
    if path.is_dir():
        return _Folder(path, options).deliver()
    return files.deliver(path, options)


class _Folder:
    def __init__(self, root: Path, options: ReadOptions) -> None:
        self._root, self._options = root, options
        self._all = _without(dict(layouts.walk(root)), root, options.held_out_path)
        self._kinds: dict[str, dict[Levels, list[str]]] = collections.defaultdict(dict)
        for levels, names in self._all.items():
            for name in names:
                suffix = os.path.splitext(name.lower().removesuffix(".gz"))[1]
                self._kinds[_KINDS.get(suffix, "")].setdefault(levels, []).append(name)

    def deliver(self) -> Sequence[Delivery]:
        if found := [self._root / n for n in self._all[()] if idx.NAME.fullmatch(n)]:
            return idx.deliver(found, self._options)
        counts = collections.Counter(
            {k: sum(map(len, found.values())) for k, found in self._kinds.items()}
        )
        counts["images"] *= _TEXTS_AN_IMAGE
        if counts["tables"] and self._is_of_tables(counts):
            return list(map(self._tables, self._splits_of_many("tables")))
        if counts["images"] > counts["texts"]:
            return file_records.deliver_images(self._images(), self._options)
        if counts["HDF5 files"]:
            return self._hdf5()
        if counts["JSON files"] >= max(counts["texts"], 1):
            splits = self._splits_of_many("JSON files")
            return [leaf.deliver(list(split), self._options) for split in splits]
        if counts["texts"]:
            return file_records.deliver_texts(self._texts(), self._options)
        for levels, names in self._kinds[""].items():
            files.refuse_by_name(self._root.joinpath(*levels, names[0]))
        raise errors.Error(
            f"{self._root} holds no tables, images, texts, IDX files or LEAF's JSON "
            f"files. {WAY_IN}"
        )

    def _is_of_tables(self, counts: Mapping[str, int]) -> bool:
        """A table of metadata may lie beside images, and a note beside anything."""
        if not (at_top := len(self._kinds["tables"].get((), ()))):
            return counts["tables"] >= max(counts["images"], counts["texts"])
        subfolders = sum(len(levels) == 1 for levels in self._all)
        images_at_top = len(self._kinds["images"].get((), ()))
        return subfolders <= at_top and images_at_top <= _TEXTS_AN_IMAGE * at_top

    def _tables(self, split: Mapping[Path, Meaning]) -> Sheet:
        """Puts one split's tables end to end. They are clients only if all are."""
        by_name: dict[Path, Path] = {}
        for path, meaning in split.items():
            name = file_bytes.unpacked(path).with_suffix("")
            if by_name.setdefault(name, path) != path and meaning.client:
                raise errors.Error(
                    f"{by_name[name]} and {path} would both be client "
                    f"{meaning.client!r}."
                )
        if not all(meaning.client for meaning in split.values()):
            split = {p: dataclasses.replace(m, client=None) for p, m in split.items()}
        parts = [self._table(path, meaning) for path, meaning in split.items()]
        return sheets.joined(parts, self._root) if parts[1:] else parts[0]

    def _table(self, path: Path, meaning: Meaning) -> Sheet:
        """A class's folder gives a column, and so does one of Hive's: `site=north`."""
        sheet = files.table(path, self._options)
        cells = {"label": meaning.label} if meaning.label else {}
        for level in path.relative_to(self._root).parts[:-1]:
            key, _, cell = map(urllib.parse.unquote, level.partition("="))
            if cell:
                cells[key] = "" if cell == "__HIVE_DEFAULT_PARTITION__" else cell
        names = self._options.named(cells, path)
        for name, cell in zip(names, cells.values(), strict=True):
            column = pa.chunked_array([pa.repeat(cell, sheet.count)])
            sheet.columns.setdefault(name, column)
        return sheet.owned_by(meaning.client) if meaning.client else sheet

    def _hdf5(self) -> list[Delivery]:
        splits = self._splits_of_many("HDF5 files")
        if len(largest := max(splits, key=len)) > 1:
            first, second, *_ = largest
            raise errors.Error(
                f"{first} and {second} are not a pair to train and to test on. Name "
                "one file."
            )
        return [hdf5.deliver(min(split), self._options) for split in splits]

    def _splits_of_many(self, kind: str) -> list[dict[Path, Meaning]]:
        """Returns each split's files, where each file holds many records."""
        paths = {}
        for levels, names in self._kinds[kind].items():
            plain = [level for level in levels if "=" not in level]
            for name in names:
                if name[-3:].lower() != ".gz" or name[:-3] not in names:
                    # The files in one of Hive's folders are only pieces.
                    own = _stem(name, names) if plain == [*levels] else "part-00000"
                    paths[*levels, name] = (*plain, own)
        options = self._options
        if kind != "tables":  # They say themselves who their clients are.
            options = dataclasses.replace(
                options, layout=None, finds_layout=True, client_column="id"
            )
        meanings = layouts.settle(
            self._root, [*paths.values()], options, of_clients=True
        )
        found = {path: meanings[own] for path, own in paths.items() if own in meanings}
        return [
            {self._root.joinpath(*path): meaning for path, meaning in split.items()}
            for split in self._by_split(found, kind)
        ]

    def _texts(self) -> list[Listing]:
        """Texts that lie in no folder by class are each a client."""
        splits = self._splits_of_records(self._kinds["texts"], "texts")
        found = list(map(self._listing, splits))
        for at, each in enumerate(found):
            if each.labels is None:
                owners = np.array([Path(name).stem for name in each.names], object)
                found[at] = dataclasses.replace(each, owners=owners)
        return found

    def _images(self) -> list[Listing]:
        found, options = self._kinds["images"], self._options
        paired = masks.find(self._root, found) if options.finds_layout else {}
        aside = {mask for each in paired.values() for mask in each}
        images = {
            levels: kept
            for levels, names in found.items()
            if (kept := [name for name in names if (*levels, name) not in aside])
        }
        splits = self._splits_of_records(images, "images", aside)
        classes = sorted({meaning.label or "" for meaning in splits[0].values()})
        # A run on masks has a label for each pixel, and one on classes has not.
        label = options.schema.get(options.renamed("label"))
        has_masks = bool(label.shape) if label else len(classes) == 1
        if paired and not (has_masks or label or options.layout):
            path, meaning = next(iter(splits[0].items()))
            roles = layouts.roles_in(path[:-1], meaning)
            named = listing(classes, 4)
            raise layouts.ambiguous(
                self._root,
                {
                    roles: f"the classes {named}, without the masks.",
                    roles.replace("client", "*").replace("class", "client"): (
                        f"the clients {named}, with the masks as labels."
                    ),
                },
            )
        if not (paired and has_masks):
            return list(map(self._listing, splits))
        return [
            dataclasses.replace(
                self._listing(split), labels=None, masks=self._masks(split, paired)
            )
            for split in splits
        ]

    def _splits_of_records(
        self, found: _Files, kind: str, aside: Iterable[Levels] = ()
    ) -> list[_Split]:
        """Returns each split's files in order, where each file is one record."""
        if 2 * len(found.get((), ())) > sum(map(len, found.values())):
            found = {(): found[()]}
        folders = layouts.settle(self._root, [*found], self._options, of_clients=False)
        paths = sorted((*levels, name) for levels in folders for name in found[levels])
        return self._by_split({path: folders[path[:-1]] for path in paths}, kind, aside)

    def _by_split(
        self, found: Mapping[Levels, Meaning], kind: str, aside: Iterable[Levels] = ()
    ) -> list[_Split]:
        """Also says which files are neither `found` nor set `aside` as masks."""
        splits = {meaning.split for meaning in found.values()}
        used = split_names.used(splits, self._options, self._root)
        every = {(*at, name) for at, names in self._all.items() for name in names}
        if others := every.difference(found, aside):
            example = self._root.joinpath(*min(others))
            said = f"Left out {len(others)} files that are not among the {kind}"
            self._options.notes.say("others", self._root, f"{said}, such as {example}.")
        return [{p: m for p, m in found.items() if m.split == split} for split in used]

    def _listing(self, split: _Split) -> Listing:
        labels = [os.fsencode(meaning.label or "") for meaning in split.values()]
        owners = [meaning.client for meaning in split.values()]
        return Listing(
            self._root,
            np.array(list(map("/".join, split)), object),
            np.array(labels, object) if any(labels) else None,
            np.array(owners, object) if all(owners) else None,
        )

    def _masks(
        self, images: Collection[Levels], paired: Mapping[Levels, list[Levels]]
    ) -> np.ndarray | None:
        """Returns each image's mask. A split may have none at all."""
        if paired.keys().isdisjoint(images):
            return None
        for image in images:
            if (count := len(paired.get(image, ()))) != 1:
                what = f"{count} masks" if count else "no mask"
                path = self._root.joinpath(*image)
                raise errors.Error(f"{path} has {what} of the same name.")
        return np.array(["/".join(paired[image][0]) for image in images], object)


def _without(found: _Files, root: Path, held_out: Path | None) -> _Files:
    """Leaves out the file or folder of --eval_data, if it lies inside."""
    if held_out is None or root.resolve() not in held_out.parents:
        return found
    inside = held_out.relative_to(root.resolve()).parts
    return {
        levels: [name for name in names if (*levels, name) != inside]
        for levels, names in found.items()
        if levels[: len(inside)] != inside
    }


def _stem(name: str, beside: Collection[str]) -> str:
    """Keeps a suffix that names a split. Beside `adult.test`, `adult.data` does."""
    stem, suffix = os.path.splitext(re.sub(r"(?i)\.gz$", "", name))
    if suffix == ".data" and f"{stem}.test" in beside:
        suffix = ".train"
    return stem + suffix if suffix in (".train", ".test") else stem
