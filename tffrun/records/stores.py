"""A data set's records with their schema, in memory or still in their files."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tffrun import errors
from tffrun.records import limits, schema, sheets, split_column
from tffrun.records.options import ReadOptions, Schema
from tffrun.records.records import Records, digest, listing
from tffrun.records.sheets import ByClient, ByRow, Delivery, Sheet
from tffrun.records.sources import ClientSource

MOST_CLIENTS = 10_000  # To read one by one before the first round.

# A sample of large data decides which of its text columns are dates.
_SAMPLE_CLIENTS, _SAMPLE_RUNS, _RECORDS_A_RUN = 5, 20, 25


@dataclasses.dataclass(frozen=True)
class Rows:
    """Records that can be read by their numbers.

    Attributes:
        owners: The id of each one's client, if the data has clients of its own.
        read: Reads some rows, or all for None, of some columns, or all for None.
        checksum: Of the files, if the records stay there. Otherwise it is None.
    """

    schema: Schema
    count: int
    owners: np.ndarray | None
    read: Callable[[np.ndarray | None, Collection[str] | None], Records]
    checksum: Callable[[], object] | None = None

    @classmethod
    def of(cls, columns: Schema, records: Records, owners: np.ndarray | None) -> "Rows":
        def read(rows: np.ndarray | None, _: Collection[str] | None) -> Records:
            return records if rows is None else records.take(rows)

        return cls(columns, len(records), owners, read)

    def only(self, rows: np.ndarray) -> "Rows":
        def read(some: np.ndarray | None, names: Collection[str] | None) -> Records:
            if some is None and names is not None:
                return self.read(None, names).take(rows)
            return self.read(rows if some is None else rows[some], names)

        owners = None if self.owners is None else self.owners[rows]
        return Rows(self.schema, len(rows), owners, read, self.checksum)

    def by_client(self, dealt: dict[str, np.ndarray] | None = None) -> ClientSource:
        """Gives each client the rows in `dealt`, or else those that it owns."""
        if dealt is None:
            codes, sorted_ids = pd.factorize(self.owners, sort=True)
            ids, order = sorted_ids.tolist(), np.argsort(codes, kind="stable")
            sizes = np.bincount(codes)
        else:
            ids, order = list(dealt), np.concatenate(list(dealt.values()))
            sizes = np.array(list(map(len, dealt.values())))
        bounds, places = np.concatenate([[0], np.cumsum(sizes)]), pd.Index(ids, object)

        def read(some: Sequence[str]) -> tuple[Records, np.ndarray]:
            at = places.get_indexer(some)
            own = sizes[at]
            within = np.arange(own.sum()) - np.repeat(np.cumsum(own) - own, own)
            return self.read(order[np.repeat(bounds[at], own) + within], None), own

        return ClientSource(ids, self.schema, read, self.checksum)

    def digest(self) -> str:
        """Of records in memory. It is the same whichever format they came from."""
        records, names = self.read(None, None), sorted(self.schema)
        parts = (records[name] for name in names)
        return digest(part for each in ([names], parts, [self.owners]) for part in each)


Store = Rows | ClientSource


@dataclasses.dataclass(frozen=True)
class Data:
    """A data set, with the records that it sets apart for testing, if any."""

    train: Store
    test: Store | None = None


def is_in_memory(store: Store) -> bool:
    return isinstance(store, Rows) and store.checksum is None


def opened(deliveries: Sequence[Delivery], options: ReadOptions) -> Data:
    """Settles the schema on the first delivery, and reads any second one by it."""
    by_client = [each for each in deliveries if isinstance(each, ByClient)]
    if by_client and not _stays(by_client, options):
        deliveries = list(map(whole, by_client))
    first = deliveries[0]
    is_whole = not (deliveries[1:] or isinstance(first, ByClient))
    if is_whole and (found := split_column.find(first, options)):  # type: ignore[arg-type]
        name, parts = found
        ignored = [*options.ignore_columns, name]
        options = dataclasses.replace(options, ignore_columns=ignored)
        both: Any = _store(first, options, checks_flags=not options.schema)
        return Data(*map(both.only, parts))
    train = _store(first, options, checks_flags=not options.schema)
    if not deliveries[1:]:
        return Data(train)
    return Data(train, _store(deliveries[1], like(options, train.schema)))


def like(options: ReadOptions, columns: Schema) -> ReadOptions:
    """Returns the options for other records with those columns."""
    return dataclasses.replace(options, schema=columns, only_columns=frozenset(columns))


def whole(clients: ByClient) -> Sheet:
    if np.isfinite(clients.nbytes):
        advice = "Keep its own clients, to read it by client."
        limits.check_memory(int(clients.nbytes), clients.where, advice)
    if not (sheet := clients.gathered(clients.ids)):
        raise errors.Error(f"{clients.where} holds no records.")
    return sheet


def _stays(splits: Sequence[ByClient], options: ReadOptions) -> bool:
    # With --client_column, any of the file's clients may hold any owner's records.
    if options.most_bytes is None or options.client_column or not options.keeps_clients:
        return False
    size = sum(split.nbytes for split in splits)
    if size <= options.most_bytes and len(splits[0].ids) <= MOST_CLIENTS:
        return False
    # Only all records together show whether a column holds some of them out.
    return bool(splits[1:]) or not any(
        split_column.candidates(_sample(splits[0]), options)
    )


def _sample(found: ByClient) -> Sheet:
    filled = (client for client in found.ids if found.read(client))
    if not (sample := found.gathered(list(itertools.islice(filled, _SAMPLE_CLIENTS)))):
        raise errors.Error(f"{found.where} holds no records.")
    return sample


def _store(
    found: Delivery, options: ReadOptions, *, checks_flags: bool = False
) -> Store:
    def check(sheet: Sheet) -> None:
        if checks_flags:
            options.check(sheet.columns, sheet.where)
        if not any(
            name != options.client_column and not options.ignores(name)
            for name in sheet.columns
        ):
            raise errors.Error(
                f"{sheet.where} has no column to read. Its columns are "
                f"{listing(sheet.columns)}."
            )

    if isinstance(found, Sheet):
        check(found)
        owners = schema.owners(found, options)
        return Rows.of(*schema.read(found, options), owners)
    if isinstance(found, ByRow):
        check(first := found.take(np.array([0]), None))
        return _rows(found, first, options)
    check(sample := _sample(found))
    return _clients(found, sample, options)


def _rows(found: ByRow, first: Sheet, options: ReadOptions) -> Rows:
    names = list(first.columns)
    undecided = [
        n
        for n, v in first.columns.items()
        if sheets.is_text(v) or n in options.date_columns
    ]
    first.columns.update(dict.fromkeys(undecided))
    columns = dict(schema.read(first, options)[0])
    if undecided:
        starts = np.linspace(0, max(found.count - _RECORDS_A_RUN, 0), _SAMPLE_RUNS)
        rows = starts.astype(int)[:, None] + np.arange(_RECORDS_A_RUN)
        sample = found.take(np.unique(np.minimum(rows, found.count - 1)), undecided)
        columns |= schema.read(sample, options)[0]
    columns = {name: columns[name] for name in names if name in columns}
    settled = like(options, columns)

    def read(rows: np.ndarray | None, names: Collection[str] | None) -> Records:
        return schema.read(found.take(rows, list(names or columns)), settled)[1]

    owners = schema.owners(found.take(None, [options.client_column or ""]), options)
    return Rows(columns, found.count, owners, read, found.checksum)


def _clients(found: ByClient, sample: Sheet, options: ReadOptions) -> ClientSource:
    columns, first = schema.read(sample, options)
    nothing = Records(first.take(np.arange(0)).columns())
    settled = like(options, columns)

    def read(ids: Sequence[str]) -> tuple[Records, np.ndarray]:
        if not (sheet := found.gathered(ids)):
            return nothing, np.zeros(len(ids), int)
        sizes = np.bincount(
            pd.Index(ids, object).get_indexer(sheet.owners), minlength=len(ids)
        )
        return schema.read(sheet, settled)[1], sizes

    return ClientSource(sorted(found.ids), columns, read, found.checksum)
