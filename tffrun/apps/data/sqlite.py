"""Reads the SQLite files of TFF's `SqlClientData`."""

import contextlib
import logging
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from tffrun import errors
from tffrun.apps.data import by_client, examples
from tffrun.apps.data.records import WAY_IN, Columns, ReadOptions, listing

_log = logging.getLogger(__name__)

SUFFIXES = (".sqlite", ".sqlite3", ".db")

_HELD_OUT = ("test", "heldout", "validation", "valid", "val")
# Rows are found by their numbers, since a file need not have an index.
_CLIENTS = """
    SELECT client_id, min(rowid), max(rowid),
        CASE WHEN max(rowid) - min(rowid) >= count(*) THEN group_concat(rowid) END
    FROM examples WHERE split_name IS ? GROUP BY client_id
"""


def splits(path: Path, options: ReadOptions) -> list[by_client.Split]:
    """The training split, and any test split. Each read opens the file anew."""
    size = path.stat().st_size
    with _opened(path) as database:
        tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        if ("examples",) not in tables.fetchall():
            raise sqlite3.Error("it has no table 'examples'")
        found = database.execute("SELECT DISTINCT split_name FROM examples")
        used = _chosen([name for (name,) in found], path)
        return [
            _split(path, database.execute(_CLIENTS, [name]), options, size // len(used))
            for name in used
        ]


def _chosen(names: list[object], path: Path) -> list[object]:
    if not names:
        raise errors.Error(f"{path} holds no records.")
    if len(names) == 1:
        return names
    by_name = {str(name).lower(): name for name in names}
    sets = [n.removesuffix("train") for n in by_name if n.endswith("train")]
    if "digits_only_" in sets:  # Of EMNIST's two sets, TFF's loader gives this one.
        sets = ["digits_only_"]
    if len(sets) != 1:
        raise errors.Error(
            f"{path} has the splits {listing(names)}. Expected one named train. "
            + WAY_IN
        )
    wanted = [sets[0] + name for name in ("train", *_HELD_OUT)]
    used = [by_name[name] for name in wanted if name in by_name][:2]
    if others := [name for name in names if name not in used]:
        _log.warning(
            "%s: read the splits %s, not %s.", path, *map(listing, (used, others))
        )
    return used


def _split(
    path: Path, clients: sqlite3.Cursor, options: ReadOptions, size: int
) -> by_client.Split:
    rows = {
        str(client): f"IN ({scattered})" if scattered else f"BETWEEN {first} AND {last}"
        for client, first, last, scattered in clients
    }

    def read(client: str) -> Columns:
        with _opened(path) as database:
            found = database.execute(
                "SELECT CAST(serialized_example_proto AS BLOB) FROM examples "
                f"WHERE rowid {rows[client]} ORDER BY rowid"
            )
            serialised = [example for (example,) in found]
        return examples.columns(serialised, options, f"{path}, client {client!r}")

    return by_client.Split(path, sorted(rows), read, size)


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
