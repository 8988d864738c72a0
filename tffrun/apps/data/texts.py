"""Reads folders of .txt files, a record a file."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tffrun import errors
from tffrun.apps.data import cells, decoding, folders, limits, tables
from tffrun.apps.data.array_records import from_arrays
from tffrun.apps.data.folders import Listing
from tffrun.apps.data.records import ReadOptions, Records, Source

_log = logging.getLogger(__name__)

SUFFIXES = (".txt",)


def is_txt(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def read_classes(splits: Sequence[Listing], options: ReadOptions) -> Source:
    """Gives the columns `text` and `label`."""

    def read(split: Listing) -> Records:
        texts = _texts([split.root / name for name in split.names])
        columns = {"text": texts, "label": split.labels}
        columns |= folders.as_column(split.names, options)
        return from_arrays(columns, options, split.root)

    return Source(*(read(split.only(SUFFIXES, "texts")) for split in splits))


def read_clients(splits: Sequence[Sequence[Path]], options: ReadOptions) -> Source:
    """Each file is a client with one record, in the column `text`."""

    def read(paths: Sequence[Path]) -> Records:
        columns = {"text": _texts(paths)}
        columns |= folders.as_column([path.name for path in paths], options)
        records = from_arrays(columns, options, paths[0].parent)
        return records.owned_by(np.array(tables.client_ids(paths), object))

    return Source(*map(read, splits))


def _texts(paths: Sequence[Path]) -> np.ndarray:
    sizes = [path.stat().st_size for path in paths]
    if max(sizes) > limits.TEXT_FILE_BYTES:
        raise errors.Error(
            f"{paths[sizes.index(max(sizes))]} is larger than the limit of "
            f"{limits.TEXT_FILE_BYTES >> 20:,} MB for one text. Split it."
        )
    limits.check_memory(sum(sizes), f"The texts such as {paths[0]}", "Use fewer.")
    texts, guessed = [], []
    for path in paths:
        with decoding.opened(path, "a text file") as file:
            texts.append(cells.spelled_one_way(file.read()).encode())
            if file.encoding == decoding.WINDOWS:
                guessed.append(path)
    if guessed:
        _log.warning(
            "Read %d files that are not UTF-8 as Windows-1252, such as %s.",
            len(guessed),
            guessed[0],
        )
    return np.array(texts, object)
