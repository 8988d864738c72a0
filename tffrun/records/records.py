"""Records as columns of NumPy arrays, and the names that columns go by."""

import dataclasses
import hashlib
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

Columns = Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Records:
    """Some `rows` of `arrays`, or all. A column is only copied when it is asked for.

    The first axis of an array runs over the records. Text is UTF-8 in an array of
    objects. A missing number is NaN, and missing text is empty.
    """

    arrays: Columns
    rows: np.ndarray | None = None

    def __len__(self) -> int:
        if self.rows is not None:
            return len(self.rows)
        return len(next(iter(self.arrays.values()), ()))

    def __getitem__(self, name: str) -> np.ndarray:
        values = self.arrays[name]
        return values if self.rows is None else values[self.rows]

    def take(self, rows: np.ndarray) -> "Records":
        """Returns the records with these numbers."""
        return Records(self.arrays, rows if self.rows is None else self.rows[rows])

    def columns(self, names: Iterable[str] | None = None) -> dict[str, np.ndarray]:
        return {name: self[name] for name in (self.arrays if names is None else names)}


def is_text(values: np.ndarray) -> bool:
    return values.dtype == object


def is_missing(values: np.ndarray) -> np.ndarray:
    return values == b"" if is_text(values) else np.isnan(values)


def joined(parts: Sequence[Records]) -> Records:
    """Puts records with the same columns end to end."""
    return Records({n: np.concatenate([p[n] for p in parts]) for n in parts[0].arrays})


def digest(parts: Iterable[Any]) -> str:
    """Hashes numeric arrays by their bytes, and other values by their `repr`."""
    sha = hashlib.sha256()
    for part in parts:
        if not isinstance(part, np.ndarray):
            with np.printoptions(legacy="1.21"):  # The same text in every NumPy.
                sha.update(repr(part).encode())
        elif is_text(part):
            sha.update(repr(part.tolist()).encode())
        else:
            sha.update(np.ascontiguousarray(part).data)
    return sha.hexdigest()


def column_name(written: str) -> str:
    """Drops a name's letter case and spacing: ' Net  Pay' becomes 'net_pay'."""
    return "_".join(unicodedata.normalize("NFKC", written).casefold().split())


def plain(value: Any) -> Any:
    """Returns a label or a category as JSON and messages should have it."""
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return int(value) if float(value).is_integer() else float(value)


def first_not_utf8(values: Iterable[Any]) -> bytes | None:
    """Takes what `plain` has returned, and gives the bytes that it could not decode."""
    for value in values:
        if isinstance(value, str) and value.encode(errors="replace").decode() != value:
            return value.encode(errors="surrogateescape")
    return None


def listing(items: Collection[object], most: int = 12) -> str:
    """Lists the first few items, for a message."""
    shown = ", ".join(map(repr, list(items)[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"
