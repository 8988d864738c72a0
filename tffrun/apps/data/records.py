"""What every reader is asked, and what it returns."""

import dataclasses
import unicodedata
from collections.abc import Collection, Mapping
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

    def rows_by_owner(self) -> dict[str, np.ndarray]:
        """Each client's rows in their order, with the clients sorted by id."""
        if self.owners is None or not len(self):
            return {}
        codes, ids = pd.factorize(self.owners, sort=True)
        ends = np.cumsum(np.bincount(codes))[:-1]
        rows = np.split(np.argsort(codes, kind="stable"), ends)
        return dict(zip(ids, rows, strict=True))


@dataclasses.dataclass(frozen=True)
class Source:
    """A data set, with the records that it sets apart for testing, if any."""

    train: Records
    test: Records | None = None


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """What the user said about the data. Names have been through `column_name`.

    Attributes:
        names_are_optional: Whether the data may lack a column named here.
    """

    label_column: str | None = None
    client_column: str | None = None
    text_columns: tuple[str, ...] = ()
    ignore_columns: tuple[str, ...] = ()
    decimal: str | None = None
    image_size: int | None = None
    names_are_optional: bool = False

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
        )

    def check(self, names: Collection[str], where: object) -> None:
        """Raises if an option names a column that is not among `names`."""
        wanted = {
            "label_column": [self.label_column],
            "client_column": [self.client_column],
            "text_columns": self.text_columns,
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


def listing(items: Collection[object], most: int = 12) -> str:
    """The first few items, for a message."""
    shown = ", ".join(map(repr, list(items)[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def from_arrays(
    arrays: Mapping[str, np.ndarray], options: ReadOptions, where: object
) -> Records:
    """Checks arrays whose first axis runs over the records, and names them."""
    columns = {column_name(name): values for name, values in arrays.items()}
    if len(columns) < len(arrays):
        raise errors.Error(f"{where} has one name twice among {listing(arrays)}.")
    options.check(columns, where)
    columns = {
        name: _checked(values, f"{where}: {name!r}", name in options.text_columns)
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
    owners = [id_.decode(errors="replace") for id_ in _as_text(ids)]
    return Records(columns, np.array(owners, object))


def _checked(values: np.ndarray, what: str, as_text: bool) -> np.ndarray:
    if values.ndim == 0 or values.size == 0:
        raise errors.Error(f"{what} holds no records.")
    if values.shape[1:] == (1,):
        values = values[:, 0]
    if as_text or values.dtype.kind in "OSU":
        return _as_text(values)
    if values.dtype.kind not in "biuf":
        raise errors.Error(f"{what} holds {values.dtype}, not numbers or text.")
    if values.dtype.kind == "f":
        # NaN stands for an empty cell in a column, but has no meaning in an image.
        unusable = np.isinf(values) if values.ndim == 1 else ~np.isfinite(values)
        if unusable.any():
            record = np.argwhere(unusable)[0, 0]
            raise errors.Error(f"{what} is not finite at index {record}.")
    dtype = np.int32 if values.dtype == bool else values.dtype.newbyteorder("=")
    return values.astype(dtype, copy=False)


def _as_text(values: np.ndarray) -> np.ndarray:
    cells = [
        cell if isinstance(cell, bytes) else str(cell).encode()
        for cell in values.ravel().tolist()
    ]
    return np.array(cells, object).reshape(values.shape)
