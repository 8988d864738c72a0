"""The records that a worker holds, and what it tells a driver about them.

The driver sends no graph to survey them, only a `Question`. So it is this code, on the
site's own host, that decides what is too rare to be told.
"""

import bisect
import dataclasses
import json
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cachetools
import numpy as np

from tffrun import errors
from tffrun.records import files, folders, statistics, stores
from tffrun.records.formats import excel, file_bytes
from tffrun.records.labelling import Labelling
from tffrun.records.options import ReadOptions
from tffrun.records.records import Columns, Records, digest, is_missing, is_text, joined
from tffrun.records.sources import EVAL_FRACTION, ClientSource, Split
from tffrun.records.statistics import Question, Statistics
from tffrun.records.stores import Rows

# Takes the name of a rule, the share to hold out and the seed.
SplitMaker = Callable[[str, float, int], Split]


@dataclasses.dataclass(frozen=True)
class Selection:
    """The training or the held-out records of a run. It travels as JSON.

    Attributes:
        columns: Those that the run reads.
        fraction: The share to hold out. With None, a site's own test split is held out
            if it has one, or else `EVAL_FRACTION`.
    """

    columns: Sequence[str]
    labelling: Labelling
    rule: str
    fraction: float | None
    seed: int
    held_out: bool = False

    def __str__(self) -> str:
        return json.dumps(dataclasses.asdict(self), sort_keys=True)

    @classmethod
    def parse(cls, text: str) -> "Selection":
        content = json.loads(text)
        return cls(**content | {"labelling": Labelling(**content["labelling"])})


@dataclasses.dataclass(frozen=True)
class _Selected:
    """Both parts of a `Selection`.

    Attributes:
        is_small: Whether there are fewer than `min_count` training records. If not,
        sparse: has the columns that some of those fill, but fewer than that.
    """

    train: ClientSource
    held_out: ClientSource
    is_small: bool
    sparse: list[str]
    unlabelled: int
    has_own_split: bool

    def part(self, selection: Selection) -> ClientSource:
        return self.held_out if selection.held_out else self.train


class Site:
    """Any thread may use it.

    Attributes:
        sizes: The number of records of each client, without any test split.
        digest: Changes when the records do.
    """

    def __init__(
        self, path: Path, options: ReadOptions, min_count: int, make_split: SplitMaker
    ) -> None:
        """Data without clients of its own is one client, named after its file."""
        options = dataclasses.replace(options, defers_doubts=True)
        with files.explained(path):
            data = stores.opened(folders.deliver(path, options), options)
        name = file_bytes.unpacked(excel.file_of(path).resolve()).stem
        self._splits = [_sorted(s, name) for s in (data.train, data.test) if s]
        self._min_count, self._make_split = min_count, make_split
        self._selected = cachetools.cached(
            cachetools.LRUCache(4), lock=threading.Lock()
        )(self._select)

        train = self._splits[0]
        self.schema = dict(sorted(train.schema.items()))
        ids, starts, sizes = np.unique(np.asarray(train.owners), True, False, True)
        self.sizes = dict(zip(ids.tolist(), sizes.tolist(), strict=True))
        self._starts = dict(zip(self.sizes, starts.tolist(), strict=True))
        # The digest of so few records would let a driver test guesses at them.
        contents = [
            split.digest() for split in self._splits if split.count >= min_count
        ]
        self.digest = digest([self.sizes, contents])

    def records(self, client: str, selection: str = "") -> Columns:
        """Returns a client's columns: all of its records, or those of a `Selection`."""
        if selection:
            chosen = Selection.parse(selection)
            source = self._parts(chosen).part(chosen)
            at = bisect.bisect_left(source.ids, client)
            if client in source.ids[at : at + 1]:
                return source.read([client])[0].columns(source.schema)
        elif client in self.sizes:
            records, start = self._splits[0].read(None, None), self._starts[client]
            return {
                n: records[n][start : start + self.sizes[client]] for n in self.schema
            }
        raise errors.Error(f"This worker has no client {client!r}.")

    def answer(self, selection: str, question: str) -> dict[str, Any]:
        """Returns what may be told, as JSON takes it.

        Without a selection that is the schema, and without a question the clients'
        sizes. `rare` counts the values that were too rare, of each column. Those of
        the label are told all the same, and `rare_label` asks the caller to object.
        """
        if not selection:
            # The reason for a doubt quotes a record.
            columns = {
                n: dataclasses.replace(c, doubt=c.doubt and "its own log says why")
                for n, c in self.schema.items()
            }
            return {"schema": {name: vars(column) for name, column in columns.items()}}
        chosen = Selection.parse(selection)
        parts = self._parts(chosen)
        source = parts.part(chosen)
        records, sizes = source.read(source.ids)
        told = {"min_count": self._min_count}
        if not question:
            facts = {
                k: v for k, v in vars(parts).items() if not isinstance(v, ClientSource)
            }
            return (
                told
                | facts
                | {"sizes": dict(zip(source.ids, sizes.tolist(), strict=True))}
            )
        asked = Question(**json.loads(question))
        found, rare = self._censored(records, source, asked, parts, chosen)
        label = chosen.labelling.label
        is_rare = label in asked.counted and rare[label]
        return told | {
            "statistics": found.to_json(),
            "rare": rare,
            "rare_label": label if is_rare else None,
        }

    def _censored(
        self,
        records: Records,
        source: ClientSource,
        question: Question,
        parts: _Selected,
        selection: Selection,
    ) -> tuple[Statistics, dict[str, int]]:
        least, label = self._min_count, selection.labelling.label
        # Of the label, one kind of count at a time: that of its classes or its tokens.
        tokenized = [
            name for name in question.tokenized if name not in question.counted
        ]
        question = dataclasses.replace(question, label=label, tokenized=tokenized)
        found = statistics.measure(records, source.schema, question, max(least, 5))
        having = statistics.records_with(records, question)
        if label in question.counted:  # A class is rare among all labelled records.
            of_label = dataclasses.replace(question, counted=[label], tokenized=())
            every = [s.read(s.ids)[0] for s in (parts.train, parts.held_out)]
            names = filter(None, [label, question.padded_by])
            both = joined(
                [Records(each.columns(names)) for names in [[*names]] for each in every]
            )
            having |= statistics.records_with(both, of_label)

        rare, is_small = {}, _origins(records) < least
        for name, each in having.items():
            rare[name] = sum(count < least for count in each.values())
            if name != label or name in tokenized:
                counts = found.counts[name].items()
                found.counts[name] = {v: n for v, n in counts if each[v] >= least}
            elif is_small:  # The labels of so few records would be each one's own.
                found.counts[name] = dict.fromkeys(each, 0)
        if is_small or selection.held_out:  # The mean of one cell is that cell.
            found = Statistics(counts=found.counts)
        return found, rare

    def _parts(self, selection: Selection) -> _Selected:
        return self._selected(str(dataclasses.replace(selection, held_out=False)))

    def _select(self, text: str) -> _Selected:
        selection, unlabelled = Selection.parse(text), [0]
        has_own = selection.fraction is None and bool(self._splits[1:])
        read = [
            dataclasses.replace(
                split, schema={n: self.schema[n] for n in selection.columns}
            )
            for split in self._splits[: 1 + has_own]
            if all(name in split.schema for name in selection.labelling.parts)
        ]
        labelled: list[Any] = [
            selection.labelling.applied(s, unlabelled.append) for s in read
        ]
        train, *test = (each.by_client() for each in labelled)
        if not test:
            fraction = (
                EVAL_FRACTION if selection.fraction is None else selection.fraction
            )
            split = self._make_split(selection.rule, fraction, selection.seed)
            train, *test = (train.part(split, held_out=each) for each in (False, True))

        records, least = train.read(train.ids)[0], self._min_count
        is_small = _origins(records) < least
        filled = _filled(records, train, selection.labelling)
        sparse = (
            [] if is_small else sorted(n for n, c in filled.items() if 0 < c < least)
        )
        parts = [_emptied(s, sparse, selection.labelling) for s in (train, *test)]
        return _Selected(
            parts[0], parts[1], is_small, sparse, sum(unlabelled), len(labelled) > 1
        )


def _sorted(store: Any, name: str) -> Rows:
    """Returns the records in the order of their clients' ids."""
    if store.owners is None:
        return dataclasses.replace(store, owners=np.full(store.count, name, object))
    source = store.by_client()
    records, sizes = source.read(source.ids)
    owners = np.repeat(np.array(source.ids, object), sizes)
    return Rows.of(store.schema, Records(records.columns(store.schema)), owners)


def _origins(records: Records) -> int:
    """Counts the records that these were cut from."""
    if statistics.ORIGIN in records.arrays:
        return len(np.unique(records[statistics.ORIGIN]))
    return len(records)


def _filled(
    records: Records, source: ClientSource, labelling: Labelling
) -> dict[str, int]:
    """Counts the records that have a value, in each column of single values."""
    single = {n: records[n] for n, column in source.schema.items() if not column.shape}
    if labelling.parts[1:]:
        single |= dict(zip(labelling.parts, records[labelling.label].T, strict=True))
    return {name: int(np.sum(~is_missing(values))) for name, values in single.items()}


def _emptied(
    source: ClientSource, names: list[str], labelling: Labelling
) -> ClientSource:
    def read(ids: Sequence[str]) -> tuple[Records, np.ndarray]:
        records, sizes = source.read(ids)
        columns = records.columns()
        for name in names:
            if name in columns:
                gap = b"" if is_text(columns[name]) else np.nan
                columns[name] = np.full_like(columns[name], gap)
            else:
                label = columns[labelling.label] = columns[labelling.label].copy()
                label[:, list(labelling.parts).index(name)] = np.nan
        return Records(columns), sizes

    return dataclasses.replace(source, read=read) if names else source
