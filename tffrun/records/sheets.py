"""What a format delivers: named columns, before it is known what they mean."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from tffrun import errors
from tffrun.records.options import WAY_IN, ReadOptions
from tffrun.records.records import listing

# A table's cells, which are text or numbers; an array; or None if it was not read.
Values: TypeAlias = pa.ChunkedArray | np.ndarray | None


@dataclasses.dataclass(frozen=True)
class Sheet:
    """Some rows of one or more files.

    Attributes:
        where: Names the data, for a message.
        place: Names the file and the line of a row, for a message.
        texts: The columns of cells that their file declares to be text.
        owners: The id of each row's client, if the format or the layout has clients.
        starts: The first row of each file.
        separators: What separates each file's cells, or None if its numbers are typed.
        is_part: Whether the data has other rows too.
    """

    columns: dict[str, Values]
    count: int
    where: str
    place: Callable[[int], str]
    texts: frozenset[str] = frozenset()
    owners: np.ndarray | None = None
    starts: Sequence[int] = (0,)
    separators: Sequence[str | None] = (None,)
    is_part: bool = False

    def owned_by(self, client: str) -> "Sheet":
        return dataclasses.replace(self, owners=np.full(self.count, client, object))

    def take(self, rows: np.ndarray) -> "Sheet":
        """Returns these rows of a sheet of one file."""
        columns = {name: _rows(values, rows) for name, values in self.columns.items()}
        place = self.place
        return dataclasses.replace(
            self, columns=columns, count=len(rows), place=lambda row: place(rows[row])
        )


@dataclasses.dataclass(frozen=True)
class ByRow:
    """Data that stays in its files, and can be read by the numbers of its rows.

    Attributes:
        take: Reads some rows, or all for None, of some columns, or all for None.
        checksum: Reads all of the files, to notice a change to them.
    """

    count: int
    take: Callable[[np.ndarray | None, Collection[str] | None], Sheet]
    checksum: Callable[[], object]


@dataclasses.dataclass(frozen=True)
class ByClient:
    """Data that stays where it is, and can be read a client at a time.

    Attributes:
        read: Gives None for a client without records.
        nbytes: About what all clients would take in memory.
        checksum: As for `ByRow`. It is None if only reading each client would tell.
    """

    ids: Sequence[str]
    read: Callable[[str], Sheet | None]
    where: str
    nbytes: float
    checksum: Callable[[], object] | None = None

    def gathered(self, ids: Sequence[str]) -> Sheet | None:
        """Reads these clients end to end, unless none of them has records."""
        read = ((client, self.read(client)) for client in ids)
        parts = [sheet.owned_by(client) for client, sheet in read if sheet]
        if not parts:
            return None
        whole = joined(parts, self.where, as_one=True)
        return dataclasses.replace(whole, is_part=len(ids) < len(self.ids))


Delivery = Sheet | ByRow | ByClient


def is_cells(values: Values) -> bool:
    return isinstance(values, pa.ChunkedArray)


def is_text(values: Values) -> bool:
    if isinstance(values, np.ndarray):
        return values.dtype.kind in "OSUM"
    return values is not None and values.type == pa.string()


def of_arrays(arrays: Mapping[Any, Any], options: ReadOptions, where: object) -> Sheet:
    """Makes a sheet of arrays whose first axis runs over the records."""
    named = dict(zip(options.named(arrays, where), arrays.values(), strict=True))
    columns = {n: np.asarray(v) if options.needs(n) else None for n, v in named.items()}
    return of_columns(columns, where)


def of_columns(
    columns: Mapping[str, Values], where: object, rows: np.ndarray | None = None
) -> Sheet:
    """Makes a sheet of columns that have their names already.

    For a part of a file, `rows` says where in the file its records are.
    """
    read = {name: values for name, values in columns.items() if values is not None}
    for name, values in read.items():
        if isinstance(values, np.ndarray) and not (values.ndim and values.size):
            raise errors.Error(f"{where}: {name!r} holds no records.")
    lengths = {name: len(values) for name, values in read.items()}
    if len(set(lengths.values())) > 1:
        raise errors.Error(
            f"{where}: the arrays differ in length ({lengths}). Each needs an entry "
            "for every record; leave others out with --ignore_columns."
        )

    def place(row: int) -> str:
        return f"{where}, row {(row if rows is None else rows[row]) + 1}"

    count = next(iter(lengths.values()), 0) if rows is None else len(rows)
    return Sheet(dict(columns), count, str(where), place, is_part=rows is not None)


def joined(parts: Sequence[Sheet], where: object, *, as_one: bool = False) -> Sheet:
    """Puts sheets end to end, so that a column is of one kind in all of them.

    Args:
        as_one: Whether they are parts of one file, and so write their cells alike.
    """
    first = parts[0]
    read = [{n for n, v in part.columns.items() if v is not None} for part in parts]
    for part, names in zip(parts, read, strict=True):
        if odd := names ^ read[0]:
            raise errors.Error(
                f"Only one of {first.where} and {part.where} has the columns "
                f"{listing(sorted(odd))}. See --ignore_columns and --rename_columns."
            )
    starts = np.cumsum([0, *(part.count for part in parts)])
    places = [part.place for part in parts]

    def place(row: int) -> str:
        part = np.searchsorted(starts, row, "right") - 1
        return places[part](row - starts[part])

    owners = [part.owners for part in parts if part.owners is not None]
    return Sheet(
        {n: _joined(n, parts) if n in read[0] else None for n in first.columns},
        int(starts[-1]),
        str(where),
        place,
        frozenset().union(*(part.texts for part in parts)),
        np.concatenate(owners) if owners else None,
        (0,) if as_one else starts[:-1].tolist(),
        first.separators if as_one else [part.separators[0] for part in parts],
        first.is_part,
    )


def _joined(name: str, parts: Sequence[Sheet]) -> Values:
    pieces: list[Any] = [part.columns[name] for part in parts]
    for part, piece in zip(parts, pieces, strict=True):
        if _form(piece) != _form(pieces[0]):
            raise errors.Error(
                f"Column {name!r} holds {_form(pieces[0])} at {parts[0].place(0)}, and "
                f"{_form(piece)} at {part.place(0)}. Leave it out with "
                f"--ignore_columns. {WAY_IN}"
            )
    if not is_cells(pieces[0]):
        return np.concatenate(pieces)
    if len({piece.type for piece in pieces}) > 1:
        pieces = [piece.cast(pa.string()).fill_null("") for piece in pieces]
    return pa.chunked_array([chunk for piece in pieces for chunk in piece.chunks])


def _form(values: Any) -> str:
    if is_cells(values):
        return "single values"
    kind = "text" if values.dtype.kind in "OSU" else "numbers"
    return f"{kind} of shape {values.shape[1:]}"


def _rows(values: Any, rows: np.ndarray) -> Values:
    if values is None:
        return None
    return values.take(rows) if is_cells(values) else values[rows]
