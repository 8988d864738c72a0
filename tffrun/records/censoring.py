"""Keeps out of a site's records and statistics what fewer than `least` records have.

A sum hides a value only if many others move it about as much. So a value that stands
far from all but a few others is cut back to the nearest of the others, before it is
measured or trained on. In a column of zeros, a lone 137.5 becomes 0.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tffrun.records import dates, statistics
from tffrun.records.labelling import ORIGIN, Labelling
from tffrun.records.options import Schema
from tffrun.records.records import Records, is_missing, is_text, joined
from tffrun.records.sources import ClientSource
from tffrun.records.statistics import Question, Statistics, Summary

_VALUES_AT_ONCE = 1 << 21
# A driver only needs to know whether these are 0.
_MARKS = "fractions", "negatives", "not_binary", "not_one", "blanks", "inner_blanks"

Cut = Callable[[np.ndarray], np.ndarray]  # From a column's values to what is left.


def measure(
    question: Question,
    train: ClientSource,
    held_out: ClientSource,
    least: int,
    is_of_held_out: bool,
) -> tuple[Statistics, dict[str, int]]:
    """Takes clients that are `cut` already. Also counts each column's rare values."""
    label = question.label
    # A column gets one kind of count at a time: that of its values or of its tokens.
    tokenized = [name for name in question.tokenized if name not in question.counted]
    question = dataclasses.replace(question, tokenized=tokenized)
    parts = [source.read(source.ids)[0] for source in (train, held_out)]
    records = parts[is_of_held_out]
    found = statistics.measure(records, train.schema, question, max(least, 5))
    if label in found.summaries and label not in tokenized:
        found.summaries[label] = _of_label(
            found.summaries[label], records[label], least
        )
    for name, summary in found.summaries.items():
        marks: Any = {m: least for m in _MARKS if 0 < getattr(summary, m) < least}
        # The exact number of equal pairs would give each value's count.
        if summary.equal_pairs > 10 * summary.count:
            marks["equal_pairs"] = int(float(f"{summary.equal_pairs:.0e}"))
        found.summaries[name] = dataclasses.replace(summary, **marks)
    for name, highest in found.highest.items():
        if np.sum((records[name] == highest).reshape(len(records), -1).any(1)) < least:
            found.highest[name] = 2 ** highest.bit_length() - 1

    having = statistics.records_with(records, question)
    if label in question.counted:  # A class is rare among all labelled records.
        names = [name for name in (label, question.padded_by) if name]
        both = joined([Records(part.columns(names)) for part in parts])
        of_label = dataclasses.replace(question, counted=[label], tokenized=())
        having |= statistics.records_with(both, of_label)
    rare, is_few = {}, is_of_held_out or origins(records) < least
    for name, each in having.items():
        rare[name], counts = sum(n < least for n in each.values()), found.counts[name]
        if name != label or name in tokenized:
            common = {value: n for value, n in counts.items() if each[value] >= least}
            if name not in tokenized and 2 * sum(common.values()) < sum(
                counts.values()
            ):
                common, rare[name] = (
                    {},
                    len(each),
                )  # As with names, of which a few recur.
            found.counts[name] = common
        elif is_few:  # All of the site's labels, and not those of these records.
            found.counts[name] = dict.fromkeys(each, 0)
        elif not rare[name] and (told := _raised(counts, least)) != counts:
            found.counts[name] = told
            found.summaries[name] = found.summaries.get(name, Summary()) + Summary(
                hidden=1
            )
    return Statistics(counts=found.counts) if is_few else found, rare


def origins(records: Records) -> int:
    """Counts the records that these were cut from."""
    return len(np.unique(records[ORIGIN])) if ORIGIN in records.arrays else len(records)


def cut(source: ClientSource, cuts: Mapping[str, Cut]) -> ClientSource:
    """Returns the same clients, with each cut applied to its column."""

    def read(ids: Sequence[str]) -> tuple[Records, np.ndarray]:
        records, sizes = source.read(ids)
        left = {name: each(records[name]) for name, each in cuts.items()}
        return Records(
            records.columns(records.arrays.keys() - left.keys()) | left
        ), sizes

    return dataclasses.replace(source, read=read) if cuts else source


def sparse(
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
            names += [
                n for n, is_it in zip(labelling.parts, is_lone, strict=True) if is_it
            ]
            cuts[labelling.label] = lambda values: np.where(is_lone, np.nan, values)
    return sorted(names), cuts


def far_values(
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


def rare_categories(values: np.ndarray, least: int) -> Cut:
    """Another site may have named such a category, whose weights would then show it."""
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


def _raised(counts: dict[Any, int], least: int) -> dict[Any, int]:
    """Small counts become `least`. The largest pays, or the total would tell them."""
    told = {value: max(count, least) for value, count in counts.items()}
    if told:
        largest = max(told, key=told.__getitem__)
        excess = sum(told.values()) - sum(counts.values())
        told[largest] = max(told[largest] - excess, least)
    return told
