"""What the user, or an earlier run, has said about the data."""

import collections
import dataclasses
import logging
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tffrun import errors
from tffrun.records.records import column_name, listing

_log = logging.getLogger(__name__)

WAY_IN = (
    "For any other form of data, read it in Python and give tffrun.train a DataFrame "
    "or arrays, or give --data=module:function for a function that returns them."
)
LABEL_NAMES = ("label", "y", "labels")

_NAME_OF_A_SPLIT = re.compile(
    "(.*_)?(split|(sub|data_?)?set|part(ition)?|fold|phase|stage|usage|train_?test)"
)
_MOST_NOTES = 20  # On one topic, for a table with thousands of columns.
_NAME_LISTS = ("label_columns", "text_columns", "ignore_columns", "date_columns")


@dataclasses.dataclass(frozen=True)
class Column:
    """What a column holds.

    Attributes:
        kind: "number", "text" or "time". A time is text in ISO 8601's spelling.
        shape: That of one record's value.
        dtype: NumPy's name for the type of its numbers.
        order: "day", "month" or "year", if its dates had that first and could have had
            another. It settles other files of the same data that leave this open.
        doubt: For text that looks like dates, why they could not be read.
        missing: The --missing_values with which all sites read it.
    """

    kind: str
    shape: tuple[int, ...] = ()
    dtype: str | None = None
    order: str | None = None
    doubt: str | None = None
    missing: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        object.__setattr__(self, "missing", tuple(self.missing))

    def __str__(self) -> str:
        kind = {"number": "numbers", "time": "dates or times"}.get(self.kind, "text")
        return f"{kind} of shape {self.shape}" if self.shape else kind


Schema = Mapping[str, Column]


class Notes:
    """Says each thing once, however often the data is read. Any thread may use it."""

    def __init__(self) -> None:
        self._said: dict[str, set[object]] = collections.defaultdict(set)

    def say(self, topic: str, subject: object, message: str) -> None:
        said = self._said[topic]
        if subject not in said and len(said) < _MOST_NOTES:
            said.add(subject)
            is_last = len(said) == _MOST_NOTES
            _log.warning("%s%s", message, " No more are shown." if is_last else "")


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """Most fields are flags, which docs/data.md explains. These are the others.

    Attributes:
        only_columns: If there are any, all other columns are ignored.
        written_columns: Columns whose cells are wanted as they are written.
        schema: Columns that are settled already, by the training data or by a run.
        classes: The labels of that data, which tell a class's folder from a client's.
        held_out_path: That of --eval_data, which is then no part of a folder around it.
        most_bytes: Data that would take more stays in its files, where it can.
        keeps_clients: Whether the data's own clients are what will be read together.
        defers_doubts: Whether unclear dates become text with a `doubt`, and no error.
        finds_dates: If not, dates stay text.
        finds_layout: If not, a folder's first level has its classes or its tables.
        trusts_types: If not, Parquet's text is typed as a CSV file's cells are.
        keeps_pixels: If not, an image is cut down to 8 bits, one page and no alpha.
        booleans: How a typed false and true are spelled.
    """

    label_column: str | None = None
    label_columns: Sequence[str] = ()
    client_column: str | None = None
    text_columns: Sequence[str] = ()
    ignore_columns: Sequence[str] = ()
    column_names: Sequence[str] = ()
    rename_columns: Sequence[str] = ()
    missing_values: Sequence[str] = ()
    decimal: str | None = None
    date_columns: Sequence[str] = ()
    date_format: str | None = None
    latest_year: int | None = None
    image_size: int | None = None
    layout: str | None = None

    only_columns: Collection[str] = ()
    written_columns: Sequence[str] = ()
    schema: Schema = dataclasses.field(default_factory=dict)
    classes: Collection[str] = ()
    held_out_path: Path | None = None
    most_bytes: int | None = None
    keeps_clients: bool = True
    defers_doubts: bool = False
    notes: Notes = dataclasses.field(default_factory=Notes, compare=False)

    finds_dates: bool = True
    finds_layout: bool = True
    trusts_types: bool = True
    keeps_pixels: bool = True
    booleans: Sequence[str] = ("False", "True")

    def __post_init__(self) -> None:
        for field in ("label_column", "client_column"):
            name = getattr(self, field)
            object.__setattr__(self, field, name and column_name(name))
        for field in (*_NAME_LISTS, "written_columns"):
            names = tuple(map(column_name, getattr(self, field)))
            object.__setattr__(self, field, names)
        if self.date_format in ("unix", "excel") and not (
            self.date_columns or self.schema
        ):
            raise errors.Error(
                f"--date_format={self.date_format} needs --date_columns, to say which "
                "numbers are dates."
            )
        for pair in self.rename_columns:
            if not all(map(str.strip, pair.rpartition(":"))):
                raise errors.Error(f"--rename_columns takes OLD:NEW, not {pair!r}.")

    def named(self, titles: Iterable[object], where: object) -> list[str]:
        """Returns the names of the columns that a file has under these titles."""
        names = [column_name(str(title)) for title in titles]
        taken, seen = set(names), set()
        for place, name in enumerate(names):
            if name and name in seen:
                number = 2
                while f"{name}_{number}" in taken:
                    number += 1
                taken.add(new := f"{name}_{number}")
                names[place] = new
                said = f"{where}: column {place + 1} is another {name!r}, so it is"
                self.notes.say("repeated", new, f"{said} named {new!r}.")
            seen.add(name)
        names = [self.renamed(name) for name in names]
        for name, count in collections.Counter(filter(None, names)).items():
            if count > 1:
                raise errors.Error(
                    f"{where}: --rename_columns gives two columns the name {name!r}."
                )
        return names

    def renamed(self, name: str) -> str:
        for old, _, new in (pair.rpartition(":") for pair in self.rename_columns):
            if column_name(old) == name:
                return column_name(new)
        return name

    def missing_codes(self, name: str, names: Collection[str]) -> list[str]:
        """Returns those of --missing_values that apply to a column."""
        codes = list(self.schema[name].missing) if name in self.schema else []
        for given in map(str, self.missing_values):
            column, _, code = given.partition(":")
            if not code or column_name(column) not in names:
                codes.append(given.strip())
            elif column_name(column) == name:
                codes.append(code.strip())
        return codes

    def ignores(self, name: str) -> bool:
        is_other = bool(self.only_columns) and name not in self.only_columns
        return is_other or name in self.ignore_columns

    def needs(self, name: str) -> bool:
        """Whether a format must deliver the column's cells."""
        is_named = name == self.client_column or name in self.written_columns
        return is_named or not self.ignores(name) or self.may_name_splits(name)

    def may_name_splits(self, name: str) -> bool:
        """A column that is no feature may still say which records are held out."""
        if not self.finds_layout or name in (*self.text_columns, *self.schema):
            return False
        return not self.ignores(name) or bool(_NAME_OF_A_SPLIT.fullmatch(name))

    def labels_among(self, names: Collection[str]) -> Sequence[str]:
        """Returns the columns that are the label. There may be none."""
        if self.label_column:
            return [self.label_column]
        return self.label_columns or [n for n in LABEL_NAMES if n in names][:1]

    def check(self, names: Collection[str], where: object) -> None:
        """Raises if a flag names a column that is not among `names`."""
        wanted: dict[str, Any] = {field: getattr(self, field) for field in _NAME_LISTS}
        wanted |= {
            "label_column": [self.label_column],
            "client_column": [self.client_column],
            "rename_columns": [
                column_name(pair.rpartition(":")[2]) for pair in self.rename_columns
            ],
        }
        for flag, columns in wanted.items():
            for name in columns:
                if name and name not in names:
                    what = "to rename to " if flag == "rename_columns" else ""
                    flag = flag.replace("text_columns", "text_columns or --tokenize")
                    raise errors.Error(
                        f"{where} has no column {what}{name!r}, which --{flag} names. "
                        f"Its columns are {listing(names)}."
                    )
