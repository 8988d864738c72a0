"""A data set's records with their schema, in memory or still in their files."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence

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
        columns = (records[name] for name in names)
        return digest(itertools.chain([names], columns, [self.owners]))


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
    first, *others = deliveries
    if others:
        train = _store(first, options)
        return Data(train, _store(others[0], like(options, train.schema)))
    if isinstance(first, ByClient) or not (found := split_column.find(first, options)):
        return Data(_store(first, options))
    name, parts = found
    ignored = [*options.ignore_columns, name]
    both = _rows(first, dataclasses.replace(options, ignore_columns=ignored))
    return Data(*map(both.only, parts))


def like(options: ReadOptions, columns: Schema) -> ReadOptions:
    """Returns the options for other records with those columns."""
    return dataclasses.replace(options, schema=columns, only_columns=frozenset(columns))


def whole(clients: ByClient) -> Sheet:
    if np.isfinite(clients.nbytes):
        advice = "Keep its own clients, to read it by client."
        limits.check_memory(int(clients.nbytes), clients.where, advice)
    return _gathered(clients, clients.ids)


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
    return _gathered(found, list(itertools.islice(filled, _SAMPLE_CLIENTS)))


def _gathered(found: ByClient, ids: Sequence[str]) -> Sheet:
    if not (sheet := found.gathered(ids)):
        raise errors.Error(f"{found.where} holds no records.")
    return sheet


def _check_columns(sheet: Sheet, options: ReadOptions) -> None:
    if not options.schema:  # Otherwise the flags name columns of the training data.
        options.check(sheet.columns, sheet.where)
    if all(n == options.client_column or options.ignores(n) for n in sheet.columns):
        raise errors.Error(
            f"{sheet.where} has no column to read. Its columns are "
            f"{listing(sheet.columns)}."
        )


def _store(found: Delivery, options: ReadOptions) -> Store:
    if isinstance(found, ByClient):
        return _clients(found, options)
    return _rows(found, options)


def _rows(found: Sheet | ByRow, options: ReadOptions) -> Rows:
    if isinstance(found, Sheet):
        _check_columns(found, options)
        owners = schema.owners(found, options)
        return Rows.of(*schema.read(found, options), owners)
    columns = _sampled_schema(found, options)
    settled = like(options, columns)

    def read(rows: np.ndarray | None, names: Collection[str] | None) -> Records:
        return schema.read(found.take(rows, list(names or columns)), settled)[1]

    owners = schema.owners(found.take(None, [options.client_column or ""]), options)
    return Rows(columns, found.count, owners, read, found.checksum)


def _sampled_schema(found: ByRow, options: ReadOptions) -> Schema:
    """The first record settles all columns but those that may be dates."""
    first = found.take(np.array([0]), None)
    _check_columns(first, options)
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
    return {name: columns[name] for name in names if name in columns}


def _clients(found: ByClient, options: ReadOptions) -> ClientSource:
    sample = _sample(found)
    _check_columns(sample, options)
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
