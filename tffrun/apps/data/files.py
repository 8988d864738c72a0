"""Picks the reader for a file or a folder."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from tffrun import errors
from tffrun.apps.data import (
    array_dates,
    arrays,
    by_client,
    folders,
    hdf5,
    images,
    large_npz,
    large_parquet,
    leaf,
    sheets,
    sqlite,
    streaming,
    tables,
    texts,
)
from tffrun.apps.data.records import WAY_IN, ReadOptions, Records, Source
from tffrun.apps.data.stored import StoredSource

_log = logging.getLogger(__name__)

_TEXTS_AN_IMAGE = 10  # Images may each have a caption, and texts a stray picture.


def read(path: Path, options: ReadOptions) -> Source:
    """Reads a file or a folder of any format that docs/data.md lists."""
    with _explained(path):
        source = _read(path, options, None, None)
    assert isinstance(source, Source)
    return source


def read_or_leave(
    path: Path, options: ReadOptions, most_bytes: int, *, by_client: bool
) -> Source | StoredSource:
    """Leaves data of over `most_bytes` in its files, where their format allows.

    Args:
        by_client: Whether the records that will be read together are those of the
            data's own clients, and not any others.
    """
    with _explained(path):
        return _read(path, options, most_bytes, most_bytes if by_client else None)


def chunks(path: Path, options: ReadOptions) -> Iterator[Records]:
    """All records in their order, those of a test split last.

    One table comes in pieces of bounded size. Other data comes a split at a time.
    """
    with _explained(path):
        if sheets.is_table(path) and not path.is_dir():
            path.stat()
            yield from streaming.read(path, options)
        else:
            source = read(path, options)
            yield from filter(None, (source.train, source.test))


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise errors.Error(
            f"Cannot read {error.filename or path}: {error.strerror or error}."
        ) from None
    except MemoryError:
        raise errors.Error(f"{path} does not fit in the memory that is free.") from None


def _read(
    path: Path, options: ReadOptions, most: int | None, most_by_client: int | None
) -> Source | StoredSource:
    """Takes the bytes above which records, and whole clients, stay in their files."""
    if path.is_dir():
        return _read_folder(path, options, most, most_by_client)
    path.stat()
    suffix = path.suffix.lower()
    stored = None
    if suffix == ".npz" and most is not None:
        stored = large_npz.leave(path, options, most)
    elif sheets.is_parquet(path) and most_by_client is not None:
        stored = large_parquet.leave(path, options, most_by_client)
    if stored:
        return array_dates.in_stored(stored, options, path)
    if suffix == ".npz":
        return array_dates.in_source(arrays.read_npz(path, options), options, path)
    if sheets.is_table(path):
        return Source(tables.read(path, options))
    if leaf.is_json(path):
        return leaf.read([[path]], options)
    if suffix in hdf5.SUFFIXES:
        return by_client.read([hdf5.split(path, options)], options, most_by_client)
    if suffix in sqlite.SUFFIXES:
        return by_client.read(sqlite.splits(path, options), options, most_by_client)
    if arrays.is_idx(path):
        raise errors.Error(f"IDX files come in pairs. Name their folder, {path.parent}")
    raise errors.Error(
        f"{path} is of no known format. Use .csv, .tsv, .csv.gz, .parquet, .npz, "
        f"LEAF's .json, TFF's .h5 or .sqlite, or a folder. {WAY_IN}"
    )


def _read_folder(
    folder: Path, options: ReadOptions, most: int | None, most_by_client: int | None
) -> Source | StoredSource:
    entries = folders.entries(folder)
    files = [path for path in entries if not path.is_dir()]
    if idx := [path for path in files if arrays.is_idx(path)]:
        return arrays.read_idx(idx, options)
    if options.image_shape:
        loose = folders.unlabelled(folder)
        if loose.count(images.SUFFIXES) > len(entries) / 2:
            if others := folders.subfolders(folder):
                _warn_of_others([*files, *others], files, "files")
            return images.read([loose], options, None)
    clients = _tables(files, options)
    if clients and len(entries) - len(files) <= len(clients):
        _warn_of_others(entries, clients, "tables")
        return Source(tables.read_clients(clients, options))

    classes = folders.by_class(folder)
    roots = [listing.root for listing in classes]
    text_count = classes[0].count(texts.SUFFIXES)
    if classes[0].count(images.SUFFIXES) * _TEXTS_AN_IMAGE > text_count:
        folders.warn_of_unused(folder, roots)
        return images.read(classes, options, most)
    if text_count > sum(map(texts.is_txt, files)) and (
        roots != [folder] or not folders.has_only_splits(folder)
    ):
        folders.warn_of_unused(folder, roots)
        return texts.read_classes(classes, options)
    if pair := _hdf5_pair(files):
        splits = [hdf5.split(path, options) for path in pair]
        return by_client.read(splits, options, most_by_client)
    # A note may lie beside JSON files, and a file of metadata beside texts.
    is_texts = sum(map(texts.is_txt, files)) > sum(map(leaf.is_json, files)) > 0
    if not is_texts and (found := _by_split(folder, leaf.is_json, "JSON files")):
        return leaf.read(found, options)
    if found := _by_split(folder, texts.is_txt, "texts"):
        return texts.read_clients(found, options)
    raise errors.Error(
        f"{folder} holds no tables, texts, IDX files or LEAF's JSON files, and no "
        f"folders of images or texts by class. {WAY_IN}"
    )


def _tables(files: list[Path], options: ReadOptions) -> list[Path]:
    # In a folder, a .txt file is more often a note or a text than a table.
    found = [p for p in files if sheets.is_table(p)]
    found = [p for p in found if not texts.is_txt(sheets.unpacked(p))]
    plain = {path for path in found if sheets.unpacked(path) == path}
    if options.predates_format_3:
        return sorted(plain)
    return [
        path for path in found if path in plain or sheets.unpacked(path) not in plain
    ]


def _hdf5_pair(files: list[Path]) -> list[Path]:
    """One file, or those named like NAME_train.h5 and NAME_test.h5."""
    found = [path for path in files if path.suffix.lower() in hdf5.SUFFIXES]
    if len(found) < 2:
        return found
    train = [path for path in found if "train" in path.name]
    if len(train) != 1:
        raise errors.Error(
            f"{found[0]} and {found[1]} are not a pair to train and to test on. Name "
            "one file."
        )
    test = train[0].with_name(re.sub("train(?!.*train)", "test", train[0].name))
    pair = [path for path in (*train, test) if path in found]
    _warn_of_others(found, pair, "of this pair")
    return pair


def _by_split(
    folder: Path, fits: Callable[[Path], bool], what: str
) -> list[list[Path]]:
    """The fitting files in train/ and test/, or else those in the folder itself."""
    for roots in folders.splits(folder), [folder]:
        listed = list(map(folders.entries, roots))
        found = [[p for p in each if fits(p) and not p.is_dir()] for each in listed]
        if found and found[0]:
            folders.warn_of_unused(folder, roots)
            for root, entries, used in zip(roots, listed, found, strict=True):
                if not used:
                    raise errors.Error(f"{root} holds no {what}.")
                _warn_of_others(entries, used, what)
            return found
    return []


def _warn_of_others(entries: list[Path], used: list[Path], what: str) -> None:
    if others := sorted(set(entries) - set(used)):
        _log.warning(
            "Left out %d entries that are not %s, such as %s.",
            len(others),
            what,
            others[0],
        )
