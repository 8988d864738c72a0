import subprocess
import sys

import pytest

import tffrun
from tffrun.apps.data import resident
from tffrun.apps.data.records import ReadOptions
from tffrun_worker import command


def options(*flags):
    values = command.define_flags()
    values(["tffrun-worker", *flags])
    return ReadOptions.of(values)


def test_a_table_is_split_by_its_client_column(tmp_path):
    (tmp_path / "a.csv").write_text("Site,x,y\n7,1,a\n007,2,b\n7,3,c\n")
    clients = resident.load(str(tmp_path / "a.csv"), options("--client_column=SITE"))
    assert {
        client: {name: values.tolist() for name, values in columns.items()}
        for client, columns in clients.items()
    } == {"007": {"x": [2], "y": [b"b"]}, "7": {"x": [1, 3], "y": [b"a", b"c"]}}


def test_a_table_without_clients_is_one_client_and_needs_no_tensorflow(tmp_path):
    (tmp_path / "north.csv").write_text("x,y\n1,a\n")
    script = (
        "import sys; from tffrun.apps.data import resident, records;"
        "print(*resident.load(sys.argv[1], records.ReadOptions()),"
        "'tensorflow' in sys.modules)"
    )
    line = [sys.executable, "-c", script, tmp_path / "north.csv"]
    assert subprocess.check_output(line, text=True) == "north False\n"


def test_a_worker_has_the_flags_that_an_error_asks_for(tmp_path):
    path = tmp_path / "north.csv"
    path.write_text("Name;Zip;Dose\nAda;01234;1,250\nBo;x9;2,500\n")
    flags = ["--text_columns=ZIP", "--ignore_columns=name"]
    with pytest.raises(tffrun.Error, match="--text_columns"):
        resident.load(str(path), options("--decimal=,"))

    for mark, doses in [(",", [1.25, 2.5]), (".", [1250, 2500])]:
        columns = resident.load(str(path), options(*flags, f"--decimal={mark}"))[
            "north"
        ]
        found = {name: values.tolist() for name, values in columns.items()}
        assert found == {"dose": doses, "zip": [b"01234", b"x9"]}


def test_a_missing_path_is_named(tmp_path):
    with pytest.raises(tffrun.Error, match="absent: No such file"):
        resident.load(str(tmp_path / "absent"), options())
