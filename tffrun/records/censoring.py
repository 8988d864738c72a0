"""Keeps out of a site's records and statistics what fewer than `least` records have.

A sum hides a value only if many others move it about as much. So a value that stands
far from all but a few others is cut back to the nearest of the others, before it is
measured or trained on. In a column of zeros, a lone 137.5 becomes 0.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tffrun.records import dates, statistics
from tffrun.records.labelling import Labelling
from tffrun.records.options import Schema
from tffrun.records.records import Columns, Records, is_missing, is_text, joined
from tffrun.records.selection import NOISE_COLUMN, Selection
from tffrun.records.sources import ClientSource
from tffrun.records.statistics import Question, Statistics, Summary

_VALUES_AT_ONCE = 1 << 21
# A driver only needs to know whether these are 0.
_MARKS = "fractions", "negatives", "not_binary", "not_one", "blanks", "inner_blanks"

Cut = Callable[[np.ndarray], np.ndarray]  # From a column's values to what is left.


@dataclasses.dataclass(frozen=True)
class Parts:
    """The training and the held-out records of a `Selection`.

    Attributes:
        counts: For each part, how many of the site's records each client has in it.
        unlabelled: How many records are in neither, as they have no label.
        sparse: The columns that have been emptied, as too few training records fill
            them.
        far: Those in which a few values have been cut, as they are far from the others.
    """

    train: ClientSource
    held_out: ClientSource
    least: int
    counts: list[dict[str, int]]
    unlabelled: int
    has_own_split: bool
    sparse: Sequence[str] = ()
    far: Sequence[str] = ()

    @property
    def is_small(self) -> bool:
        """Whether there are too few training records to judge any value by."""
        return sum(self.counts[0].values()) < self.least

    def part(self, selection: Selection) -> ClientSource:
        return self.held_out if selection.held_out else self.train


def for_the_survey(parts: Parts, selection: Selection) -> Parts:
    """Empties sparse columns, and cuts the features' far values."""
    if parts.is_small:
        return parts
    schema, labelling = parts.train.schema, selection.labelling
    features = [name for name in schema if name != labelling.label]
    if selection.dp_unit:  # Only held-out records are told exactly.
        held_out = _without_far_values(parts, features).held_out
        return dataclasses.replace(parts, held_out=held_out)
    sparse, cuts = _sparse(_all(parts.train), schema, labelling, parts.least)
    train, held_out = _cut(parts.train, cuts), _cut(parts.held_out, cuts)
    parts = dataclasses.replace(parts, train=train, held_out=held_out, sparse=sparse)
    return _without_far_values(parts, features)


def for_the_model(surveyed: Parts, selection: Selection) -> Parts:
    """Cuts what only the survey has shown to be categories, or an amount."""
    if surveyed.is_small:
        return surveyed
    parts, least, label = surveyed, surveyed.least, selection.labelling.label
    if selection.is_amount:
        parts = _without_far_values(surveyed, [label])
        # A regression's scores sum the held-out labels by themselves.
        if sum(parts.counts[1].values()) >= least:
            schema = parts.train.schema
            if cuts := _far_values(_all(parts.held_out), schema, [label], least):
                held_out, far = _cut(parts.held_out, cuts), [*surveyed.far, label]
                parts = dataclasses.replace(parts, held_out=held_out, far=far)
    if selection.dp_unit:
        return dataclasses.replace(surveyed, held_out=parts.held_out)
    records = _all(parts.train)
    cuts = {n: _rare_categories(records[n], least) for n in selection.categories}
    return dataclasses.replace(parts, train=_cut(parts.train, cuts))


def of_client(parts: Parts, selection: Selection, id_: str) -> Columns:
    """Returns one client's columns, as a graph is to get them."""
    source = parts.part(selection)
    records, schema = source.read([id_])[0], source.schema
    columns = records.columns(schema)
    if plan := selection.dp_sgd:
        return columns | {NOISE_COLUMN: np.full(len(records), plan.noise, float)}
    if selection.dp_unit == "client" and not selection.held_out:
        # Its update has no noise yet, so far values are cut, among its own records.
        label = selection.labelling.label
        names = [name for name in schema if selection.is_amount or name != label]
        cuts = _far_values(records, schema, names, parts.least)
        return columns | {name: cut(records[name]) for name, cut in cuts.items()}
    return columns


def measure(
    parts: Parts, selection: Selection, question: Question
) -> tuple[Statistics, dict[str, int]]:
    """Returns what may be told of one part, and each column's count of rare values."""
    label, least = question.label, parts.least
    # A column gets one kind of count at a time: that of its values or of its tokens.
    tokenized = [name for name in question.tokenized if name not in question.counted]
    question = dataclasses.replace(question, tokenized=tokenized)
    both = _all(parts.train), _all(parts.held_out)
    records = both[selection.held_out]
    found = statistics.measure(records, parts.train.schema, question, max(least, 5))
    summaries = found.summaries
    if label in summaries and label not in tokenized:
        summaries[label] = _of_label(summaries[label], records[label], least)
    for name, summary in summaries.items():
        summaries[name] = _blurred(summary, least)
    for name, highest in found.highest.items():
        is_highest = records[name] == highest
        if np.sum(is_highest.any(tuple(range(1, is_highest.ndim)))) < least:
            found.highest[name] = 2 ** highest.bit_length() - 1

    having = statistics.records_with(records, question)
    if label in question.counted:  # A class is rare among all labelled records.
        names = [name for name in (label, question.padded_by) if name]
        labels = joined([Records(part.columns(names)) for part in both])
        of_label = dataclasses.replace(question, counted=[label], tokenized=())
        having |= statistics.records_with(labels, of_label)
    rare, is_few = {}, selection.held_out or parts.is_small
    for name, each in having.items():
        rare[name], counts = sum(n < least for n in each.values()), found.counts[name]
        if name != label or name in tokenized:
            common = {value: n for value, n in counts.items() if each[value] >= least}
            is_mostly_rare = 2 * sum(common.values()) < sum(counts.values())
            # As with names, of which a few recur.
            if is_mostly_rare and name not in tokenized:
                common, rare[name] = {}, len(each)
            found.counts[name] = common
        elif is_few:  # All of the site's labels, and not those of these records.
            found.counts[name] = dict.fromkeys(each, 0)
        elif not rare[name] and (told := _raised(counts, least)) != counts:
            found.counts[name] = told
            summaries[name] = summaries.get(name, Summary()) + Summary(hidden=1)
    if is_few:
        return Statistics(counts=found.counts), rare
    for name in summaries.keys() & parts.far:
        summaries[name] += Summary(hidden=1)
    return found, rare


def _all(source: ClientSource) -> Records:
    return source.read(source.ids)[0]


def _without_far_values(parts: Parts, names: list[str]) -> Parts:
    """Cuts these columns. Held-out values are judged among those of both parts."""
    both, schema = (_all(parts.train), _all(parts.held_out)), parts.train.schema
    of_train: dict[str, Cut] = {}
    of_both: dict[str, Cut] = {}
    for name in names:  # One at a time, as each is copied.
        own = [Records(part.columns([name])) for part in both]
        of_train |= _far_values(own[0], schema, [name], parts.least)
        of_both |= _far_values(joined(own), schema, [name], parts.least)
    return dataclasses.replace(
        parts,
        train=_cut(parts.train, of_train),
        held_out=_cut(parts.held_out, of_both),
        far=[*parts.far, *sorted(of_train | of_both)],
    )


def _cut(source: ClientSource, cuts: Mapping[str, Cut]) -> ClientSource:
    """Returns the same clients, with each cut applied to its column."""

    def read(ids: Sequence[str]) -> tuple[Records, np.ndarray]:
        records, sizes = source.read(ids)
        left = {name: each(records[name]) for name, each in cuts.items()}
        others = records.columns(records.arrays.keys() - left.keys())
        return Records(others | left), sizes

    return dataclasses.replace(source, read=read) if cuts else source


def _sparse(
    records: Records, schema: Schema, labelling: Labelling, least: int
) -> tuple[list[str], dict[str, Cut]]:
    """Returns the columns that too few records fill, and cuts that empty them."""

    def is_sparse(values: np.ndarray) -> bool:
        return bool(0 < np.sum(~is_missing(values)) < least)

    names = [n for n, c in schema.items() if not c.shape and is_sparse(records[n])]
    cuts: dict[str, Cut] = {
        name: lambda values: np.full_like(values, b"" if is_text(values) else np.nan)
        for name in names
    }
    if labelling.parts[1:] and schema[labelling.label].shape == (len(labelling.parts),):
        is_lone = list(map(is_sparse, records[labelling.label].T))
        if any(is_lone):
            names += itertools.compress(labelling.parts, is_lone)
            cuts[labelling.label] = lambda values: np.where(is_lone, np.nan, values)
    return sorted(names), cuts


def _far_values(
    records: Records, schema: Schema, names: Sequence[str], least: int
) -> dict[str, Cut]:
    """Returns a cut for each of these columns that has a far number or a far time."""
    cuts = {}
    for name in names:
        if schema[name].kind == "time":
            cuts[name] = _far_times(records[name], least)
        elif schema[name].kind == "number":
            cuts[name] = _far_numbers(records[name], least)
    return {name: each for name, each in cuts.items() if each}


def _rare_categories(values: np.ndarray, least: int) -> Cut:
    """Empties them. Another site may have named one, whose weights would show it."""
    counts = pd.Series(values, dtype=object).value_counts()
    common = counts.index[counts >= least]
    return lambda cells: np.where(
        pd.Index(cells, object).isin(common), cells, np.array(b"", object)
    )


def _far_numbers(values: np.ndarray, least: int) -> Cut | None:
    """Each place of an array is judged by itself. One that too few fill is emptied."""
    if least <= 1 or not values.size:
        return None
    places = values.reshape(len(values), math.prod(values.shape[1:]))
    step = max(_VALUES_AT_ONCE // len(values), 1)
    pieces = [
        _range_of_the_many(places[:, at : at + step].T, least)
        for at in range(0, places.shape[1], step)
    ]
    low, high = (
        np.concatenate(ends).reshape(values.shape[1:])
        for ends in zip(*pieces, strict=True)
    )
    is_cut = (values < low) | (values > high) | (np.isnan(low) & ~np.isnan(values))
    odd = _odd_numbers(np.clip(values, low, high), least) if values.ndim == 1 else None
    if odd:
        return lambda cells: odd(np.clip(cells, low, high))
    # A bound of NaN empties a cell.
    return (lambda cells: np.clip(cells, low, high)) if is_cut.any() else None


def _odd_numbers(values: np.ndarray, least: int) -> Cut | None:
    """Finds the few values that are near the others, and that sums would still show.

    Such are a 2.37 among zeros and ones, and a fraction among whole numbers.
    """
    there = values[~np.isnan(values)]
    if len(there) < 4 * least:  # Among so few, any value may seem odd.
        return None
    distinct, counts = np.unique(there, return_counts=True)
    common = distinct[counts >= least]
    if len(common) == 2 and 0 < counts[counts < least].sum() < least:
        middle = common[0] / 2 + common[1] / 2
        return lambda cells: np.where(
            np.isnan(cells), cells, common[1 * (cells > middle)]
        )
    return np.round if 0 < np.count_nonzero(there % 1) < least else None


def _range_of_the_many(rows: np.ndarray, least: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's lowest and highest values that are not far, or else NaN.

    A value is far if it is several times as far from the median as the `least`th
    farthest.
    """
    ordered = np.sort(np.ascontiguousarray(rows), 1)  # NaN goes last.
    count, each = np.sum(~np.isnan(ordered), 1), np.arange(len(rows))
    middle = ordered[each, (count - 1) // 2] / 2 + ordered[each, count // 2] / 2
    distances = np.nan_to_num(np.abs(ordered - middle[:, None]), nan=np.inf)
    rank = np.minimum(least, (count + 1) // 2)  # Half of the records are never far.
    # In a normal column of any size, this comes to about twelve deviations or more.
    factor = 5 + 100 / np.maximum(count, 1)
    reach = factor * np.sort(distances, 1)[each, np.maximum(count - rank, 0)]
    is_near = distances <= reach[:, None]
    first = is_near.argmax(1)
    ends = ordered[each, first], ordered[each, first + is_near.sum(1) - 1]
    if rows.dtype.kind != "f":
        return ends
    return np.where(count < least, np.nan, ends[0]), ends[1]


def _far_times(text: np.ndarray, least: int) -> Cut | None:
    if not (within := _far_numbers(dates.as_days(text[text != b""]), least)):
        return None

    def emptied(cells: np.ndarray) -> np.ndarray:
        rows, left = np.flatnonzero(cells != b""), cells.copy()
        days = dates.as_days(cells[rows])
        left[rows[within(days) != days]] = b""
        return left

    return emptied


def _of_label(summary: Summary, labels: np.ndarray, least: int) -> Summary:
    """Nobody knows yet whether these are amounts, so only their moments are cut."""
    if is_text(labels) or not (within := _far_numbers(labels, least)):
        return summary
    moments = statistics.of_numbers(within(labels), is_label=False).moments
    return dataclasses.replace(summary, moments=moments, hidden=1)


def _blurred(summary: Summary, least: int) -> Summary:
    """Raises small marks to `least`, and rounds a large number of equal pairs."""
    marks: Any = {m: least for m in _MARKS if 0 < getattr(summary, m) < least}
    # The exact number of equal pairs would give each value's count.
    if summary.equal_pairs > 10 * summary.count:
        marks["equal_pairs"] = int(float(f"{summary.equal_pairs:.0e}"))
    return dataclasses.replace(summary, **marks)


def _raised(counts: dict[Any, int], least: int) -> dict[Any, int]:
    """Small counts become `least`. The largest pays, or the total would tell them."""
    told = {value: max(count, least) for value, count in counts.items()}
    if told:
        largest = max(told, key=told.__getitem__)
        excess = sum(told.values()) - sum(counts.values())
        told[largest] = max(told[largest] - excess, least)
    return told
