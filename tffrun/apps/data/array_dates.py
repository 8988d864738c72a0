"""Rewrites the dates in data that comes as arrays, in memory or in its files."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tffrun.apps.data import date_order, dates
from tffrun.apps.data.cells import Cells
from tffrun.apps.data.records import ReadOptions, Records, Source, is_text, joined
from tffrun.apps.data.stored import Stored, StoredClients, StoredRecords, StoredSource

# A sample of stored data decides which of its columns are dates.
_SAMPLE_CLIENTS = 5
_SAMPLE_RUNS = 20
_RECORDS_A_RUN = 25


def in_source(source: Source, options: ReadOptions, where: object) -> Source:
    train = _rewritten(source.train, options, lambda at: f"{where}, record {at}")
    if source.test is None:
        return Source(train)
    options = dataclasses.replace(options, known_dates=train.dates)
    test = _rewritten(source.test, options, lambda at: f"{where}, test record {at}")
    return Source(train, test)


def in_stored(
    source: StoredSource,
    options: ReadOptions,
    where: object,
    sample_ids: Sequence[str] = (),
) -> StoredSource:
    """Of stored clients, the sample is `sample_ids`, or else the first few."""
    train = source.train
    if not _candidates(train.form, options):
        return source
    if isinstance(train, StoredRecords):
        rows = _spread(len(train.index))
        sample = _rewritten(train.take(rows), options, _by_row(where, rows))
    else:
        ids = sample_ids or train.ids[:_SAMPLE_CLIENTS]
        parts = [train.read(client) for client in ids]
        owners = np.repeat(ids, list(map(len, parts)))
        sample = _rewritten(
            joined(parts), options, lambda at: f"{where}, client {owners[at - 1]!s}"
        )
    if not sample.dates:
        return source
    options = dataclasses.replace(options, known_dates=sample.dates)
    test = source.test and _lazily(source.test, options, where)
    return StoredSource(_lazily(train, options, where), test)


def _lazily(stored: Stored, options: ReadOptions, where: object) -> Stored:
    def rewritten(records: Records, place: Callable[[int], str]) -> Records:
        done = _rewritten(records, options, place)
        return dataclasses.replace(done, dates=options.known_dates or {})

    if isinstance(stored, StoredRecords):
        take = stored.take
        return dataclasses.replace(
            stored, take=lambda rows: rewritten(take(rows), _by_row(where, rows))
        )

    def read(client: str) -> Records:
        return rewritten(
            stored.read(client), lambda at: f"{where}, client {client!r}, record {at}"
        )

    return StoredClients(stored.ids, read, rewritten(stored.form, str))


def _spread(count: int) -> np.ndarray:
    starts = np.linspace(0, max(count - _RECORDS_A_RUN, 0), _SAMPLE_RUNS).astype(int)
    rows = starts[:, None] + np.arange(_RECORDS_A_RUN)
    return np.unique(np.minimum(rows, count - 1))


def _by_row(where: object, rows: np.ndarray) -> Callable[[int], str]:
    return lambda at: f"{where}, record {rows[at - 1] + 1}"


def _candidates(records: Records, options: ReadOptions) -> list[str]:
    return [
        name
        for name, values in records.columns.items()
        if values.ndim == 1
        and dates.is_allowed(name, records.columns, options)
        and (is_text(values) or dates.is_wanted(name, options))
    ]


def _rewritten(
    records: Records, options: ReadOptions, place: Callable[[int], str]
) -> Records:
    """`place` says where the record with a number, counted from 1, is."""

    def first(name: str, rows: np.ndarray) -> str:
        return f"{place(int(rows.argmax()) + 1)}, column {name!r}"

    columns, orders = dict(records.columns), {}
    for name in _candidates(records, options):
        if not len(records):
            columns[name] = np.empty(0, object)
        elif (cells := _cells(columns[name])) is not None:
            files = np.zeros(len(records), int)
            column = date_order.Column(
                name, cells, files, functools.partial(first, name)
            )
            if found := dates.read(column, options):
                columns[name], orders[name] = found.values, found.order
    return dataclasses.replace(records, columns=columns, dates=orders)


def _cells(values: np.ndarray) -> Cells | None:
    """Returns None for bytes that are not text."""
    cells = (
        pa.array(values, pa.large_binary()) if is_text(values) else values.astype(str)
    )
    try:
        text = pc.utf8_trim_whitespace(pc.cast(cells, pa.large_string()))
    except pa.ArrowInvalid:
        return None
    return Cells.alone(pa.chunked_array([text]))
