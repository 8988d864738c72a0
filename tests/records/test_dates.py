import datetime

import h5py
import numpy as np
import pandas as pd
import pytest

import tffrun
from tests import reading
from tffrun.records.options import Column

MOMENTS = [
    datetime.datetime(2023, 1, 5, 0, 7, 9),
    datetime.datetime(2023, 9, 30, 12, 0, 0),
    datetime.datetime(2024, 2, 29, 23, 59, 58),
]
DAY, MINUTE, SECOND = "%Y-%m-%d", "%Y-%m-%d %H:%M:00", "%Y-%m-%d %H:%M:%S"
SPELLINGS = {
    DAY: [
        "%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d/%m/%Y", "%-m/%-d/%Y", "%d.%m.%Y",
        "%-d. %-m. %Y", "%d-%m-%Y", "%d/%m/%y", "%-m/%-d/%y", "%d.%m.%y", "%d %b %Y",
        "%-d-%b-%y", "%B %-d, %Y", "%A, %B %-dth, %Y", "%a %d/%m/%Y", "%d%^b%Y",
        "%b. %-d, %Y", "%Y-%b-%d", "%Y年%-m月%-d日", "%-dth of %B %Y",
    ],
    MINUTE: ["%d/%m/%Y %H:%M", "%-m/%-d/%y %-I:%M %p", "%B %-d, %Y at %-I:%M%P"],
    SECOND: [
        SECOND, "%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%dT%H:%M:%S.999999-08:00",
        "%Y-%m-%d %H:%M:%S,5 UTC", "%Y%m%dT%H%M%SZ", "%a, %d %b %Y %H:%M:%S +0530",
        "%a %b %d %H:%M:%S PDT %Y", "%d/%b/%Y:%H:%M:%S -0700", "%-d.%-m.%y, %H:%M:%S",
        "%m/%d/%Y %I:%M:%S.000 %p", "%a %b %e %H:%M:%S %Y",
        "%a %b %d %Y %H:%M:%S GMT+0100 (Central European Time)",
    ],
    "%Y-%m-01": ["%Y-%m", "%m/%Y", "%B %Y", "%b-%Y"],
    "%H:%M:%S": ["%H:%M:%S", "%-I:%M:%S\N{NARROW NO-BREAK SPACE}%p", "%H:%M:%S.25"],
    "%H:%M:00": ["%-H:%M", "%I:%M %p"],
    "%H:00:00": ["%-I %p"],
}  # fmt: skip


def write(path, cells):
    pd.DataFrame({"when": cells, "label": 1}).to_csv(path, index=False)
    return path


@pytest.fixture
def read(tmp_path):
    def read(cells, **options):
        path = write(tmp_path / "a.csv", cells)
        return when(reading.read(path, **options).train)

    return read


def when(records):
    return [cell.decode() for cell in records.columns["when"]]


def spelled(codes):
    return [moment.strftime(codes) for moment in MOMENTS]


@pytest.mark.parametrize(
    ("written", "expected"), [(w, e) for e, each in SPELLINGS.items() for w in each]
)
def test_each_spelling_becomes_the_one(read, written, expected):
    assert read([*spelled(written), "", "NA"]) == [*spelled(expected), "", ""]


def test_spellings_can_be_mixed(read):
    assert read(["2023-01-05", "6 Jan 2023 10:00", "2023-01-06T24:00"]) == [
        "2023-01-05 00:00:00",
        "2023-01-06 10:00:00",
        "2023-01-07 00:00:00",
    ]


@pytest.mark.parametrize(
    "cells",
    [
        ["1.2.3", "1.10.12", "2.0.1"],
        ["2023.1.2", "2023.2.1"],
        ["1-5", "10-19", "20-29"],
        ["1/2", "3/4", "1/12"],
        ["1/1000", "1/2000"],
        ["2010-11", "2011-12", "2012-13"],
        ["1990-1999", "2000-2009"],
        ["12-34-56", "10-11-12", "20-01-02"],
        ["45-01-12", "67-03-04"],
        ["4711-03-12", "8100-31-01"],
        ["16:9", "4:3", "1:10"],
        ["12:30", "14:10", "45:10"],
        ["09:00-10:00", "09:00-12:00", "9am-11"],
        ["May", "June", "Monday", "today"],
        ["see 2023-01-05", "on 2023-01-06 at noon"],
        ["10.0.0.1", "10.0.0.2"],
    ],
)
def test_what_only_resembles_dates_stays_as_it_is(read, cells):
    assert read(cells) == cells


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["01/01/2023", "01/02/2023"], {}, "line 3.*'01/02/2023'.*--date_format"),
        (["23/01/05", "23/01/30", "23/02/17"], {}, "line 2.*year first.*--date_format"),
        (["13/01/2023", "14/01/2023", "01/15/2023"], {}, "line 4.*the day first"),
        (["01/02/2023", "01/15/2023"], {"date_format": "%d/%m/%Y"}, "line 3"),
        (["2023-01-05", "2023-01-06", "soon"], {}, "line 4.*'soon' is not a date"),
        (["2023-01", "2023-02", "soon"], {}, "line 4.*'soon' is not a date"),
        (["2023-01-05", "2023-02-30", "2023-03-01"], {}, "line 3.*is not a date"),
        (["2023-01-05", "10:30", "2023-03-01"], {}, "line 3.*is not a date"),
        (["17", "18"], {"date_columns": ("when",)}, "line 2.*'17'.*--date_format"),
        (["230105"], {"date_columns": ("when",)}, "--date_format"),
        (["20230105", "20231305", "20230106"], {"date_columns": ("when",)}, "line 3"),
        (["red", "blue"], {"date_columns": ("when",)}, "line 2.*is not a date"),
        (["5 x"], {"date_format": "%d %Q"}, "--date_format=%d %Q cannot be used"),
    ],
)
def test_doubt_stops_with_the_line(read, cells, options, message):
    with pytest.raises(tffrun.Error, match=message):
        read(cells, **options)


@pytest.mark.parametrize(
    ("cell", "codes", "expected"),
    [
        ("01/02/2023", "%d/%m/%Y", "2023-02-01"),
        ("01/02/2023", "%m/%d/%Y", "2023-01-02"),
        ("01.02.2023 10:30", "%d/%m/%Y", "2023-02-01 10:30:00"),
        ("23/01/05", "%y/%m/%d", "2023-01-05"),
        ("2023-02-01", "%d/%m/%Y", "2023-02-01"),
        ("Jan-23", "%b-%y", "2023-01-01"),
        ("10h30", "%Hh%M", "10:30:00"),
        ("2023_005 10 +0900", "%Y_%j %H %z", "2023-01-05 10:00:00"),
    ],
)
def test_a_format_settles_it(read, cell, codes, expected):
    assert read([cell], date_format=codes) == [expected]


@pytest.mark.parametrize(
    ("cell", "codes", "expected"),
    [
        ("20230105", None, "2023-01-05"),
        ("20230105.0", "%d/%m/%Y", "2023-01-05"),
        ("202301051030", None, "2023-01-05 10:30:00"),
        ("1672914600", None, "2023-01-05 10:30:00"),
        ("1672914600999", None, "2023-01-05 10:30:00"),
        ("86400", "unix", "1970-01-02 00:00:00"),
        ("44931", None, "2023-01-05"),
        ("44931,4375", "excel", "2023-01-05 10:30:00"),
        ("0.4375", "excel", "10:30:00"),
        ("1012023", "%d%m%Y", "2023-01-01"),
        ("1030", "%H%M", "10:30:00"),
    ],
)
def test_numbers_are_dates_if_they_are_named(read, cell, codes, expected):
    assert read([cell, ""], date_columns=("when",), date_format=codes) == [expected, ""]


@pytest.mark.parametrize(
    "options",
    [
        {"text_columns": ("when",)},
        {"label_column": "when"},
        {"finds_dates": False},
    ],
)
def test_some_columns_are_never_rewritten(read, options):
    assert read(["01/02/2023"], **options) == ["01/02/2023"]


def test_numbers_that_may_be_dates_are_pointed_out(tmp_path, caplog):
    (path := tmp_path / "a.csv").write_text("visit date,pay,y\n44931,44931,1\n")
    assert reading.read(path).train.columns["visit_date"] == [44931]
    (message,) = caplog.messages
    assert "'visit_date'" in message and "--date_columns" in message


def test_a_short_year_that_may_lie_ahead_needs_the_latest_year(read):
    cells = ["31/01/70", "31/12/66", "29/02/04"]
    with pytest.raises(tffrun.Error, match=r"line 3.* 1966 or 2066.*--latest_year"):
        read(cells)

    assert read(cells, latest_year=2025) == ["1970-01-31", "1966-12-31", "2004-02-29"]
    assert read(cells, latest_year=2069) == ["1970-01-31", "2066-12-31", "2004-02-29"]
    assert read(["31 Dec 66"], latest_year=2025) == ["1966-12-31"]


def test_dates_can_be_in_any_century(read):
    cells = ["0800-12-25", "1492-10-12", "2210-06-01", "9999-12-31"]

    assert read(cells) == cells
    assert read(["25/12/1066", "01/02/2300"]) == ["1066-12-25", "2300-02-01"]


def test_a_time_zone_is_not_dropped_unseen(read, caplog):
    assert read(["2023-01-05 10:00"]) and not caplog.messages
    assert read(["2023-01-05T10:00+09:00"]) == ["2023-01-05 10:00:00"]
    assert (
        "line 2, column 'when': '2023-01-05T10:00+09:00' has a time zone" in caplog.text
    )


def test_the_files_of_a_folder_settle_each_other(tmp_path):
    write(tmp_path / "a.csv", ["01/02/2023"])
    write(tmp_path / "b.csv", ["13/02/2023", "03/04/2023"])
    expected = ["2023-02-01", "2023-02-13", "2023-04-03"]
    assert when(reading.read(tmp_path).train) == expected
    write(tmp_path / "c.csv", ["02/13/2023", "03/04/2023"])
    with pytest.raises(tffrun.Error, match=r"a\.csv, line 2"):
        reading.read(tmp_path)
    (tmp_path / "a.csv").unlink()
    assert when(reading.read(tmp_path).train)[1::2] == [
        "2023-04-03",
        "2023-03-04",
    ]


def test_held_out_data_follows_the_training_data(tmp_path, read):
    train = reading.read(write(tmp_path / "t.csv", ["02/13/2023"])).train

    assert train.schema["when"] == Column("time", order="month")
    assert read(["01/02/2023"], schema=train.schema) == ["2023-01-02"]
    assert read(["01/02/2023"], schema={"when": Column("text")}) == ["01/02/2023"]


def test_a_worker_offers_unsettled_dates_as_they_are_written(tmp_path, caplog):
    cells = ["01/02/2023", "3.4.23 10:30 PM"]

    train = reading.read(write(tmp_path / "a.csv", cells), defers_doubts=True).train

    assert when(train) == cells and "--date_format" in caplog.text
    assert "the day or the month" in train.schema["when"].doubt


def test_clients_that_stay_in_their_file_share_one_order(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        for client, cell in enumerate(["02/13/2023", *["01/02/2023"] * 6]):
            file[f"examples/{client}/when"] = [cell]

    clients = reading.opened(path, most_bytes=0).train

    assert clients.read(["6"])[0]["when"].tolist() == [b"2023-01-02"]


@pytest.mark.parametrize("most_bytes", [0, None])
def test_typed_dates_and_text_in_other_formats(tmp_path, most_bytes):
    times = pd.Series([*MOMENTS, None])
    alike = {"text": [*spelled("%d/%m/%Y"), ""], "unix": [1672914600] * 4}
    alike |= {"site": [1] * 4, "y": [1] * 4}
    typed = {"when": times.dt.tz_localize("Asia/Tokyo"), "day": times.dt.date}
    pd.DataFrame(typed | alike).to_parquet(tmp_path / "a.parquet")
    typed = {"when": times.to_numpy("M8[ns]"), "day": times.to_numpy().astype("M8[D]")}
    np.savez(tmp_path / "a.npz", **typed, **alike)
    options = {"client_column": "site", "date_columns": ["unix"]}

    for path in tmp_path.iterdir():
        train = reading.opened(path, most_bytes=most_bytes, **options).train
        found = reading.Whole.of(train)

        days = [day.encode() for day in [*spelled(DAY), ""]]
        assert when(found) == [*spelled(SECOND), ""] and found.lists["day"] == days
        assert found.columns["unix"][0] == b"2023-01-05 10:30:00"
        assert train.read(np.array([0]), None)["text"].tolist() == days[:1]
