"""Keeps out of a site's statistics what fewer than `least` of its records have."""

import dataclasses
import warnings
from collections.abc import Sequence

import numpy as np

from tffrun.records import statistics
from tffrun.records.labelling import ORIGIN, Labelling
from tffrun.records.options import Schema
from tffrun.records.records import Records, is_missing, is_text, joined
from tffrun.records.sources import ClientSource
from tffrun.records.statistics import Question, Statistics, Summary


def measure(
    question: Question,
    train: ClientSource,
    held_out: ClientSource,
    least: int,
    is_of_held_out: bool,
) -> tuple[Statistics, dict[str, int]]:
    """Also returns how many values of each column were too rare."""
    label = question.label
    # A column gets one kind of count at a time: that of its values or of its tokens.
    tokenized = [name for name in question.tokenized if name not in question.counted]
    question = dataclasses.replace(question, tokenized=tokenized)
    parts = [source.read(source.ids)[0] for source in (train, held_out)]
    records = parts[is_of_held_out]
    counting = dataclasses.replace(question, summarised=())
    found = statistics.measure(records, train.schema, counting)
    for name in {*question.summarised} - {*tokenized}:
        found.summaries[name] = _summary(records, name, train.schema, label, least)

    having = statistics.records_with(records, question)
    if label in question.counted:  # A class is rare among all labelled records.
        names = [name for name in (label, question.padded_by) if name]
        both = joined([Records(part.columns(names)) for part in parts])
        of_label = dataclasses.replace(question, counted=[label], tokenized=())
        having |= statistics.records_with(both, of_label)
    rare, is_small = {}, origins(records) < least
    for name, each in having.items():
        rare[name] = sum(count < least for count in each.values())
        if name != label or name in tokenized:
            counts = found.counts[name].items()
            found.counts[name] = {v: n for v, n in counts if each[v] >= least}
        elif is_small:  # The labels of so few records would be each one's own.
            found.counts[name] = dict.fromkeys(each, 0)
    if is_small or is_of_held_out:  # The mean of one cell is that cell.
        found = Statistics(counts=found.counts)
    return found, rare


def origins(records: Records) -> int:
    """Counts the records that these were cut from."""
    return len(np.unique(records[ORIGIN])) if ORIGIN in records.arrays else len(records)


def sparse(
    records: Records, schema: Schema, labelling: Labelling, least: int
) -> list[str]:
    """Returns the columns of single values that some records fill, but too few."""
    single = {name: records[name] for name, c in schema.items() if not c.shape}
    if labelling.parts[1:] and schema[labelling.label].shape == (len(labelling.parts),):
        single |= dict(zip(labelling.parts, records[labelling.label].T, strict=True))
    return sorted(n for n, v in single.items() if 0 < np.sum(~is_missing(v)) < least)


def emptied(
    source: ClientSource, names: list[str], labelling: Labelling
) -> ClientSource:
    """Returns the clients with no value in these columns, or parts of the label."""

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


def _summary(
    records: Records, name: str, schema: Schema, label: str, least: int
) -> Summary:
    """Where nearly all records have one number, its sums would give the others away.

    Those then count as having it too. Each place of a vector is judged by itself.
    """
    values, hidden = records[name], 0
    if name != label and not is_text(values) and values.ndim <= 2 and len(values):
        with warnings.catch_warnings(action="ignore"):  # A place may be all gaps.
            usual = np.nanmedian(values, 0)
        is_there = ~is_missing(values)
        is_odd = is_there & (values != usual)
        is_odd &= is_odd.sum(0) < least
        is_lone = is_there & (is_there.sum(0) < least)
        if hidden := int(np.any(is_odd | is_lone)):
            values = np.where(is_lone, np.nan, np.where(is_odd, usual, values))
    question = Question([name], label=label)
    found = statistics.measure(Records({name: values}), schema, question, max(least, 5))
    return found.summaries[name] + Summary(hidden=hidden)
