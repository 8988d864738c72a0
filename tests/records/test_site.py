"""What a worker offers and tells of its own records."""

import dataclasses
import json
import subprocess
import sys

import pytest

import tffrun
from tffrun.records.labelling import Labelling
from tffrun.records.selection import Selection
from tffrun_worker import command

ALL = Selection(["x", "y"], Labelling(["y"]), "by_id", 0, 1)


@pytest.fixture
def site(tmp_path):
    def site(text, *flags, path="north.csv"):
        if text:
            (tmp_path / path).write_text(text)
        values = command.define_flags()
        values(["tffrun-worker", f"--data={tmp_path / path}", *flags])
        return command._site(values)

    return site


def lists(site, client, selection=""):
    return {n: v.tolist() for n, v in site.records(client, str(selection)).items()}


def test_a_table_is_split_by_its_client_column(site):
    held = site("Site,x,y\n7,1,a\n007,2,b\n7,3,c\n", "--client_column=SITE")

    assert held.sizes == {"007": 1, "7": 2}
    assert lists(held, "7") == {"x": [1, 3], "y": [b"a", b"c"]}
    with pytest.raises(tffrun.Error, match="no client '8'"):
        held.records("8", str(ALL))


@pytest.mark.parametrize("held_out", [False, True, -2, -1, 2, "yes"])
def test_a_site_counts_the_records_that_it_would_read(site, held_out):
    held = site("x,y\n" + "1,a\n2,b\n" * 20)
    selection = str(dataclasses.replace(ALL, fraction=0.1, held_out=held_out))

    read = held.records("north", selection)["x"]

    assert held.count(None, selection) == len(read) == (4 if held_out else 36)


def test_a_table_without_clients_is_one_client_and_needs_no_tensorflow(tmp_path):
    (tmp_path / "north.csv").write_text("x,y\n1,a\n")
    script = (
        "import sys; from tffrun_worker import command;"
        "values = command.define_flags(); values(sys.argv);"
        "print(*command._site(values).sizes, 'tensorflow' in sys.modules)"
    )
    line = [sys.executable, "-c", script, f"--data={tmp_path}/north.csv"]

    assert subprocess.check_output(line, text=True) == "north False\n"


def test_a_worker_has_the_flags_that_an_error_asks_for(site):
    text = "Ada;01234;1,250\nBo;x9;2,500\nCy;7;-9\n"
    flags = ["--column_names=Name,Post,Dose", "--rename_columns=post:zip"]
    with pytest.raises(tffrun.Error, match="--text_columns"):
        site(text, "--decimal=,", *flags)

    flags += ["--text_columns=ZIP", "--ignore_columns=name", "--missing_values=-9,7"]
    for mark, doses in [(",", [1.25, 2.5]), (".", [1250, 2500])]:
        found = lists(site(text, *flags, f"--decimal={mark}"), "north")
        assert found["dose"][:2] == doses and found["dose"][2] != found["dose"][2]
        assert found["zip"] == [b"01234", b"x9", b""]


def test_a_missing_path_is_named(site):
    with pytest.raises(tffrun.Error, match="absent: No such file"):
        site(None, path="absent")


def test_a_sites_own_test_split_is_held_out_unless_a_share_is_asked_for(site):
    rows = [f"{n},a,{'test' if n < 2 else 'train'}\n" for n in range(12)]
    held = site("x,y,split\n" + "".join(rows))

    def sides(fraction):
        train = dataclasses.replace(ALL, fraction=fraction)
        parts = train, dataclasses.replace(train, held_out=True)
        return [lists(held, "north", part)["x"] for part in parts]

    assert sides(None) == [list(range(2, 12)), [0, 1]]
    train, held_out = sides(0.5)
    assert len(held_out) == 5 and sorted(train + held_out) == list(range(2, 12))


def test_the_cells_of_a_column_that_few_records_fill_stay_home(site):
    held = site("x,y\n777.5,a\n" + ",a\n" * 9)

    told = held.answer(str(ALL), json.dumps({"summarised": ["x"]}))
    told["statistics"] = told["statistics"].to_json()

    assert "777" not in json.dumps(told) + str(lists(held, "north", ALL))
    assert held.answer(str(ALL), "")["sparse"] == ["x"]


def test_the_digest_follows_the_records_unless_they_are_few(site):
    def digest(count, label):
        return site("x,y\n" + "1,a\n" * (count - 1) + f"1,{label}\n").digest

    assert digest(5, "a") == digest(5, "a") != digest(5, "b")
    assert digest(4, "a") == digest(4, "b")
