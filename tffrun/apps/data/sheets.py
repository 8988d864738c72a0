"""The cells of a table's file, before it is known what they mean."""

import collections
import dataclasses
from pathlib import Path

import numpy as np
import pyarrow as pa

from tffrun import errors
from tffrun.apps.data import decoding
from tffrun.apps.data.records import Columns, column_name

PARQUET_SUFFIXES = (".parquet", ".pq")
DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")


@dataclasses.dataclass(frozen=True)
class Sheet:
    """A file's rows, or some of them, with their cells as trimmed text.

    Attributes:
        lines: The line on which each row starts; in Parquet, the row's number.
        separator: None for Parquet.
        is_number: For the columns of which a schema says whether they are numbers.
        arrays: The columns that hold an array a row. Their cells are empty.
    """

    path: Path
    cells: dict[str, pa.ChunkedArray]
    lines: np.ndarray
    separator: str | None
    is_number: dict[str, bool] = dataclasses.field(default_factory=dict)
    arrays: Columns = dataclasses.field(default_factory=dict)

    def place(self, row: int) -> str:
        return f"{self.path}, {'line' if self.separator else 'row'} {self.lines[row]}"

    def take(self, rows: np.ndarray) -> "Sheet":
        return dataclasses.replace(
            self,
            cells={name: cells.take(rows) for name, cells in self.cells.items()},
            lines=self.lines[rows],
            arrays={name: values[rows] for name, values in self.arrays.items()},
        )


def joined(parts: list[Sheet]) -> Sheet:
    """Takes pieces of one file."""
    first = parts[0]
    for part in parts:
        for name, values in part.arrays.items():
            if values.shape[1:] != first.arrays[name].shape[1:]:
                raise errors.Error(
                    f"The lists in column {name!r} have one length at "
                    f"{first.place(0)}, and another at {part.place(0)}."
                )
    return dataclasses.replace(
        first,
        cells={
            name: pa.chunked_array([c for p in parts for c in p.cells[name].chunks])
            for name in first.cells
        },
        lines=np.concatenate([part.lines for part in parts]),
        arrays={n: np.concatenate([p.arrays[n] for p in parts]) for n in first.arrays},
    )


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in PARQUET_SUFFIXES


def is_table(path: Path) -> bool:
    return is_parquet(path) or unpacked(path).suffix.lower() in DELIMITED_SUFFIXES


def unpacked(path: Path) -> Path:
    """The path without any .gz."""
    return path.with_suffix("") if decoding.is_packed(path) else path


def names(header: list[str], where: str) -> list[str]:
    found = [column_name(cell) for cell in header]
    for name, count in collections.Counter(filter(None, found)).items():
        if count > 1:
            raise errors.Error(f"{where}: {count} columns are named {name!r}.")
    return found
