"""Picks the format of a file."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from tffrun import errors
from tffrun.records import sheets
from tffrun.records.formats import (
    delimited,
    excel,
    file_bytes,
    grids,
    hdf5,
    idx,
    leaf,
    npz,
    parquet,
    sqlite,
)
from tffrun.records.options import WAY_IN, ReadOptions
from tffrun.records.sheets import Delivery, Sheet

TABLE_SUFFIXES = (*delimited.SUFFIXES, *excel.SUFFIXES, *parquet.SUFFIXES)

_REFUSED = {
    "DICOM": (".dcm", ".dicom", ".ima"),
    "NIfTI": (".nii",),
    "a whole-slide image": (".svs", ".ndpi", ".mrxs"),
    "audio": (".wav", ".mp3", ".flac", ".ogg"),
    "video": (".mp4", ".avi", ".mov"),
    "an EDF recording": (".edf",),
    "Excel's old format. Save it as .xlsx": (".xls",),
    "OpenDocument. Save it as .xlsx": (".ods",),
    "a file of SPSS, Stata, SAS or R": (".sav", ".dta", ".sas7bdat", ".xpt",
                                        ".rds", ".rdata"),
    "MATLAB's format": (".mat",),
    "Weka's ARFF": (".arff",),
    "JSON Lines": (".jsonl", ".ndjson"),
    "a pickle, which can run code": (".pkl", ".pickle", ".pt"),
    "TFRecord": (".tfrecord", ".tfrecords"),
    "one NumPy array. Save it with its labels as .npz": (".npy",),
    "an archive. Unpack it": (".zip", ".tar", ".tgz", ".7z", ".rar", ".bz2", ".xz"),
}  # fmt: skip


def deliver(path: Path, options: ReadOptions) -> Sequence[Delivery]:
    """Returns a file's training records, and its held-out ones if it has any."""
    excel.file_of(path).stat()  # Raises if there is no such file.
    suffix = file_bytes.suffix(path)
    if suffix in parquet.SUFFIXES:
        return [parquet.File(path, options).delivery()]
    if is_table(path):
        return [table(path, options)]
    if suffix == ".npz":
        return npz.deliver(path, options)
    if suffix == ".json":
        return [leaf.deliver([path], options)]
    if suffix in hdf5.SUFFIXES:
        return [hdf5.deliver(path, options)]
    if suffix in sqlite.SUFFIXES:
        return sqlite.deliver(path, options)
    if idx.NAME.fullmatch(path.name):
        raise errors.Error(f"IDX files come in pairs. Name their folder, {path.parent}")
    refuse_by_name(path)
    raise errors.Error(
        f"{path} is of no known format. Use .csv, .tsv, .data, .xlsx, .parquet, .npz, "
        f"LEAF's .json, TFF's .h5 or .sqlite, or a folder. {WAY_IN}"
    )


def is_table(path: Path) -> bool:
    return file_bytes.suffix(excel.file_of(path)) in TABLE_SUFFIXES


def table(path: Path, options: ReadOptions) -> Sheet:
    if path.suffix.lower() in parquet.SUFFIXES:
        return parquet.File(path, options).whole()
    parts: list[Sheet] = []
    for piece in table_reader(path, options)():
        parts.append(piece)
        # Many small pieces would keep their memory until every column is read.
        if 2 * sum(part.count for part in parts[1:]) > parts[0].count:
            parts = [sheets.joined(parts, path, as_one=True)]
            for name, cells in parts[0].columns.items():
                parts[0].columns[name] = pa.table([cells], [name]).combine_chunks()[0]
    return sheets.joined(parts, path, as_one=True)


def table_reader(path: Path, options: ReadOptions) -> Callable[[], Iterator[Sheet]]:
    """Returns a function that reads a table from its start, a piece at a time."""
    suffix = excel.file_of(path).suffix.lower()
    if suffix in parquet.SUFFIXES:
        return parquet.File(path, options).pieces
    if suffix in excel.SUFFIXES:
        return lambda: grids.pieces(lambda: excel.rows(path), None, path, options)
    return delimited.reader(path, options)


def refuse_by_name(path: Path) -> None:
    """Raises if the file has a well-known format that is not read."""
    with path.open("rb") as file:  # A scanner writes its files without a suffix.
        suffix = ".dcm" if file.read(132)[128:] == b"DICM" else file_bytes.suffix(path)
    for name, suffixes in _REFUSED.items():
        if suffix in suffixes:
            raise errors.Error(
                f"tffrun does not read {path}, which is {name}. {WAY_IN}"
            )


@contextlib.contextmanager
def explained(path: object) -> Iterator[None]:
    """Turns the system's errors while reading into tffrun's."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise errors.Error(f"Cannot read {error.filename or path}: {cause}.") from None
    except MemoryError:
        raise errors.Error(f"{path} does not fit in the memory that is free.") from None
