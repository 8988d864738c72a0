import io
import re
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import tffrun
from tests import reading

CLEAN = """\
site,net pay,town,label
007,1234.5,Köln,yes
7,-0.25,"Aix, Provence",no
007,3,Köln,yes
"""
SEMICOLONS = """\
site;net pay;town;label
007;1.234,5;Köln;yes
7;-0,25;Aix, Provence;no
007;3;Köln;yes
"""
SAVED = {
    "clean": CLEAN.encode(),
    "semicolons and decimal commas": SEMICOLONS.encode(),
    "tabs": SEMICOLONS.replace(";", "\t").encode(),
    "Excel's separator line": f"sep=;\n{SEMICOLONS}".encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16, big end first": f"\N{BYTE ORDER MARK}{CLEAN}".encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "Windows, late": (" " * 50_000 + "\n" + CLEAN).encode("cp1252"),
    "Windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old Mac": CLEAN.replace("\n", "\r").encode(),
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n  \n").encode(),
    "title": f"Pay, by site\nExported,today,,\n\n{CLEAN}".encode(),
    "spaces and case": CLEAN.replace("site,net pay", " Site , NET  Pay").encode(),
    "spaces in cells": CLEAN.replace("007,3,Köln", " 007 , 3, Köln ").encode(),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"').encode(),
    "trailing separators": CLEAN.replace("\n", ",\n").encode(),
    "decomposed accents": CLEAN.replace("ö", "o\N{COMBINING DIAERESIS}", 1).encode(),
    "spaces between cells": b'site  "net pay" town label\n'
    b" 007 1234.5\tK\xc3\xb6ln yes \n"
    b'7 -0.25 "Aix, Provence" no\n007 3 K\xc3\xb6ln yes\n',
    "row numbers": pd.read_csv(io.StringIO(CLEAN), dtype=str).to_csv().encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "pay.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return reading.read(path, **options).train

    return read


def assert_is_the_clean_table(records):
    assert records.owners.tolist() == ["007", "7", "007"]
    assert records.lists == {
        "net_pay": [1234.5, -0.25, 3.0],
        "town": ["Köln".encode(), b"Aix, Provence", "Köln".encode()],
        "label": [b"yes", b"no", b"yes"],
    }


@pytest.mark.parametrize("way", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(read, way):
    assert_is_the_clean_table(read(SAVED[way], client_column="site"))


def test_the_header_is_found_below_a_title_without_a_column_to_look_for(read):
    assert list(read(SAVED["title"]).columns) == ["site", "net_pay", "town", "label"]


def test_parquet_reads_like_the_same_csv(tmp_path):
    frame = pd.read_csv(io.StringIO(CLEAN), dtype={"site": str, "town": "category"})
    frame.set_axis([9, 4, 5]).to_parquet(tmp_path / "pay.parquet")
    source = reading.read(tmp_path / "pay.parquet", client_column="site")
    assert_is_the_clean_table(source.train)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,x\n\n2,y\nten,z\n", "line 5, column 'a': 'ten' is not a number"),
        ('a,b\n1,"x\nx"\n2,y\nsix,z\n', "line 5, column 'a': 'six' is not a number"),
        ("a;b\n1.234;x\n", "line 2, column 'a': '1.234' can be 1.234 or 1234"),
        ('a,b\n"1,234",x\n', "line 2, column 'a': '1,234' can be 1234 or 1.234"),
        ("a;b\n1.5;x\n2,5;y\n", "line 3, column 'a': '2,5' does not have the decimal"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "line 3: 3 cells, but the table has 2"),
        ('a,b\n1,"x\n2,y\n', "line 2: unexpected end of data"),
        ("p,x\ne,x\np,b\n", "line 1: expected a header"),
        ("1,2\n3,4\n", "line 1: expected a header"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "line 4: 'Total' looks like a row of totals"),
        ("a,b\n", "has no rows"),
        ("\n", "is empty"),
        ("PK\3\4\0\0", "is not text"),
    ],
)
def test_what_cannot_be_read_for_sure_is_refused_with_its_place(read, content, message):
    with pytest.raises(tffrun.Error, match=rf"pay\.csv,? {re.escape(message)}"):
        read(content)


@pytest.mark.parametrize(
    ("content", "decimal", "expected"),
    [
        ("a;b\n1.234;1\n", ".", 1.234),
        ("a;b\n1.234;1\n", ",", 1234),
        ("a;b\n1.234;0,5\n", None, 1234),
        ("a;b\n1.234;0.5\n", None, 1.234),
        ("a,b\n1.234,1\n", None, 1.234),
    ],
)
def test_the_option_or_the_file_settles_a_decimal_mark(
    read, content, decimal, expected
):
    assert read(content, decimal=decimal).columns["a"].tolist() == [expected]


def test_empty_cells_are_missing_values_and_are_counted(read, caplog):
    records = read("a,b\n1,NA\n,x\nn/a,x\n")
    np.testing.assert_array_equal(records.columns["a"], [1, np.nan, np.nan])
    assert records.columns["b"].tolist() == [b"NA", b"x", b"x"]
    assert "pay.csv, line 3, column 'a': no finite value (2 in " in caplog.text


def test_a_count_says_how_many_are_in_the_file_that_it_names(tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n1,x\n2,x\n3,x\nten,x\n")
    (tmp_path / "b.csv").write_text("a,b\nsix,x\nsix,x\n")

    with pytest.raises(tffrun.Error, match="1 like it, and 2 in 1 other file"):
        reading.read(tmp_path)


def test_numbers_with_units_are_not_silently_taken_for_text(read, caplog):
    read("a,b\n12 kg,1\n15 kg,2\n")
    assert "line 2, column 'a': '12 kg' is read as text" in caplog.text


def test_columns_can_be_kept_as_text_or_left_out(read):
    content = "zip,note,b\n01,1,5\n1,oops,6\n"
    records = read(content, text_columns=("zip",), ignore_columns=("note",))
    assert records.lists == {"zip": [b"01", b"1"], "b": [5, 6]}


def test_a_client_column_must_exist_and_be_filled(read):
    with pytest.raises(tffrun.Error, match=r"no column 'c'.*columns are 'a', 'b'"):
        read("a,b\nx,1\n", client_column="c")
    with pytest.raises(tffrun.Error, match="line 3, column 'a': the client's id"):
        read("a,b\nx,1\n,2\n", client_column="a")


def test_each_file_in_a_folder_is_a_client_with_its_own_notation(tmp_path):
    (tmp_path / "007.csv").write_text("a,b\n1.5,x\n1.250,y\n")
    (tmp_path / "7.csv").write_text("B;A\nz;2,5\nz;1.250\n")
    (tmp_path / "._7.csv").write_bytes(b"\0")
    records = reading.read(tmp_path).train
    assert records.owners.tolist() == ["007", "007", "7", "7"]
    assert records.columns["a"].tolist() == [1.5, 1.25, 2.5, 1250]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("two.csv", "a,b\n1,x\nten,x\n", r"two\.csv, line 3, column 'a'"),
        ("two.csv", "a,c\n1,x\n", r"two\.csv has the columns 'b', 'c'"),
        ("one.tsv", "a\tb\n1\tx\n", "would both be client 'one'"),
        ("two.parquet", "a,b\n", "not a readable Parquet file"),
    ],
)
def test_the_odd_file_in_a_folder_is_named(tmp_path, name, content, message):
    (tmp_path / "one.csv").write_text("a,b\n1,x\n")
    (tmp_path / name).write_text(content)
    with pytest.raises(tffrun.Error, match=message):
        reading.read(tmp_path)


def test_a_long_table_is_never_all_python_objects_at_once(read, monkeypatch):
    monkeypatch.setattr("tffrun.records.formats.grids._CELLS_A_PIECE", 1000)
    rows = 20_000
    content = "a,b,c,d\n" + "".join(f"{n},red,green,blue\n" for n in range(rows))
    tracemalloc.start()
    records = read(content)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(records.columns["a"], np.arange(rows))
    assert peak < rows * 4 * 50  # The smallest Python string takes 50 bytes.


@pytest.mark.parametrize("first", ["", "|a remark\n", "Site,Net Pay,Town,Label\n"])
def test_column_names_are_the_header_of_a_table_without_one(read, first):
    names = (
        ["site", "pay", "town", "label"]
        if "Site" not in first
        else ["site", "net pay", "town", "label"]
    )
    text = first + CLEAN.partition("\n")[2]

    found = read(
        text, column_names=names, client_column="site", rename_columns=["pay:net pay"]
    )

    assert_is_the_clean_table(found)


def test_a_repeated_name_gets_a_number(read, caplog):
    assert read("a, A,a_2,a\n1,2,3,4\n").lists == {
        "a": [1],
        "a_3": [2],
        "a_2": [3],
        "a_4": [4],
    }
    assert "column 2 is another 'a', so it is named 'a_3'" in caplog.text


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (["c:d"], "no column to rename to 'd'"),
        (["a:b"], "two columns the name 'b'"),
        (["a:"], "OLD:NEW"),
    ],
)
def test_a_renaming_that_cannot_be_done_is_refused(read, pairs, message):
    with pytest.raises(tffrun.Error, match=message):
        read("a,b\n1,2\n", rename_columns=pairs)


def test_codes_and_infinity_are_missing_values(read):
    text = "a,b,c\n-200.0,unknown,0\nInfinity,x,1\nunknown,x,2\n0,y,-inf\n"

    found = read(text, missing_values=[-200, "unknown", "C:0"])

    nan = np.nan
    expected = {
        "a": [nan, nan, nan, 0],
        "b": [b"", b"x", b"x", b"y"],
        "c": [nan, 1, 2, nan],
    }
    np.testing.assert_equal(found.lists, expected)


def test_a_workbook_reads_like_the_same_csv(tmp_path):
    frame = pd.read_csv(io.StringIO(CLEAN), dtype={"site": str})
    frame.to_excel(path := tmp_path / "pay.xlsx", startrow=2, index=False)

    assert_is_the_clean_table(reading.read(path, client_column="site").train)


def test_one_of_several_sheets_must_be_named(tmp_path):
    seen = pd.to_datetime(["2023-02-01", "2023-03-01"])
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as book:
        pd.DataFrame({"note": ["Read me"]}).to_excel(book, sheet_name="About")
        frame = pd.DataFrame({"seen": seen, "dose": [1.234, None]})
        frame.to_excel(book, sheet_name="May 1.0", index=False)

    with pytest.raises(tffrun.Error, match=r"'About', 'May 1.0'.*book.xlsx#About"):
        reading.read(path)
    expected = {"seen": [b"2023-02-01", b"2023-03-01"], "dose": [1.234, np.nan]}
    np.testing.assert_equal(reading.read(f"{path}#May 1.0").train.lists, expected)


def test_digits_that_a_float_cannot_keep_are_pointed_out(read, caplog):
    read("code,y\n12345678901234567891,1\n")

    assert "column 'code' keeps 16 digits" in caplog.text


@pytest.mark.parametrize("first", ["colour,age,class\n", ""])
def test_column_names_replace_a_header_and_keep_a_first_record(tmp_path, first):
    (path := tmp_path / "a.csv").write_text(first + "red,1,yes\nblue,2,no\n" * 15)

    found = reading.read(path, column_names=["c", "k", "label"]).train

    assert found.lists["k"] == [1, 2] * 15
