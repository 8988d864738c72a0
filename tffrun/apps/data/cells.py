"""What a table's cells say: nothing, a number in one of two notations, or text."""

import functools
import unicodedata
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tffrun.apps.data import date_spellings

_CELLS_AT_ONCE = 100_000
_MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", "?"]
_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_DRESSED_NUMBER = r"^[-+(<>$€£ ]*\d[\d.,]*(\)|-| ?[%€$£]| \pL+)?$"


class Cells:
    """One column. Each distinct cell is looked at once; results are by row."""

    def __init__(self, distinct: "_Distinct", codes: np.ndarray) -> None:
        self._distinct, self._codes = distinct, codes

    @classmethod
    def of(
        cls, columns: Mapping[str, pa.ChunkedArray], names: Sequence[str]
    ) -> Iterator[tuple[str, "Cells"]]:
        """Takes columns of one length. Short ones are quicker to look at together."""
        step = max(_CELLS_AT_ONCE // len(columns[names[0]]), 1) if names else 1
        for group in (names[at : at + step] for at in range(0, len(names), step)):
            chunks = [chunk for name in group for chunk in columns[name].chunks]
            both = cls.alone(pa.chunked_array(chunks))
            for name, codes in zip(
                group, both._codes.reshape(len(group), -1), strict=True
            ):
                yield name, cls(both._distinct, codes)

    @classmethod
    def alone(cls, cells: pa.ChunkedArray) -> "Cells":
        encoded = cells.cast(pa.large_string()).combine_chunks().dictionary_encode()
        return cls(_Distinct(encoded.dictionary), encoded.indices.to_numpy())

    def __getitem__(self, row: int | np.integer) -> str:
        return self._distinct.cells[self._codes[row]].as_py()

    @property
    def missing(self) -> np.ndarray:
        """Where a cell is empty, or is one of the usual words for that."""
        return self._distinct.missing[self._codes]

    @property
    def with_point(self) -> np.ndarray:
        """The values if 1,234.5 is how numbers are written, else NaN."""
        return self._distinct.with_point[self._codes]

    @property
    def with_comma(self) -> np.ndarray:
        """The values if 1.234,5 is how numbers are written, else NaN."""
        return self._distinct.with_comma[self._codes]

    def resemble_numbers(self) -> np.ndarray:
        """Where a cell is a number, perhaps with a unit or a currency."""
        return self._distinct.resemble_numbers[self._codes]

    def resemble_dates(self) -> np.ndarray:
        return self._distinct.resemble_dates[self._codes]

    def distinct(self) -> tuple[pa.Array, np.ndarray]:
        """The column's distinct cells, and which of them each row has."""
        if len(self._codes) < len(self._distinct.cells):
            own, codes = np.unique(self._codes, return_inverse=True)
        else:
            is_own = np.bincount(self._codes) > 0
            own, codes = np.flatnonzero(is_own), (np.cumsum(is_own) - 1)[self._codes]
        return self._distinct.cells.take(own), codes

    def written(self) -> np.ndarray:
        cells, codes = self.distinct()
        return np.array(cells.to_pylist(), object)[codes]

    def text(self, *, as_bytes: bool) -> np.ndarray:
        """The cells, with accents and spaces spelled one way."""
        cells, codes = self.distinct()
        words: list = list(map(spelled_one_way, cells.to_pylist()))
        if as_bytes:
            words = [word.encode() for word in words]
        return np.array(words, object)[codes]


def spelled_one_way(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


def count(rows: np.ndarray, files: np.ndarray, counted: str) -> str:
    """How many rows are marked, for a message that names the first one's file."""
    by_file = np.bincount(files[rows])
    here, *others = by_file[by_file > 0]
    if not others:
        return f"{here} {counted}"
    files_word = "other file" if len(others) == 1 else "other files"
    return f"{here} {counted}, and {sum(others)} in {len(others)} {files_word}"


class _Distinct:
    def __init__(self, cells: pa.Array) -> None:
        self.cells = cells

    @functools.cached_property
    def missing(self) -> np.ndarray:
        words = pa.array(_MISSING, pa.large_string())
        return np.asarray(pc.is_in(pc.ascii_lower(self.cells), words))

    @functools.cached_property
    def with_point(self) -> np.ndarray:
        return self._numbers(decimal=".", thousands=",")

    @functools.cached_property
    def with_comma(self) -> np.ndarray:
        return self._numbers(decimal=",", thousands=".")

    @functools.cached_property
    def resemble_numbers(self) -> np.ndarray:
        return np.asarray(pc.match_substring_regex(self.cells, _DRESSED_NUMBER))

    @functools.cached_property
    def resemble_dates(self) -> np.ndarray:
        return np.asarray(pc.match_substring_regex(self.cells, date_spellings.LIKELY))

    def _numbers(self, decimal: str, thousands: str) -> np.ndarray:
        grouping = f"[{thousands}{_SPACES}]"
        whole = rf"(\d+|[1-9]\d{{0,2}}({grouping}\d{{3}})+)"
        number = rf"^[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?$"
        cells = pc.replace_substring(self.cells, "\N{MINUS SIGN}", "-")
        cells = pc.if_else(pc.match_substring_regex(cells, number), cells, None)
        cells = pc.replace_substring_regex(cells, grouping, "")
        values = pc.replace_substring(cells, decimal, ".").cast(pa.float64())
        return np.asarray(pc.if_else(pc.is_finite(values), values, None))
