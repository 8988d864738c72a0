"""What the trainer asks of a worker that holds records, and how the worker counts.

The driver sends no graph for this. So it is the worker that decides what is too rare
to be told, and nothing that the driver sends can count otherwise.
"""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun import errors
from tffrun.apps.data.records import is_missing
from tffrun.apps.training.encoding import survey
from tffrun.apps.training.encoding.counting import Values
from tffrun.apps.training.encoding.encoding import Target
from tffrun.apps.training.settings import Settings
from tffrun.apps.training.shaping import Shaping


@dataclasses.dataclass(frozen=True)
class Question:
    """`protocol.proto` says what each field means."""

    label: Sequence[str] = ()
    piece_length: int = 0
    tokens: str = ""
    fraction: float = 0.0
    seed: int = 0
    held_out: bool = False
    columns: Sequence[str] = ()
    as_tokens: bool = False
    are_labels: bool = False
    one_hot: bool = False
    label_shape: Sequence[int] = ()
    padded_by: str = ""
    are_tags: bool = False

    def about(self, values: Values) -> "Question":
        """On the same records."""
        asked = dataclasses.replace(
            self, columns=list(values.columns), as_tokens=bool(values.tokens)
        )
        if (target := values.target) is None:
            return asked
        return dataclasses.replace(
            asked,
            are_labels=True,
            one_hot=target.one_hot,
            label_shape=target.label_shape,
            padded_by=target.padded_by or "",
            are_tags=target.task == "tags",
        )

    @property
    def values(self) -> Values:
        if not self.are_labels:
            return Values(self.columns, self.tokens if self.as_tokens else "")
        target = Target(
            ",".join(self.label),
            "tags" if self.are_tags else "classification",
            label_shape=list(self.label_shape),
            one_hot=self.one_hot,
            padded_by=self.padded_by or None,
        )
        return Values.of_label(target)

    def split(self, batch: survey.Batch) -> tuple[survey.Batch, Any, Any, Any]:
        """Takes all of one client's records.

        Returns:
            The batch as the label shapes it, the record that each row is from, the rows
            that are asked about, and the other rows that have a label.
        """
        settings = Settings()
        if self.piece_length:
            settings = Settings(
                task="next_token", sequence_length=self.piece_length, tokens=self.tokens
            )
        shape = Shaping(settings, list(self.label))
        batch, origins = shape.shaped_batch(batch)
        present = survey.is_present(batch[shape.label])
        is_labelled = tf.reduce_any(present, list(range(1, present.shape.rank)))
        rows = tf.where(is_labelled)[:, 0]
        size = tf.size(rows)
        draws = tf.random.stateless_uniform([size], [self.seed, size])
        rows = tf.gather(rows, tf.argsort(draws, stable=True))
        count = tf.cast(tf.round(tf.cast(size, tf.float64) * self.fraction), tf.int32)
        count = tf.clip_by_value(count, 0, tf.maximum(size - 1, 0))
        held_out, train = rows[:count], rows[count:]
        if self.held_out:
            return batch, origins, held_out, train
        return batch, origins, train, held_out


@dataclasses.dataclass(frozen=True)
class Tally:
    """Of one column, by value.

    Attributes:
        counts: How often it comes in the rows that are asked about.
        records: In how many of their records. For a label, in how many of all.
    """

    counts: collections.Counter[Any]
    records: collections.Counter[Any]


@dataclasses.dataclass
class Findings:
    """Of the rows that are asked about.

    Attributes:
        tallies: By column.
        sizes: The number of rows by client, if no column is asked about.
        filled: Likewise, for each column of single values, how many records have one.
        records: How many the rows are from.
    """

    tallies: dict[str, Tally]
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    filled: collections.Counter[str] = dataclasses.field(
        default_factory=collections.Counter
    )
    records: int = 0


def tally(
    question: Question,
    clients: Mapping[str, Mapping[str, np.ndarray]],
    is_cancelled: Callable[[], bool],
) -> Findings:
    names = {*question.label, *question.columns, question.padded_by}
    first = next(iter(clients.values()), {})
    specs = {
        name: tf.TensorSpec([None, *column.shape[1:]], column.dtype)
        for name, column in first.items()
        if name in names
    }
    traced = tf.function(lambda batch: _measure(question, batch), autograph=False)
    measure = traced.get_concrete_function(specs)
    tallies = {
        name: Tally(collections.Counter(), collections.Counter())
        for name in question.columns
    }
    findings = Findings(tallies)
    for client, columns in clients.items():
        if is_cancelled():
            raise errors.Cancelled("The driver has gone.")
        with tf.device("CPU:0"):
            origins, found = measure({n: tf.constant(columns[n]) for n in specs})
        asked = np.unique(origins.numpy())
        findings.records += len(asked)
        if not tallies:
            findings.sizes[client] = len(origins)
            for name, column in columns.items():
                if column.ndim == 1:
                    findings.filled[name] += int((~is_missing(column[asked])).sum())
        for name, each in tallies.items():
            values, counts, records = (part.numpy().tolist() for part in found[name])
            each.counts.update({v: n for v, n in zip(values, counts, strict=True) if n})
            each.records.update(dict(zip(values, records, strict=True)))
    return findings


def _measure(question: Question, batch: survey.Batch) -> tuple[tf.Tensor, dict]:
    batch, origins, rows, others = question.split(batch)
    size, found = tf.size(rows, tf.int64), {}
    if question.are_labels:
        rows = tf.concat([rows, others], 0)
    origins = tf.cast(tf.gather(origins, rows), tf.int64)
    chosen = {name: tf.gather(column, rows) for name, column in batch.items()}
    for name, (values, at) in question.values.in_batch(chosen).items():
        distinct, places = tf.unique(values, tf.int64)
        kinds = tf.size(distinct, tf.int64)
        # A word that one record repeats is still that one record's.
        pairs = tf.unique(tf.gather(origins, at) * kinds + places).y
        found[name] = [
            distinct,
            tf.math.unsorted_segment_sum(tf.cast(at < size, tf.int64), places, kinds),
            tf.math.unsorted_segment_sum(tf.ones_like(pairs), pairs % kinds, kinds),
        ]
    return origins[:size], found
