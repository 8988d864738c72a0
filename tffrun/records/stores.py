"""A data set's records with their schema, in memory or still in their files."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from tffrun import errors
from tffrun.records import limits, schema, sheets, split_names
from tffrun.records.options import ReadOptions, Schema
from tffrun.records.records import Records, digest, listing, plain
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

    def by_client(self, hands: dict[str, np.ndarray] | None = None) -> ClientSource:
        """Gives each client the rows in `hands`, or else those that it owns."""
        if hands is None:
            codes, sorted_ids = pd.factorize(self.owners, sort=True)
            ids, order = sorted_ids.tolist(), np.argsort(codes, kind="stable")
            sizes = np.bincount(codes)
        else:
            ids, order = list(hands), np.concatenate(list(hands.values()))
            sizes = np.array(list(map(len, hands.values())))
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
    train = _store(deliveries[0], options, checks_flags=not options.schema)
    if not deliveries[1:]:
        return _by_split_column(train, options)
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
    return size > options.most_bytes or len(splits[0].ids) > MOST_CLIENTS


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
    filled = (client for client in found.ids if found.read(client))
    if not (sample := found.gathered(list(itertools.islice(filled, _SAMPLE_CLIENTS)))):
        raise errors.Error(f"{found.where} holds no records.")
    check(sample)
    return _clients(found, sample, options)


def _rows(found: ByRow, first: Sheet, options: ReadOptions) -> Rows:
    names = list(first.columns)
    open_ = [
        n for n, v in first.columns.items() if _is_text(v) or n in options.date_columns
    ]
    first.columns.update(dict.fromkeys(open_))
    columns = dict(schema.read(first, options)[0])
    if open_:
        starts = np.linspace(0, max(found.count - _RECORDS_A_RUN, 0), _SAMPLE_RUNS)
        rows = starts.astype(int)[:, None] + np.arange(_RECORDS_A_RUN)
        sample = found.take(np.unique(np.minimum(rows, found.count - 1)), open_)
        columns |= schema.read(sample, options)[0]
    columns = {name: columns[name] for name in names if name in columns}
    settled = like(options, columns)

    def read(rows: np.ndarray | None, names: Collection[str] | None) -> Records:
        return schema.read(found.take(rows, list(names or columns)), settled)[1]

    owners = schema.owners(found.take(None, [options.client_column or ""]), options)
    return Rows(columns, found.count, owners, read, found.checksum)


def _clients(found: ByClient, sample: Sheet, options: ReadOptions) -> ClientSource:
    columns, first = schema.read(sample, options)
    nothing, settled = (
        Records(first.take(np.arange(0)).columns()),
        like(options, columns),
    )

    def read(ids: Sequence[str]) -> tuple[Records, np.ndarray]:
        if not (sheet := found.gathered(ids)):
            return nothing, np.zeros(len(ids), int)
        sizes = np.bincount(
            pd.Index(ids, object).get_indexer(sheet.owners), None, len(ids)
        )
        return schema.read(sheet, settled)[1], sizes

    return ClientSource(sorted(found.ids), columns, read, found.checksum)


def _by_split_column(store: Store, options: ReadOptions) -> Data:
    """A column that has only names such as `train` and `test` is the split."""
    if not (isinstance(store, Rows) and options.finds_layout):
        return Data(store)

    @functools.cache
    def split_of(cell: bytes) -> str | None:
        split, rest = split_names.parse(plain(cell))
        return None if rest else split

    kept = {*options.text_columns, *options.labels_among(store.schema), *options.schema}
    texts = [n for n, c in store.schema.items() if c.kind == "text" and not c.shape]
    first = store.read(np.array([0]), texts) if texts else Records({})
    for name in (n for n in texts if n not in kept and split_of(first[n][0])):
        codes, cells = pd.factorize(store.read(None, [name])[name])
        splits = list(map(split_of, cells))
        if split_names.TRAIN in splits and None not in splits and len(set(splits)) > 1:
            said = f"Column {name!r} says which records are held out. --text_columns"
            options.notes.say("split", name, f"{said}={name} makes it a feature.")
            others = {n: c for n, c in store.schema.items() if n != name}
            rest, each = (
                dataclasses.replace(store, schema=others),
                np.array(splits)[codes],
            )
            used = split_names.used(splits, options, f"Column {name!r}")
            return Data(*(rest.only(np.flatnonzero(each == split)) for split in used))
    return Data(store)


def _is_text(values: sheets.Values) -> bool:
    if isinstance(values, np.ndarray):
        return values.dtype.kind in "OSUM"
    return values is not None and values.type == pa.string()
