import gzip

import numpy as np
import pandas as pd
import pytest

from tests import reading
from tffrun.records import schema, streaming
from tffrun.records.options import Column, ReadOptions
from tffrun.records.records import joined

# Only the last row settles the decimal mark and the order of day and month.
TABLE = (
    "pay\twhen\tzip\n"
    + "".join(f"1.250\t01/02/2023\t{n}\n" for n in range(260))
    + "0,5\t13/02/2023\tx\n"
)
COLUMNS = {
    "pay": Column("number"),
    "when": Column("time", order="month"),
    "zip": Column("text"),
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("tffrun.records.formats.grids._CELLS_A_PIECE", 100)
    monkeypatch.setattr("tffrun.records.formats.parquet._VALUES_A_PIECE", 10)


def pieces(path, columns):
    options = ReadOptions(schema=columns)
    return [
        schema.read(sheet, options)[1].take(np.arange(count))
        for sheet, count in streaming.pieces(path, options)
    ]


def test_pieces_agree_with_what_only_the_end_of_the_file_settles(tmp_path):
    (path := tmp_path / "a.tsv.gz").write_bytes(gzip.compress(TABLE.encode()))

    first, *others = pieces(path, COLUMNS)

    assert others and (first["pay"][0], first["when"][0]) == (1250, b"2023-02-01")
    whole = reading.read(path, text_columns=["zip"]).train
    np.testing.assert_equal(joined([first, *others]).columns(), whole.columns)


def test_parquet_comes_in_pieces(tmp_path):
    x = np.arange(24).reshape(12, 2)
    pd.DataFrame({"id": range(12), "x": list(x)}).to_parquet(tmp_path / "a.parquet")

    found = pieces(tmp_path / "a.parquet", {"id": Column("number")})

    assert len(found) == 4
    np.testing.assert_equal(joined(found).columns(), {"id": np.arange(12), "x": x})
