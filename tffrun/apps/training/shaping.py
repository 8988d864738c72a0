"""Says which column is the label, and makes it where the data has no such column.

It is made by putting --label_columns side by side, or by cutting text into the pieces
in which each next token is predicted.
"""

import collections
import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from tffrun import errors
from tffrun.apps.data.records import (
    Columns,
    ReadOptions,
    Records,
    column_name,
    is_missing,
    is_text,
    listing,
)
from tffrun.apps.training.settings import Settings

_log = logging.getLogger(__name__)

_LENGTHS = {"words": 20, "chars": 80}


@dataclasses.dataclass(frozen=True)
class Shaping:
    """Where the label comes from.

    Attributes:
        settings: With the choices about text made.
        parts: The columns of the data that it is made of.
    """

    settings: Settings
    parts: list[str]

    @property
    def label(self) -> str:
        return ",".join(self.parts)

    @property
    def changes_records(self) -> bool:
        return len(self.parts) > 1 or self.settings.task == "next_token"

    def labelled(self, data: Records, what: str) -> Records:
        """Those of the records, as they were read, that have any label."""
        missing = np.all([lack_label(data.columns[name]) for name in self.parts], 0)
        if missing.all():
            raise errors.Error(f"No record in {what} has a value for {self.label!r}.")
        if not missing.any():
            return data
        _log.warning(
            "Left out %d records of %s that have no label.", missing.sum(), what
        )
        return data.take(~missing)

    def shaped(self, data: Records) -> Records:
        if not self.changes_records:
            return data
        import tensorflow as tf

        batch = {name: tf.constant(values) for name, values in data.columns.items()}
        for name in self.parts if len(self.parts) > 1 else ():
            odd = np.isnan(as_numbers(batch[name])) & ~is_missing(data.columns[name])
            if odd.any():
                raise errors.Error(
                    f"--label_columns needs columns of numbers, or of true and false, "
                    f"but {name!r} has {data.columns[name][odd][0].decode()!r}."
                )
        batch, rows = self.shaped_batch(batch)
        if not len(rows):
            raise errors.Error(f"No text in {self.label!r} has two tokens.")
        owners = None if data.owners is None else data.owners[rows.numpy()]
        return Records(
            {name: v.numpy() for name, v in batch.items()}, owners, data.dates
        )

    def shaped_batch(self, batch: Mapping[str, Any]) -> tuple[Any, Any]:
        """The same on tensors. It also gives the record that each new one is from."""
        import tensorflow as tf

        from tffrun.apps.training.encoding import tokens

        settings, label = self.settings, self.label
        if settings.task == "next_token":
            length = int(settings.sequence_length or 0)
            pieces, rows = tokens.pieces(batch[label], str(settings.tokens), length)
            return collections.OrderedDict({label: pieces}), rows
        shaped = collections.OrderedDict(batch)
        if len(self.parts) > 1:
            shaped = collections.OrderedDict(
                (n, v) for n, v in batch.items() if n not in self.parts
            )
            shaped[label] = tf.stack([as_numbers(batch[n]) for n in self.parts], 1)
        return shaped, tf.range(tf.shape(shaped[label])[0])


def as_numbers(column: Any) -> Any:
    """A tensor of one of --label_columns. A yes is 1, a no 0 and other text NaN."""
    import tensorflow as tf

    from tffrun.apps.training.encoding import positives

    if column.dtype != tf.string:
        return tf.cast(column, tf.float64)
    yes, no = (
        tf.cast(
            tf.strings.regex_full_match(column, f"(?i){'|'.join(words)}"), tf.float64
        )
        for words in (positives.YES, positives.NO)
    )
    return yes / (yes + no)


def kinds(columns: Columns) -> dict[str, bool]:
    return {name: is_text(values) for name, values in columns.items()}


def lack_label(labels: np.ndarray) -> np.ndarray:
    return np.asarray(is_missing(labels).all(tuple(range(1, labels.ndim))))


def of(settings: Settings, columns: Mapping[str, bool]) -> Shaping:
    """Takes whether each column is text."""
    texts = [name for name in columns if columns[name]]
    tokenize = list(map(column_name, settings.tokenize))
    is_text_alone = len(columns) == len(texts) == 1 and not settings.label_columns
    if settings.task == "next_token" or (settings.task is None and is_text_alone):
        parts = tokenize = tokenize or texts
        if len(parts) != 1 or parts[0] not in texts:
            raise errors.Error(
                f"Say with --tokenize which one column of text to predict, of "
                f"{listing(texts) or 'none'}."
            )
        settings = settings.filled(task="next_token")
    elif parts := list(dict.fromkeys(map(column_name, settings.label_columns))):
        if wrong := [name for name in parts if name not in columns]:
            raise errors.Error(
                f"--label_columns names {listing(wrong)}, but the columns are "
                f"{listing(columns)}."
            )
    else:
        parts = [ReadOptions.of(settings, settings.label_column).label_among(columns)]
    is_prose = columns.keys() - parts == {"text"} and "text" in texts
    if is_prose and not (
        tokenize or settings.text_columns or settings.predates_format_3
    ):
        tokenize = ["text"]
    for name in () if tokenize else ("tokens", "sequence_length"):
        if getattr(settings, name):
            raise errors.Error(f"--{name} needs --tokenize.")
    if tokenize:
        unit = settings.tokens or (
            "chars" if settings.data == "shakespeare" else "words"
        )
        settings = dataclasses.replace(settings, tokenize=tokenize, tokens=unit)
        if settings.task == "next_token":
            settings = settings.filled(sequence_length=_LENGTHS[unit])
    return Shaping(settings, parts)
