"""What a table's cells say: nothing, a number in one of two notations, or text."""

import functools
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", "?"]
_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_DRESSED_NUMBER = r"^[-+(<>$€£ ]*\d[\d.,]*(\)|-| ?[%€$£]| \pL+)?$"


class Cells:
    """One column. Each distinct cell is looked at once; results are by row."""

    def __init__(self, cells: pa.ChunkedArray) -> None:
        encoded = cells.cast(pa.large_string()).combine_chunks().dictionary_encode()
        self._distinct = encoded.dictionary
        self._codes = encoded.indices.to_numpy()

    def __getitem__(self, row: int | np.integer) -> str:
        return self._distinct[self._codes[row]].as_py()

    @functools.cached_property
    def missing(self) -> np.ndarray:
        """Where a cell is empty, or is one of the usual words for that."""
        words = pa.array(_MISSING, pa.large_string())
        return self._by_row(pc.is_in(pc.ascii_lower(self._distinct), words))

    @functools.cached_property
    def with_point(self) -> np.ndarray:
        """The values if 1,234.5 is how numbers are written, else NaN."""
        return self._numbers(decimal=".", thousands=",")

    @functools.cached_property
    def with_comma(self) -> np.ndarray:
        """The values if 1.234,5 is how numbers are written, else NaN."""
        return self._numbers(decimal=",", thousands=".")

    def resemble_numbers(self) -> np.ndarray:
        """Where a cell is a number, perhaps with a unit or a currency."""
        return self._by_row(pc.match_substring_regex(self._distinct, _DRESSED_NUMBER))

    def text(self, *, as_bytes: bool) -> np.ndarray:
        """The cells, with accents and spaces spelled one way."""
        words: list = [
            unicodedata.normalize("NFC", cell).replace("\N{NO-BREAK SPACE}", " ")
            for cell in self._distinct.to_pylist()
        ]
        if as_bytes:
            words = [word.encode() for word in words]
        return np.array(words, object)[self._codes]

    def _numbers(self, decimal: str, thousands: str) -> np.ndarray:
        grouping = f"[{thousands}{_SPACES}]"
        whole = rf"(\d+|[1-9]\d{{0,2}}({grouping}\d{{3}})+)"
        number = rf"^[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?$"
        cells = pc.replace_substring(self._distinct, "\N{MINUS SIGN}", "-")
        cells = pc.if_else(pc.match_substring_regex(cells, number), cells, None)
        cells = pc.replace_substring_regex(cells, grouping, "")
        values = pc.replace_substring(cells, decimal, ".").cast(pa.float64())
        return self._by_row(pc.if_else(pc.is_finite(values), values, None))

    def _by_row(self, by_distinct_cell: pa.Array) -> np.ndarray:
        return by_distinct_cell.to_numpy(zero_copy_only=False)[self._codes]
