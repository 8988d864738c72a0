"""What the formats share that store each client's arrays apart."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from tffrun import errors
from tffrun.apps.data import array_dates, limits
from tffrun.apps.data.array_records import from_arrays
from tffrun.apps.data.records import (
    WAY_IN,
    Columns,
    ReadOptions,
    Records,
    Source,
    is_text,
    joined,
)
from tffrun.apps.data.stored import StoredClients, StoredSource

_MOST_CLIENTS = 10_000  # To read before the first round.


@dataclasses.dataclass(frozen=True)
class Split:
    """The training or the test clients of a file.

    Attributes:
        read: A client's arrays, or no arrays if it has no records.
        size: About how many bytes all clients take in memory.
    """

    path: Path
    ids: list[str]
    read: Callable[[str], Columns]
    size: int


def read(
    splits: Sequence[Split], options: ReadOptions, most_bytes: int | None
) -> Source | StoredSource:
    """Leaves the clients unread if they are many, or have over `most_bytes`."""
    path, size = splits[0].path, sum(split.size for split in splits)
    is_small = most_bytes is None or (
        size <= most_bytes and len(splits[0].ids) <= _MOST_CLIENTS
    )
    if is_small or options.client_column:
        limits.check_memory(size, path, "Keep its own clients, to read it by client.")
        parts = [
            gathered(((s.path, c, s.read(c)) for c in s.ids), options, s.path)
            for s in splits
        ]
        return array_dates.in_source(Source(*parts), options, path)
    stored = StoredSource(*(_stored(split, options) for split in splits))
    return array_dates.in_stored(stored, options, path)


def gathered(
    clients: Iterable[tuple[Path, str, Columns]], options: ReadOptions, where: Path
) -> Records:
    """Takes each client's file, id and arrays."""
    parts: list[Records] = []
    for path, client, arrays in clients:
        if arrays:
            records = _records(arrays, options, path, client, *parts[:1])
            parts.append(records.owned_by(np.full(len(records), client, object)))
    if not parts:
        raise errors.Error(f"{where} holds no records.")
    written = joined([Records(part.written) for part in parts]).columns
    owners = np.concatenate([np.asarray(part.owners) for part in parts])
    return Records(joined(parts).columns, owners, written=written)


def as_images(values: np.ndarray, side: int | None) -> np.ndarray:
    """Folds flat records into squares, grey or RGB, if they have that many values."""
    if side is None or values.ndim != 2 or values.dtype.kind not in "iuf":
        return values
    shapes = {side * side: (side, side), side * side * 3: (side, side, 3)}
    return values.reshape(len(values), *shapes.get(values.shape[1], values.shape[1:]))


def _stored(split: Split, options: ReadOptions) -> StoredClients:
    filled = ((c, arrays) for c in split.ids if (arrays := split.read(c)))
    first = gathered([(split.path, *next(filled, ("", {})))], options, split.path).take(
        np.arange(0)
    )
    form = Records(first.columns)

    def read(client: str) -> Records:
        if not (arrays := split.read(client)):
            return form
        return _records(arrays, options, split.path, client, form)

    return StoredClients(sorted(split.ids), read, form)


def _records(
    arrays: Columns,
    options: ReadOptions,
    path: Path,
    client: str,
    like: Records | None = None,
) -> Records:
    where = f"{path}, client {client!r}"
    records = from_arrays(arrays, options, where)
    if like is not None and _form(records) != _form(like):
        raise errors.Error(
            f"{where} has {_form(records)}, and the first client {_form(like)}. All "
            f"records need the same columns and shapes. {WAY_IN}"
        )
    return records


def _form(records: Records) -> str:
    return ", ".join(
        f"{name!r} as {'text' if is_text(values) else 'numbers'}"
        + (f" of shape {values.shape[1:]}" if values.ndim > 1 else "")
        for name, values in sorted(records.columns.items())
    )
