"""Reads the SQLite files of TFF's `SqlClientData`."""

import contextlib
import functools
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from tffrun import errors
from tffrun.records import split_names
from tffrun.records.formats import examples, file_bytes
from tffrun.records.options import WAY_IN, ReadOptions
from tffrun.records.records import listing
from tffrun.records.sheets import ByClient, Sheet

SUFFIXES = (".sqlite", ".sqlite3", ".db")

# Rows are found by their numbers, since a file need not have an index.
_CLIENTS = """
    SELECT client_id, min(rowid), max(rowid),
        CASE WHEN max(rowid) - min(rowid) >= count(*) THEN group_concat(rowid) END
    FROM examples WHERE split_name IS ? GROUP BY client_id
"""


def deliver(path: Path, options: ReadOptions) -> list[ByClient]:
    """The training split, and any test split. Each read opens the file anew."""
    size = path.stat().st_size
    with _opened(path) as database:
        tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        if ("examples",) not in tables.fetchall():
            raise sqlite3.Error("it has no table 'examples'")
        found = database.execute("SELECT DISTINCT split_name FROM examples")
        used = _chosen([name for (name,) in found], path, options)
        return [
            _split(path, database.execute(_CLIENTS, [name]), options, size // len(used))
            for name in used
        ]


def _chosen(names: list[object], path: Path, options: ReadOptions) -> list[object]:
    if not names:
        raise errors.Error(f"{path} holds no records.")
    if len(names) == 1:
        return names
    sets: dict[str, dict[str | None, object]] = {}
    for name in names:
        split, rest = split_names.parse(str(name))
        sets.setdefault(rest, {})[split] = name
    whole = [rest for rest, splits in sets.items() if split_names.TRAIN in splits]
    if "digits_only" in whole:  # Of EMNIST's two sets, TFF's loader gives this one.
        whole = ["digits_only"]
    if len(whole) != 1:
        raise errors.Error(
            f"{path} has the splits {listing(names)}. Expected one named train. "
            f"{WAY_IN}"
        )
    splits = sets[whole[0]]
    return [splits[split] for split in split_names.used(splits, options, path)]


def _split(
    path: Path, clients: sqlite3.Cursor, options: ReadOptions, size: int
) -> ByClient:
    rows = {
        str(client): f"IN ({scattered})" if scattered else f"BETWEEN {first} AND {last}"
        for client, first, last, scattered in clients
    }

    def read(client: str) -> Sheet:
        with _opened(path) as database:
            found = database.execute(
                "SELECT CAST(serialized_example_proto AS BLOB) FROM examples "
                f"WHERE rowid {rows[client]} ORDER BY rowid"
            )
            serialised = [example for (example,) in found]
        return examples.sheet(serialised, options, f"{path}, client {client!r}")

    checksum = functools.partial(file_bytes.checksum, [path])
    return ByClient(sorted(rows), read, str(path), size, checksum)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        address = f"{path.resolve().as_uri()}?mode=ro"
        with contextlib.closing(sqlite3.connect(address, uri=True)) as database:
            yield database
    except (sqlite3.Error, UnicodeError) as error:
        raise errors.Error(
            f"{path} is not a SQLite file of TFF's SqlClientData: {error}. {WAY_IN}"
        ) from None
