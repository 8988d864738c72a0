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
from tffrun.records import censoring, files, folders, stores
from tffrun.records.formats import excel, file_bytes
from tffrun.records.labelling import Labelling
from tffrun.records.options import Column, ReadOptions
from tffrun.records.records import Columns, Records, digest
from tffrun.records.sources import EVAL_FRACTION, ClientSource, Split
from tffrun.records.statistics import Question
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
        booleans: See `ReadOptions`.
    """

    columns: Sequence[str]
    labelling: Labelling
    rule: str
    fraction: float | None
    seed: int
    held_out: bool = False
    booleans: Sequence[str] = ReadOptions.booleans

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
        digest: Changes when the records do. It is empty for fewer than `min_count`.
    """

    def __init__(
        self, path: Path, options: ReadOptions, min_count: int, make_split: SplitMaker
    ) -> None:
        """Data without clients of its own is one client, named after its file."""
        self._path, self._min_count, self._make_split = path, min_count, make_split
        self._options = dataclasses.replace(options, defers_doubts=True)
        self._splits = _read(path, self._options)
        remembered = cachetools.cached(cachetools.LRUCache(16), lock=threading.Lock())
        self._selected = remembered(self._select)

        train = self._splits[0]
        self.schema = dict(train.schema)
        ids, starts, sizes = np.unique(
            np.asarray(train.owners), return_index=True, return_counts=True
        )
        self.sizes = dict(zip(ids.tolist(), sizes.tolist(), strict=True))
        self._starts = dict(zip(self.sizes, starts.tolist(), strict=True))
        # The digest of so few records would let a driver test guesses at them.
        contents = [each.digest() for each in self._splits if each.count >= min_count]
        self.digest = digest([self.sizes, contents]) if contents else ""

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
            return {"schema": {name: vars(self._told(name)) for name in self.schema}}
        chosen = Selection.parse(selection)
        parts = self._parts(chosen)
        source = parts.part(chosen)
        if not question:
            sizes = source.read(source.ids)[1].tolist()
            return {
                "min_count": self._min_count,
                "sizes": dict(zip(source.ids, sizes, strict=True)),
                "is_small": parts.is_small,
                "sparse": parts.sparse,
                "unlabelled": parts.unlabelled,
                "has_own_split": parts.has_own_split,
            }
        label = chosen.labelling.label
        asked = Question(**json.loads(question) | {"label": label})
        found, rare = censoring.measure(
            asked, parts.train, parts.held_out, self._min_count, chosen.held_out
        )
        return {
            "min_count": self._min_count,
            "statistics": found.to_json(),
            "rare": rare,
            "rare_label": label if label in asked.counted and rare[label] else None,
        }

    def _told(self, name: str) -> Column:
        column = self.schema[name]
        return dataclasses.replace(
            column,
            doubt=column.doubt
            and "its own log says why",  # The reason quotes a record.
            missing=tuple(self._options.missing_codes(name, self.schema)),
        )

    def _parts(self, selection: Selection) -> _Selected:
        return self._selected(str(dataclasses.replace(selection, held_out=False)))

    def _select(self, text: str) -> _Selected:
        selection = Selection.parse(text)
        labelling, splits = selection.labelling, self._splits
        if list(selection.booleans) == [word.lower() for word in ReadOptions.booleans]:
            options = dataclasses.replace(self._options, booleans=selection.booleans)
            splits = _read(self._path, options)
        has_labels = splits[-1].schema.keys() >= {*labelling.parts}
        if selection.fraction is not None or not has_labels:
            splits = splits[:1]
        if absent := [
            name for name in selection.columns if name not in splits[-1].schema
        ]:
            raise errors.Error(f"The held-out data has no column {absent[0]!r}.")
        columns = {name: self.schema[name] for name in selection.columns}
        unlabelled: list[int] = []
        labelled: list[Any] = [
            labelling.applied(
                dataclasses.replace(each, schema=columns), unlabelled.append
            )
            for each in splits
        ]
        parts = [each.by_client() for each in labelled]
        if len(parts) == 1:
            fraction = (
                EVAL_FRACTION if selection.fraction is None else selection.fraction
            )
            split = self._make_split(selection.rule, fraction, selection.seed)
            parts = [parts[0].part(split, held_out=each) for each in (False, True)]

        records = parts[0].read(parts[0].ids)[0]
        is_small = censoring.origins(records) < self._min_count
        sparse = []
        if not is_small:
            sparse = censoring.sparse(
                records, parts[0].schema, labelling, self._min_count
            )
        train, held_out = (censoring.emptied(each, sparse, labelling) for each in parts)
        return _Selected(
            train, held_out, is_small, sparse, sum(unlabelled), len(splits) > 1
        )


def _read(path: Path, options: ReadOptions) -> list[Rows]:
    with files.explained(path):
        data = stores.opened(folders.deliver(path, options), options)
    name = file_bytes.unpacked(excel.file_of(path).resolve()).stem
    return [_sorted(each, name) for each in (data.train, data.test) if each]


def _sorted(store: Any, name: str) -> Rows:
    """Returns the records in the order of their clients' ids."""
    if store.owners is None:
        return dataclasses.replace(store, owners=np.full(store.count, name, object))
    source = store.by_client()
    records, sizes = source.read(source.ids)
    owners = np.repeat(np.array(source.ids, object), sizes)
    return Rows.of(store.schema, Records(records.columns(store.schema)), owners)
