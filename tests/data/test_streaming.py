import gzip

import numpy as np
import pandas as pd
import pytest

import tffrun
from tffrun.apps.data import files
from tffrun.apps.data.records import ReadOptions, joined

# Only the last row settles the decimal mark and the order of day and month.
TABLE = (
    "id\tpay\twhen\tzip\n"
    + "".join(f"0{n}\t1.250\t01/02/2023\t{n}\n" for n in range(260))
    + "NA\t0,5\t13/02/2023 10:00\tx\n"
)
OPTIONS = ReadOptions(
    text_columns=("zip",), ignore_columns=("id",), written_columns=("id", "when")
)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("tffrun.apps.data.delimited._CELLS_A_PIECE", 100)
    monkeypatch.setattr("tffrun.apps.data.parquet._VALUES_A_PIECE", 10)


def test_pieces_agree_with_what_only_the_end_of_the_file_settles(tmp_path):
    (path := tmp_path / "a.tsv.gz").write_bytes(gzip.compress(TABLE.encode()))
    pieces = list(files.chunks(path, OPTIONS))
    assert len(pieces) > 1
    assert pieces[0].columns["pay"][0] == 1250
    assert pieces[0].columns["when"][0] == b"2023-02-01 00:00:00"
    whole = files.read(path, OPTIONS).train
    np.testing.assert_equal(joined(pieces).columns, whole.columns)
    ids = [cell for piece in pieces for cell in piece.written["id"]]
    assert ids == [*(f"0{n}" for n in range(260)), "NA"]
    assert pieces[0].written["when"][0] == "01/02/2023"


def test_a_column_of_numbers_stays_one(tmp_path):
    (path := tmp_path / "a.csv").write_text("a,b\nx,1\ny,2\n")
    with pytest.raises(tffrun.Error, match="line 2, column 'a': 'x' is not a number"):
        list(files.chunks(path, ReadOptions(number_columns=("a",))))


def test_parquet_comes_in_pieces_and_an_npz_whole(tmp_path):
    x = np.arange(24).reshape(12, 2)
    pd.DataFrame({"id": range(12), "x": list(x)}).to_parquet(tmp_path / "a.parquet")
    np.savez(tmp_path / "a.npz", id=range(12), x=x)
    options = ReadOptions(ignore_columns=("id",), written_columns=("id",))
    for name, count in ("a.parquet", 4), ("a.npz", 1):
        pieces = list(files.chunks(tmp_path / name, options))
        assert len(pieces) == count
        np.testing.assert_equal(joined(pieces).columns, {"x": x})
        assert pieces[-1].written["id"][-1] == "11"
