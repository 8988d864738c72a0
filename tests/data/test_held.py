import subprocess
import sys

import pytest

import tffrun
from tffrun.data import held


def test_a_table_is_split_by_its_client_column(tmp_path):
    (tmp_path / "a.csv").write_text("Site,x,y\n7,1,a\n007,2,b\n7,3,c\n")
    clients = held.load(str(tmp_path / "a.csv"), "SITE")
    assert {
        client: {name: values.tolist() for name, values in columns.items()}
        for client, columns in clients.items()
    } == {"007": {"x": [2], "y": [b"b"]}, "7": {"x": [1, 3], "y": [b"a", b"c"]}}


def test_a_table_without_clients_is_one_client_and_needs_no_tensorflow(tmp_path):
    (tmp_path / "north.csv").write_text("x,y\n1,a\n")
    script = (
        "import sys; from tffrun.data import held;"
        "print(*held.load(sys.argv[1], None), 'tensorflow' in sys.modules)"
    )
    command = [sys.executable, "-c", script, tmp_path / "north.csv"]
    assert subprocess.check_output(command, text=True) == "north False\n"


def test_a_missing_path_is_named(tmp_path):
    with pytest.raises(tffrun.Error, match="absent: No such file"):
        held.load(str(tmp_path / "absent"), None)
