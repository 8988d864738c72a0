"""Picks the reader for a file or a folder."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from tffrun import errors
from tffrun.apps.data import arrays, images, large_npz, large_parquet, sheets, tables
from tffrun.apps.data.records import ReadOptions, Source
from tffrun.apps.data.stored import StoredSource

_log = logging.getLogger(__name__)


def read(path: Path, options: ReadOptions) -> Source:
    """Reads a table, an .npz, or a folder of tables, of IDX files or of images."""
    with _explained(path):
        if path.is_dir():
            return _read_folder(path, options) or images.read(path, options)
        path.stat()
        if path.suffix.lower() == ".npz":
            return arrays.read_npz(path, options)
        if path.suffix.lower() in sheets.SUFFIXES:
            return Source(tables.read(path, options))
    if arrays.is_idx(path):
        raise errors.Error(f"IDX files come in pairs. Name their folder, {path.parent}")
    raise errors.Error(
        f"{path} is of no known format. Use .csv, .tsv, .parquet or .npz, or a folder."
    )


def read_or_leave(
    path: Path, options: ReadOptions, most_bytes: int, *, by_client: bool
) -> Source | StoredSource:
    """Leaves data of over `most_bytes` in its files, where their format allows.

    Args:
        by_client: Whether the records that will be read together are those of the
            data's own clients, and not any others.
    """
    stored = None
    with _explained(path):
        if path.is_dir():
            source = _read_folder(path, options)
            return source or images.read_or_leave(path, options, most_bytes)
        if path.suffix.lower() == ".npz":
            stored = large_npz.leave(path, options, most_bytes)
        elif path.suffix.lower() in sheets.PARQUET_SUFFIXES and by_client:
            stored = large_parquet.leave(path, options, most_bytes)
    return stored or read(path, options)


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise errors.Error(
            f"Cannot read {error.filename or path}: {error.strerror or error}."
        ) from None


def _read_folder(folder: Path, options: ReadOptions) -> Source | None:
    """Returns None unless it holds IDX files or tables."""
    # Hidden files, Excel's locks and Spark's markers hold no data.
    entries = sorted(
        path
        for path in folder.iterdir()
        if not path.name.startswith((".", "~$", "__", "_SUCCESS"))
    )
    files = [path for path in entries if not path.is_dir()]
    if idx := [path for path in files if arrays.is_idx(path)]:
        return arrays.read_idx(idx, options)
    # In a folder, a .txt file is more often a note than a client.
    suffixes = set(sheets.SUFFIXES) - {".txt"}
    clients = [path for path in files if path.suffix.lower() in suffixes]
    if not clients or len(entries) - len(files) > len(clients):
        return None
    if others := sorted(set(entries) - set(clients)):
        _log.warning(
            "Left out %d entries that are not tables, such as %s.",
            len(others),
            others[0],
        )
    return Source(tables.read_clients(clients, options))
