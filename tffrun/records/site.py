"""The records that a worker holds, and what it tells a driver about them.

The driver sends no graph to survey them, only a `Question`. So it is this code, on the
site's own host, that decides what is too rare to be told.
"""

import bisect
import collections
import dataclasses
import json
import threading
from collections.abc import Callable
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
from tffrun.records.formats import excel, file_bytes
from tffrun.records.labelling import ORIGIN
from tffrun.records.options import Column, ReadOptions, Schema
from tffrun.records.records import Columns, Records, digest, joined
from tffrun.records.selection import NOISE_COLUMN, Selection
from tffrun.records.sources import EVAL_FRACTION, ClientSource, Split
from tffrun.records.statistics import Question, Statistics, Summary
from tffrun.records.stores import Rows

_SURVEYS_KEPT = 64

# Takes the name of a rule, the share to hold out and the seed.
SplitMaker = Callable[[str, float, int], Split]


@dataclasses.dataclass(frozen=True)
class _Selected:
    """Both parts of a `Selection`.

    Attributes:
        is_small: Whether there are fewer than `min_count` training records. If not,
        sparse: has the columns that some of those fill, but fewer than that, and
        far: those in which a few have values far from the others'.
        counts: For each part, how many of the site's records each client has in it.
    """

    train: ClientSource
    held_out: ClientSource
    is_small: bool
    sparse: list[str]
    far: list[str]
    counts: list[dict[str, int]]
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
        remembered = cachetools.cached(cachetools.LRUCache(16), lock=threading.Lock())
        self._selected = remembered(self._select)
        self._surveys: cachetools.FIFOCache[tuple[str, str], Statistics]
        self._surveys, self._surveying = (
            cachetools.FIFOCache(_SURVEYS_KEPT),
            threading.Lock(),
        )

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
        if selection and client in self._ids:
            chosen, client = Selection.parse(selection), self._ids[client]
            source = self._parts(chosen).part(chosen)
            at = bisect.bisect_left(source.ids, client)
            if client in source.ids[at : at + 1]:
                records = source.read([client])[0]
                return _for_privacy(records, source.schema, chosen, self._min_count)
        elif client in self.sizes:
            records, start = self._splits[0].read(None, None), self._starts[client]
            return {
                n: records[n][start : start + self.sizes[client]] for n in self.schema
            }
        raise errors.Error(
            f"This worker has no client {self._aliases.get(client, client)!r}."
        )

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
            return {"schema": {name: vars(self._told(name)) for name in self.schema}}
        chosen = Selection.parse(selection)
        parts, least = self._parts(chosen), self._min_count
        if not question:
            source, counts = parts.part(chosen), parts.counts[chosen.held_out]
            sizes = dict(
                zip(source.ids, source.read(source.ids)[1].tolist(), strict=True)
            )
            return {
                "min_count": least,
                "sizes": (sizes := self._aliased(sizes)),
                "counts": {id_: n for id_, n in counts.items() if n != sizes[id_]},
                "is_small": parts.is_small,
                "sparse": parts.sparse,
                "far": parts.far,
                "unlabelled": parts.unlabelled,
                "has_own_split": parts.has_own_split,
            }
        label = chosen.labelling.label
        asked = Question(**json.loads(question) | {"label": label})
        if asked.privacy:
            found, rare = (
                self._surveys[selection, question],
                dict.fromkeys(asked.counted, 0),
            )
        else:
            found, rare = self._measured(parts, asked, chosen)
        told = {
            "min_count": least,
            "rare": rare,
            "rare_label": label if label in asked.counted and rare[label] else None,
        }
        if not pooled:
            return told | {"statistics": found}
        others, found = (
            agreement.Pooled(**json.loads(pooled)),
            agreement.roughened(found),
        )
        if others.asks_for_spreads:
            unusual = agreement.standing_out(found, others) if tells_spreads else {}
            return told | {"spreads": unusual}
        findings = agreement.findings(found, others, label, tells_spreads=tells_spreads)
        return told | {"findings": list(findings)}

    def survey(self, selection: str, question: str, charge: Callable[[], None]) -> None:
        """Calls `charge` and makes a private survey for `answer`, unless it has."""
        chosen = Selection.parse(selection)
        asked = Question(**json.loads(question) | {"label": chosen.labelling.label})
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

    def _measured(
        self, parts: _Selected, asked: Question, chosen: Selection
    ) -> tuple[Statistics, dict[str, int]]:
        if chosen.dp_unit:
            raise errors.Error("A private run's records have only a noisy survey.")
        found, rare = censoring.measure(
            asked, parts.train, parts.held_out, self._min_count, chosen.held_out
        )
        if parts.is_small and self._is_guarded:  # It takes no part in the run.
            found, rare = Statistics(), dict.fromkeys(rare, 0)
        hidden = dict.fromkeys(found.summaries.keys() & parts.far, Summary(hidden=1))
        return found + Statistics(summaries=hidden), rare

    def _aliased(self, by_id: dict[str, int]) -> dict[str, int]:
        return {self._aliases.get(id_, id_): value for id_, value in by_id.items()}

    def _told(self, name: str) -> Column:
        column = self.schema[name]
        return dataclasses.replace(
            column,
            doubt=column.doubt
            and "its own log says why",  # The reason quotes a record.
            missing=tuple(self._options.missing_codes(name, self.schema)),
        )

    def _parts(self, selection: Selection) -> _Selected:
        return self._selected(
            str(dataclasses.replace(selection, held_out=False, sums=(), dp_sgd=None))
        )

    def _select(self, text: str) -> _Selected:
        selection = Selection.parse(text)
        if selection.categories or selection.is_amount:
            surveyed = dataclasses.replace(selection, categories=(), is_amount=False)
            return self._for_the_model(self._parts(surveyed), selection)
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

        (train, held_out), least = parts, self._min_count
        counts = [self._aliased(_counts(part)) for part in parts]
        records, is_small = _all(train), sum(counts[0].values()) < least
        sparse: list[str] = []
        far: list[str] = []
        if selection.dp_unit and not is_small:
            # Only held-out records are told exactly.
            features = [name for name in train.schema if name != labelling.label]
            held_out = _without_far_values(train, held_out, features, least)[1]
        elif not is_small:
            sparse, cuts = censoring.sparse(records, train.schema, labelling, least)
            train, held_out = censoring.cut(train, cuts), censoring.cut(held_out, cuts)
            features = [name for name in train.schema if name != labelling.label]
            train, held_out, far = _without_far_values(train, held_out, features, least)
        return _Selected(
            train,
            held_out,
            is_small,
            sparse,
            far,
            counts,
            sum(unlabelled),
            len(splits) > 1,
        )

    def _for_the_model(self, parts: _Selected, selection: Selection) -> _Selected:
        """Cuts what only the survey has shown to be categories, or an amount."""
        if parts.is_small:
            return parts
        train, held_out, least = parts.train, parts.held_out, self._min_count
        far: list[str] = []
        if selection.is_amount:
            label = selection.labelling.label
            train, held_out, far = _without_far_values(train, held_out, [label], least)
            # A regression's scores sum the held-out labels by themselves.
            alone = {}
            if sum(parts.counts[1].values()) >= least:
                alone = censoring.far_values(
                    _all(held_out), train.schema, [label], least
                )
            held_out, far = censoring.cut(held_out, alone), sorted({*far, *alone})
        records = _all(train)
        cuts = {
            n: censoring.rare_categories(records[n], least)
            for n in selection.categories
        }
        if selection.dp_unit:
            return dataclasses.replace(parts, held_out=held_out)
        return dataclasses.replace(
            parts,
            train=censoring.cut(train, cuts),
            held_out=held_out,
            far=parts.far + far,
        )


def _for_privacy(
    records: Records, schema: Schema, chosen: Selection, least: int
) -> Columns:
    """Returns one client's columns, as a private run is to train on them."""
    columns = records.columns(schema)
    if chosen.dp_sgd:
        return columns | {
            NOISE_COLUMN: np.full(len(records), chosen.dp_sgd.noise, float)
        }
    if chosen.dp_unit == "client" and not chosen.held_out:
        # Its update has no noise yet, so far values are cut, among its own records.
        names = [n for n in schema if chosen.is_amount or n != chosen.labelling.label]
        cuts = censoring.far_values(records, schema, names, least)
        return columns | {name: cut(records[name]) for name, cut in cuts.items()}
    return columns


def _all(source: ClientSource) -> Records:
    return source.read(source.ids)[0]


def _counts(source: ClientSource) -> dict[str, int]:
    """A text that is cut into pieces counts once."""
    records, sizes = source.read(source.ids)
    if ORIGIN in records.arrays:
        owners = np.repeat(np.arange(len(sizes)), sizes)
        firsts = np.unique(records[ORIGIN], return_index=True)[1]
        sizes = np.bincount(owners[firsts], minlength=len(sizes))
    return dict(zip(source.ids, sizes.tolist(), strict=True))


def _without_far_values(
    train: ClientSource, held_out: ClientSource, names: list[str], least: int
) -> tuple[ClientSource, ClientSource, list[str]]:
    """Also returns the columns that had any. Held-out values are judged among all."""
    parts = _all(train), _all(held_out)
    of_train: dict[str, censoring.Cut] = {}
    of_both: dict[str, censoring.Cut] = {}
    for name in names:  # One at a time, as each is copied.
        own = [Records(part.columns([name])) for part in parts]
        of_train |= censoring.far_values(own[0], train.schema, [name], least)
        of_both |= censoring.far_values(joined(own), train.schema, [name], least)
    far = sorted(of_train | of_both)
    return censoring.cut(train, of_train), censoring.cut(held_out, of_both), far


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
