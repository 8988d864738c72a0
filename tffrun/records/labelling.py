"""Keeps the records that have a label, and makes the label where no column is it.

It is made by putting --label_columns side by side, or by cutting text into the pieces
in which each next token is predicted.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
import pandas as pd

from tffrun import errors
from tffrun.records import sources, tokens
from tffrun.records.options import Column, Schema
from tffrun.records.records import Records, is_missing, is_text, plain
from tffrun.records.sources import ClientSource
from tffrun.records.stores import Rows, Store

YES, NO = ("true", "yes", "y", "t", "positive"), ("false", "no", "n", "f", "negative")
# What R, Excel, pandas and SQL write for no value. "None" is too often a class.
NO_LABEL = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "?")
# Under this name, which no column has, pieces keep the number of their text.
ORIGIN = ""


@dataclasses.dataclass(frozen=True)
class Labelling:
    """Where the label comes from.

    Attributes:
        parts: The columns of the data that it is made of. An autoencoder has none.
        piece_length: For the next token, how many are predicted in one record.
        tokens: Whether those are "words" or "chars".
        no_label: Text that means that a record has no label.
    """

    parts: Sequence[str]
    piece_length: int = 0
    tokens: str = ""
    no_label: Sequence[str] = NO_LABEL

    @property
    def label(self) -> str:
        return ",".join(self.parts)

    def applied(self, store: Store, say: Callable[[int], None]) -> Store:
        """Returns the labelled records. `say` gets the number of any others."""
        if not self.parts:
            return store
        columns = self.schema(store.schema)
        if isinstance(store, ClientSource):

            def read_clients(ids: Sequence[str]) -> tuple[Records, np.ndarray]:
                records, sizes = store.read(ids)
                rows = self._labelled(records, say)
                shaped, origins = self._shaped(records.take(rows))
                return shaped, sources.sizes_of(rows[origins], sizes)

            return ClientSource(store.ids, columns, read_clients, store.checksum)

        if not self.parts[1:] and "int" in str(columns[self.label].dtype):
            return store  # Integers have no gaps, and masks would take long to read.
        rows = self._labelled(store.read(None, self.parts), say)
        kept = store.only(rows) if len(rows) < store.count else store
        if not (self.piece_length or self.parts[1:]):
            return kept
        if kept.checksum is None or self.piece_length:
            shaped, origins = self._shaped(kept.read(None, None))
            owners = None if kept.owners is None else kept.owners[origins]
            return Rows.of(columns, shaped, owners)

        def read_rows(
            rows: np.ndarray | None, names: Collection[str] | None
        ) -> Records:
            names = None if names is None else {*names, *self.parts} - {self.label}
            return self._shaped(kept.read(rows, names))[0]

        return dataclasses.replace(kept, schema=columns, read=read_rows)

    def values(self, records: Records) -> np.ndarray:
        """Returns each record's label, which is missing where it has none."""
        if not self.parts[1:]:
            return self._cells(records, self.label)
        return np.column_stack([self._numbers(records, name) for name in self.parts])

    def schema(self, columns: Schema) -> Schema:
        """Returns the schema in which the label is one column."""
        if self.piece_length:
            return {self.label: columns[self.label]}
        if not self.parts[1:]:
            return columns
        others = {name: c for name, c in columns.items() if name not in self.parts}
        width = sum(math.prod(columns[name].shape) for name in self.parts)
        return others | {self.label: Column("number", (width,), "float64")}

    def _labelled(self, records: Records, say: Callable[[int], None]) -> np.ndarray:
        missing = is_missing(self.values(records))
        rows = np.flatnonzero(~missing.all(tuple(range(1, missing.ndim))))
        if len(rows) < len(records):
            say(len(records) - len(rows))
        return rows

    def _shaped(self, records: Records) -> tuple[Records, np.ndarray]:
        """Also returns the record that each new one is from."""
        if self.piece_length:
            texts = records[self.label]
            cut, rows = tokens.pieces(texts, self.tokens, self.piece_length)
            return Records({self.label: cut, ORIGIN: rows}), rows
        if self.parts[1:]:
            others = records.columns(n for n in records.arrays if n not in self.parts)
            records = Records(others | {self.label: self.values(records)})
        return records, np.arange(len(records))

    def _cells(self, records: Records, name: str) -> np.ndarray:
        values = records[name]
        if not is_text(values) or values.ndim > 1 or self.piece_length:
            return values
        words = [word.encode() for word in self.no_label]
        is_word = pd.Series(values, dtype=object).isin(words)
        return np.where(is_word, np.array(b"", object), values)

    def _numbers(self, records: Records, name: str) -> np.ndarray:
        values = self._cells(records, name)
        if not is_text(values):  # An array is one head's label.
            width = math.prod(values.shape[1:])
            return values.reshape(len(values), width).astype(float)
        meanings = dict.fromkeys(YES, 1.0) | dict.fromkeys(NO, 0.0) | {"": np.nan}
        codes, cells = pd.factorize(values.ravel())
        for cell in map(plain, cells):
            if values.ndim > 1 or cell.lower() not in meanings:
                raise errors.Error(
                    "--label_columns needs columns of numbers, or of true and false, "
                    f"but {name!r} has {cell!r}."
                )
        return np.array([meanings[plain(cell).lower()] for cell in cells])[codes]
