"""Picks the reader for a file or a folder."""

import logging
from pathlib import Path

from tffrun import errors
from tffrun.apps.data import arrays, images, sheets, tables
from tffrun.apps.data.records import ReadOptions, Source

_log = logging.getLogger(__name__)


def read(path: Path, options: ReadOptions) -> Source:
    """Reads a table, an .npz, or a folder of tables, of IDX files or of images."""
    try:
        if path.is_dir():
            return _read_folder(path, options)
        path.stat()
        if path.suffix.lower() == ".npz":
            return arrays.read_npz(path, options)
        if path.suffix.lower() in sheets.SUFFIXES:
            return Source(tables.read(path, options))
    except OSError as error:
        raise errors.Error(
            f"Cannot read {error.filename or path}: {error.strerror or error}."
        ) from None
    if arrays.is_idx(path):
        raise errors.Error(f"IDX files come in pairs. Name their folder, {path.parent}")
    raise errors.Error(
        f"{path} is of no known format. Use .csv, .tsv, .parquet or .npz, or a folder."
    )


def _read_folder(folder: Path, options: ReadOptions) -> Source:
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
        return images.read(folder, options)
    if others := sorted(set(entries) - set(clients)):
        _log.warning(
            "Left out %d entries that are not tables, such as %s.",
            len(others),
            others[0],
        )
    return Source(tables.read_clients(clients, options))
