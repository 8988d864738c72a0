"""The records that a worker holds, and what it tells a driver about them.

The driver sends no graph to survey them, only a `Question`. So it is this code, on the
site's own host, that decides what is too rare to be told.
"""

import collections
import dataclasses
import functools
import json
import threading
from collections.abc import Callable, MutableMapping
from pathlib import Path
from typing import Any

import cachetools
import numpy as np

from tffrun import errors
from tffrun.records import (
    agreement,
    censoring,
    files,
    folders,
    private_statistics,
    stores,
)
from tffrun.records.censoring import Parts
from tffrun.records.formats import excel, file_bytes
from tffrun.records.labelling import ORIGIN
from tffrun.records.options import Column, ReadOptions
from tffrun.records.records import Columns, Records, digest
from tffrun.records.selection import Selection
from tffrun.records.sources import EVAL_FRACTION, ClientSource, Split
from tffrun.records.statistics import Question, Statistics
from tffrun.records.stores import Rows

_SURVEYS_KEPT = 64

# Takes the name of a rule, the share to hold out and the seed.
SplitMaker = Callable[[str, float, int], Split]


class Site:
    """Selects and splits records, and has `censoring` cut them. Any thread may use it.

    Attributes:
        sizes: The number of records of each client, without any test split.
        digest: Changes when the records do. It is empty for fewer than `min_count`.
    """

    def __init__(
        self,
        path: Path,
        options: ReadOptions,
        min_count: int,
        make_split: SplitMaker,
        *,
        is_guarded: bool = False,
        salt: str = "",
    ) -> None:
        """Data without clients of its own is one client, named after its file.

        If it `is_guarded`, a client of fewer than `min_count` records gets another id,
        and a site with fewer than that tells nothing of their values. A secret `salt`
        keeps a driver from testing guesses against the digest.
        """
        self._path, self._min_count, self._make_split = path, min_count, make_split
        self._options = dataclasses.replace(options, defers_doubts=True)
        self._splits, self._is_guarded = _read(path, self._options), is_guarded
        self._selected = functools.lru_cache(16)(self._select)
        # A driver repeats a question at once: for its outline, then for its numbers.
        self._measured = functools.lru_cache(1)(self._measure)
        self._surveys: MutableMapping[tuple[str, str], Statistics]
        self._surveys = cachetools.FIFOCache(_SURVEYS_KEPT)
        self._surveying = threading.Lock()

        train = self._splits[0]
        self.schema = dict(train.schema)
        ids, starts, sizes = np.unique(
            np.asarray(train.owners), return_index=True, return_counts=True
        )
        own = dict(zip(ids.tolist(), sizes.tolist(), strict=True))
        # The digest of so few records would let a driver test guesses at them.
        contents = [each.digest() for each in self._splits if each.count >= min_count]
        self.digest = digest([own, contents, *filter(None, [salt])]) if contents else ""

        everyone = collections.Counter(
            id_ for s in self._splits for id_ in np.asarray(s.owners)
        )
        few = [id_ for id_, count in sorted(everyone.items()) if count < min_count]
        hidden = few if is_guarded and len(everyone) > 1 else []
        self._aliases = {id_: f"(client {n})" for n, id_ in enumerate(hidden, 1)}
        self._ids = {self._aliases.get(id_, id_): id_ for id_ in everyone}
        self.sizes = self._aliased(own)
        self._starts = dict(zip(self.sizes, starts.tolist(), strict=True))

    def records(self, client: str, selection: str = "") -> Columns:
        """Returns a client's columns: all of its records, or those of a `Selection`."""
        if selection:
            chosen = Selection.parse(selection)
            parts = self._parts(chosen)
            if client in parts.counts[chosen.held_out]:
                return censoring.of_client(parts, chosen, self._ids[client])
        elif client in self.sizes:
            records, start = self._splits[0].read(None, None), self._starts[client]
            return {
                n: records[n][start : start + self.sizes[client]] for n in self.schema
            }
        raise errors.Error(f"This worker has no client {client!r}.")

    def own_id(self, client: str) -> str:
        """Returns the id that the site's data has for a client which a driver names."""
        return self._ids.get(client, client)

    def count(self, clients: set[str] | None, selection: str) -> int:
        """Counts the records that `records` would read for these clients, or all."""
        counts = self.sizes
        if selection:
            chosen = Selection.parse(selection)
            counts = self._parts(chosen).counts[chosen.held_out]
        return sum(counts.get(client, 0) for client in clients or counts)

    def answer(
        self,
        selection: str,
        question: str,
        pooled: str = "",
        *,
        tells_spreads: bool = True,
    ) -> dict[str, Any]:
        """Returns what may be told. JSON takes all of it but the `statistics`.

        Without a selection that is the schema, and without a question the clients'
        sizes. `rare` counts the values that were too rare, of each column. Those of
        the label are told all the same, and `rare_label` asks the caller to object.
        With `pooled`, the statistics are compared with that, and only `findings` told,
        or the rough `spreads` of the columns that stand out.
        """
        if not selection:
            return {"schema": {n: vars(self._told_of_column(n)) for n in self.schema}}
        if not question:
            return self._told_of_clients(Selection.parse(selection))
        _, asked = _parsed(selection, question)
        if asked.privacy:
            found = self._surveys[selection, question]
            rare = dict.fromkeys(asked.counted, 0)
        else:
            found, rare = self._measured(selection, question)
        label = asked.label
        told = {
            "min_count": self._min_count,
            "rare": rare,
            "rare_label": label if label in asked.counted and rare[label] else None,
        }
        if not pooled:
            return told | {"statistics": found}
        own, others = agreement.roughened(found), agreement.Pooled(**json.loads(pooled))
        if others.asks_for_spreads:
            unusual = agreement.standing_out(own, others) if tells_spreads else {}
            return told | {"spreads": unusual}
        findings = agreement.findings(own, others, label, tells_spreads=tells_spreads)
        return told | {"findings": list(findings)}

    def survey(self, selection: str, question: str, charge: Callable[[], None]) -> None:
        """Calls `charge` and makes a private survey for `answer`, unless it has."""
        chosen, asked = _parsed(selection, question)
        with self._surveying:
            if (selection, question) in self._surveys:
                return
            charge()
            parts, found = self._parts(chosen), Statistics()
            if not parts.is_small:
                records, sizes = parts.train.read(parts.train.ids)
                found = private_statistics.measure(
                    records, sizes, parts.train.schema, asked, self._min_count
                )
            self._surveys[selection, question] = found

    def _measure(
        self, selection: str, question: str
    ) -> tuple[Statistics, dict[str, int]]:
        chosen, asked = _parsed(selection, question)
        parts = self._parts(chosen)
        if chosen.dp_unit:
            raise errors.Error("A private run's records have only a noisy survey.")
        found, rare = censoring.measure(parts, chosen, asked)
        if parts.is_small and self._is_guarded:  # It takes no part in the run.
            return Statistics(), dict.fromkeys(rare, 0)
        return found, rare

    def _aliased(self, by_id: dict[str, int]) -> dict[str, int]:
        return {self._aliases.get(id_, id_): value for id_, value in by_id.items()}

    def _told_of_column(self, name: str) -> Column:
        column = self.schema[name]
        doubt = column.doubt and "its own log says why"  # The reason quotes a record.
        missing = tuple(self._options.missing_codes(name, self.schema))
        return dataclasses.replace(column, doubt=doubt, missing=missing)

    def _told_of_clients(self, selection: Selection) -> dict[str, Any]:
        parts = self._parts(selection)
        source, counts = parts.part(selection), parts.counts[selection.held_out]
        lengths = source.read(source.ids)[1].tolist()
        sizes = self._aliased(dict(zip(source.ids, lengths, strict=True)))
        return {
            "min_count": self._min_count,
            "sizes": sizes,
            "counts": {id_: n for id_, n in counts.items() if n != sizes[id_]},
            "is_small": parts.is_small,
            "sparse": list(parts.sparse),
            "far": list(parts.far),
            "unlabelled": parts.unlabelled,
            "has_own_split": parts.has_own_split,
        }

    def _parts(self, selection: Selection) -> Parts:
        return self._selected(
            str(dataclasses.replace(selection, held_out=False, sums=(), dp_sgd=None))
        )

    def _select(self, text: str) -> Parts:
        selection = Selection.parse(text)
        if selection.categories or selection.is_amount:
            surveyed = dataclasses.replace(selection, categories=(), is_amount=False)
            return censoring.for_the_model(self._parts(surveyed), selection)
        return censoring.for_the_survey(self._uncut(selection), selection)

    def _uncut(self, selection: Selection) -> Parts:
        """Labels and splits the records."""
        labelling, splits = selection.labelling, self._splits
        if list(selection.booleans) == [word.lower() for word in ReadOptions.booleans]:
            options = dataclasses.replace(self._options, booleans=selection.booleans)
            splits = _read(self._path, options)
        has_labels = splits[-1].schema.keys() >= {*labelling.parts}
        if selection.fraction is not None or not has_labels:
            splits = splits[:1]
        for name in selection.columns:
            if name not in splits[-1].schema:
                raise errors.Error(f"The held-out data has no column {name!r}.")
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
        train, held_out = parts
        return Parts(
            train,
            held_out,
            least=self._min_count,
            counts=[self._aliased(_counts(part)) for part in parts],
            unlabelled=sum(unlabelled),
            has_own_split=len(splits) > 1,
        )


def _parsed(selection: str, question: str) -> tuple[Selection, Question]:
    """The label is that of the selection, whichever one the question names."""
    chosen = Selection.parse(selection)
    return chosen, Question(**json.loads(question) | {"label": chosen.labelling.label})


def _counts(source: ClientSource) -> dict[str, int]:
    """Counts each client's records. A text that is cut into pieces counts once."""
    records, sizes = source.read(source.ids)
    if ORIGIN in records.arrays:
        owners = np.repeat(np.arange(len(sizes)), sizes)
        firsts = np.unique(records[ORIGIN], return_index=True)[1]
        sizes = np.bincount(owners[firsts], minlength=len(sizes))
    return dict(zip(source.ids, sizes.tolist(), strict=True))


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
