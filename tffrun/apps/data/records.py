"""What every reader is asked, and what it returns."""

import dataclasses
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tffrun import errors

Columns = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Records:
    """Columns of equal length: numbers, or object arrays of UTF-8 bytes for text.

    Attributes:
        columns: By `column_name`. The first axis runs over the records.
        owners: The id of each record's client, where the data has natural clients.
    """

    columns: Columns
    owners: np.ndarray | None = None

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def take(self, rows: np.ndarray | slice) -> "Records":
        return Records(
            {name: values[rows] for name, values in self.columns.items()},
            None if self.owners is None else self.owners[rows],
        )

    @property
    def nbytes(self) -> int:
        """Without the characters of text."""
        return sum(values.nbytes for values in self.columns.values())

    def grouped(self) -> tuple[list[str], np.ndarray, np.ndarray]:
        """The sorted ids, all rows in that order, and how many each client has."""
        codes, ids = pd.factorize(self.owners, sort=True)
        return ids.tolist(), np.argsort(codes, kind="stable"), np.bincount(codes)

    def rows_by_owner(self) -> dict[str, np.ndarray]:
        """Each client's rows in their order, with the clients sorted by id."""
        if self.owners is None or not len(self):
            return {}
        ids, rows, sizes = self.grouped()
        return dict(zip(ids, np.split(rows, np.cumsum(sizes)[:-1]), strict=True))


@dataclasses.dataclass(frozen=True)
class Source:
    """A data set, with the records that it sets apart for testing, if any."""

    train: Records
    test: Records | None = None


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """What the user said about the data. Names have been through `column_name`.

    Attributes:
        date_format: Codes of `strptime`, or `unix` or `excel` for numbers.
        names_are_optional: Whether the data may lack a column named here.
        as_format_1: Whether to read as the releases that knew no dates did. Dates stay
            as they are written, and Parquet's cells are typed as a CSV file's are.
    """

    label_column: str | None = None
    client_column: str | None = None
    text_columns: tuple[str, ...] = ()
    ignore_columns: tuple[str, ...] = ()
    decimal: str | None = None
    image_size: int | None = None
    date_columns: tuple[str, ...] = ()
    date_format: str | None = None
    names_are_optional: bool = False
    as_format_1: bool = False

    @classmethod
    def of(cls, given: Any, label_column: str | None = None) -> "ReadOptions":
        """From a run's settings or a worker's flags, which have the same names."""
        return cls(
            label_column=label_column and column_name(label_column),
            client_column=given.client_column and column_name(given.client_column),
            text_columns=tuple(map(column_name, given.text_columns)),
            ignore_columns=tuple(map(column_name, given.ignore_columns)),
            decimal=given.decimal,
            image_size=given.image_size,
            date_columns=tuple(map(column_name, given.date_columns)),
            date_format=given.date_format,
        )

    def label_among(self, names: Collection[str]) -> str:
        for name in [self.label_column] if self.label_column else ["label", "y"]:
            if name in names:
                return name
        raise errors.Error(
            f"Say with --label_column which of {listing(names)} to predict."
        )

    def check(self, names: Collection[str], where: object) -> None:
        """Raises if an option names a column that is not among `names`."""
        wanted = {
            "label_column": [self.label_column],
            "client_column": [self.client_column],
            "text_columns": self.text_columns,
            "date_columns": self.date_columns,
            "ignore_columns": self.ignore_columns,
        }
        for option, columns in wanted.items():
            for name in columns:
                if name and name not in names and not self.names_are_optional:
                    raise errors.Error(
                        f"{where} has no column {name!r}, which --{option} names. "
                        f"Its columns are {listing(names)}."
                    )
        if not set(names) - {self.client_column, *self.ignore_columns}:
            raise errors.Error(f"{where} has no column left to read.")


def column_name(written: str) -> str:
    """The name without its letter case and spacing: ' Net  Pay' is 'net_pay'."""
    return "_".join(unicodedata.normalize("NFKC", written).casefold().split())


def is_text(values: np.ndarray) -> bool:
    return values.dtype == object


def is_missing(values: np.ndarray) -> np.ndarray:
    return values == b"" if is_text(values) else np.isnan(values)


def joined(parts: Sequence[Records]) -> Records:
    """End to end, without their owners."""
    names = parts[0].columns
    return Records({n: np.concatenate([p.columns[n] for p in parts]) for n in names})


def listing(items: Collection[object], most: int = 12) -> str:
    """The first few items, for a message."""
    shown = ", ".join(map(repr, list(items)[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def from_arrays(
    arrays: Mapping[str, np.ndarray],
    options: ReadOptions,
    where: object,
    rows: np.ndarray | None = None,
) -> Records:
    """Checks arrays whose first axis runs over the records, and names them.

    For a part of a file, `rows` says where in the file its records are.
    """
    columns = {column_name(name): values for name, values in arrays.items()}
    if len(columns) < len(arrays):
        raise errors.Error(f"{where} has one name twice among {listing(arrays)}.")
    options.check(columns, where)
    columns = {
        name: _checked(values, f"{where}: {name!r}", name in options.text_columns, rows)
        for name, values in columns.items()
        if name not in options.ignore_columns
    }
    lengths = {name: len(values) for name, values in columns.items()}
    if len(set(lengths.values())) > 1:
        raise errors.Error(
            f"{where}: the arrays differ in length ({lengths}). Each needs an entry "
            "for every record; leave others out with --ignore_columns."
        )
    if options.client_column not in columns:
        return Records(columns)
    ids = columns.pop(options.client_column)
    if ids.ndim > 1:
        raise errors.Error(f"{where}: --client_column needs one id a record.")
    owners = _each(ids, lambda cell: _bytes(cell).decode(errors="replace"))
    return Records(columns, owners)


def _checked(
    values: np.ndarray, what: str, as_text: bool, rows: np.ndarray | None
) -> np.ndarray:
    if values.ndim == 0 or values.size == 0:
        raise errors.Error(f"{what} holds no records.")
    if values.shape[1:] == (1,):
        values = values[:, 0]
    if as_text or values.dtype.kind in "OSU":
        return _each(values, _bytes)
    if values.dtype.kind not in "biuf":
        raise errors.Error(f"{what} holds {values.dtype}, not numbers or text.")
    if values.dtype.kind == "f":
        # NaN stands for an empty cell in a column, but has no meaning in an image.
        unusable = np.isinf(values) if values.ndim == 1 else ~np.isfinite(values)
        if unusable.any():
            record = np.argwhere(unusable)[0, 0]
            record = record if rows is None else rows[record]
            raise errors.Error(f"{what} is not finite at index {record}.")
    dtype = np.int32 if values.dtype == bool else values.dtype.newbyteorder("=")
    return values.astype(dtype, copy=False)


def _bytes(cell: object) -> bytes:
    return cell if isinstance(cell, bytes) else str(cell).encode()


def _each(values: np.ndarray, convert: Callable[[Any], object]) -> np.ndarray:
    """Equal neighbours, as a client's ids are, share one call and one object."""
    cells = values.ravel()
    starts = np.flatnonzero(np.concatenate([[True], cells[1:] != cells[:-1]]))
    converted = np.array(list(map(convert, cells[starts].tolist())), object)
    return converted.repeat(np.diff(starts, append=cells.size)).reshape(values.shape)
