"""What every reader is asked, and what it returns."""

import dataclasses
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tffrun import errors

Columns = dict[str, np.ndarray]
# The columns that are dates, each with "day", "month" or "year" if its cells had that
# first and could have had another.
DateOrders = Mapping[str, str | None]

WAY_IN = (
    "For any other form of data, give --data=module:function, where the function "
    "returns a TFF ClientData."
)


@dataclasses.dataclass(frozen=True)
class Records:
    """Columns of equal length: numbers, or object arrays of UTF-8 bytes for text.

    Attributes:
        columns: By `column_name`. The first axis runs over the records.
        owners: The id of each record's client, where the data has natural clients.
        dates: The text columns that a reader has rewritten as dates or times.
        written: The cells of `ReadOptions.written_columns`, as `str`.
    """

    columns: Columns
    owners: np.ndarray | None = None
    dates: DateOrders = dataclasses.field(default_factory=dict)
    written: Columns = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def take(self, rows: np.ndarray | slice) -> "Records":
        return Records(
            {name: values[rows] for name, values in self.columns.items()},
            None if self.owners is None else self.owners[rows],
            self.dates,
            {name: values[rows] for name, values in self.written.items()},
        )

    def owned_by(self, owners: np.ndarray) -> "Records":
        """With these owners, unless a client column has given it others."""
        return dataclasses.replace(self, owners=owners) if self.owners is None else self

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
        predates_format_3: Whether to read as for a run of that time. Dates stay as they
            are written, and Parquet's cells are typed as a CSV file's are.
        known_dates: `Records.dates` of data that this must agree with. Those columns
            are dates, even if they are among `text_columns`, and no others are.
        number_columns: A table's columns that must be numbers.
        only_columns: If there are any, all others are ignored.
        written_columns: Columns to give in `Records.written` too, ignored ones or not.
            For a folder of images or texts, `file` has each record's path in it.
        image_shape: What a model takes. A folder's images are brought to it, and need
            not lie in folders by class.
        keeps_unsettled_dates: Whether dates that cannot be read for sure stay as they
            are written, with a warning, in place of an error.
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
    predates_format_3: bool = False
    known_dates: DateOrders | None = None
    number_columns: tuple[str, ...] = ()
    only_columns: frozenset[str] = frozenset()
    written_columns: tuple[str, ...] = ()
    image_shape: tuple[int, ...] = ()
    keeps_unsettled_dates: bool = False

    @classmethod
    def of(cls, given: Any, label_column: str | None = None) -> "ReadOptions":
        """From a run's settings or a worker's flags, which have the same names."""
        if given.date_format in ("unix", "excel") and not given.date_columns:
            raise errors.Error(
                f"--date_format={given.date_format} needs --date_columns, to say which "
                "numbers are dates."
            )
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

    def ignores(self, name: str) -> bool:
        is_other = bool(self.only_columns) and name not in self.only_columns
        return is_other or name in self.ignore_columns

    def needs(self, name: str) -> bool:
        """Whether a column's cells must be read, for its values or as written."""
        return not self.ignores(name) or name in self.written_columns

    def label_among(self, names: Collection[str]) -> str:
        for name in [self.label_column] if self.label_column else ["label", "y"]:
            if name in names:
                return name
        raise errors.Error(
            f"Say with --label_column which of {listing(names)} to predict."
        )

    def is_label(self, name: str, names: Collection[str]) -> bool:
        return name == (self.label_column or ("label" if "label" in names else "y"))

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
        for name in self.written_columns:
            if name not in names:
                raise errors.Error(
                    f"{where} has no column {name!r} to keep. Its columns are "
                    f"{listing(names)}."
                )
        if self.only_columns and self.only_columns.isdisjoint(names):
            needed = listing(sorted(self.only_columns))
            raise errors.Error(
                f"{where} has none of {needed}. Its columns are {listing(names)}."
            )
        if all(self.ignores(name) or name == self.client_column for name in names):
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
