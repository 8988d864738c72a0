"""What a site tells of values that few of its records have."""

import json

import numpy as np
import pandas as pd
import pytest

import tffrun
from tffrun.records.labelling import Labelling
from tffrun.records.options import ReadOptions
from tffrun.records.selection import Selection
from tffrun.records.site import Site
from tffrun.runs import migrations


def site_of(path, **options):
    return Site(path, ReadOptions(**options), 5, migrations.split_at_site)


def selecting(site, fraction=0, label=("y",), **others):
    return str(
        Selection([*site.schema], Labelling(label), "by_id", fraction, 0, **others)
    )


@pytest.mark.parametrize("usual", [0, 7, np.nan])
@pytest.mark.parametrize("is_vector", [False, True])
def test_sums_do_not_depend_on_a_value_that_stands_alone(tmp_path, usual, is_vector):
    def told(secret):
        x = np.r_[secret, np.full(49, usual)]
        x = np.stack([np.arange(50.0), x], 1) if is_vector else x
        np.savez(tmp_path / "a.npz", x=x, y=np.arange(50) % 2)
        site = site_of(tmp_path / "a.npz")
        told = site.answer(selecting(site), json.dumps({"summarised": ["x"]}))
        return told | {"statistics": told["statistics"].to_json()}

    assert told(98765.5) == told(-12.25)


def test_a_column_that_varies_in_enough_records_is_measured_as_it_is(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.r_[1:6, np.zeros(45)], y=np.arange(50) % 2)
    site = site_of(tmp_path / "a.npz")

    told = site.answer(selecting(site), json.dumps({"summarised": ["x"]}))

    assert told["statistics"].to_json()["summaries"]["x"]["moments"][0]["mean"] == 0.3


def test_a_site_without_a_labelled_record_has_no_client(tmp_path):
    (tmp_path / "a.csv").write_text("x,p,q\n1,,\n2,,\n")
    site = site_of(tmp_path / "a.csv")

    assert site.answer(selecting(site, label=("p", "q")), "")["sizes"] == {}


@pytest.mark.parametrize("having, highest", [(4, 127), (5, 100)])
def test_the_highest_id_is_rounded_up_if_few_records_have_it(tmp_path, having, highest):
    ids = np.arange(60).reshape(20, 3)
    ids[:having] = 100
    np.savez(tmp_path / "a.npz", x=ids, y=np.arange(20) % 2)
    site = site_of(tmp_path / "a.npz")

    told = site.answer(selecting(site), json.dumps({"highest": ["x"]}))

    assert told["statistics"].highest == {"x": highest}


def test_a_site_without_a_labelled_record_tells_no_highest_id(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((20, 3), int), y=np.full(20, np.nan))
    site = site_of(tmp_path / "a.npz")

    told = site.answer(selecting(site), json.dumps({"highest": ["x"]}))

    assert told["statistics"].highest == {}


def test_a_sites_test_split_needs_every_feature(tmp_path):
    (tmp_path / "train.csv").write_text("a,b,y\n1,2,0\n")
    (tmp_path / "test.csv").write_text("a,y\n1,0\n")
    site = site_of(tmp_path)

    with pytest.raises(tffrun.Error, match="held-out data has no column 'b'"):
        site.answer(selecting(site, None), "")


def test_a_run_that_began_with_lower_case_booleans_gets_them(tmp_path):
    pd.DataFrame({"x": [True, False], "y": [0, 1]}).to_parquet(tmp_path / "a.parquet")
    site = site_of(tmp_path / "a.parquet")

    found = site.records("a", selecting(site, booleans=("false", "true")))

    assert found["x"].tolist() == [b"true", b"false"]


@pytest.mark.parametrize(
    "usual, secrets, name",
    [
        (np.arange(99) % 2, (2.37, 3), "x"),
        (np.arange(99) % 2, (3, 4), "y"),
        (np.arange(99) % 9, (4.2, 4.37), "x"),
        (np.arange(99) / 7, (900, 5e6), "x"),
        (np.arange(99) / 7, (900.5, 5e6), "y"),
    ],
)
def test_sums_do_not_depend_on_an_odd_or_far_value(tmp_path, usual, secrets, name):
    def told(secret):
        columns = {"x": np.arange(100), "y": np.arange(100) % 2}
        np.savez(tmp_path / "a.npz", **columns | {name: np.r_[secret, 1.0 * usual]})
        site = site_of(tmp_path / "a.npz")
        answer = site.answer(selecting(site), json.dumps({"summarised": [name]}))
        return answer["statistics"].to_json()["summaries"][name]["moments"]

    assert told(secrets[0]) == told(secrets[1])


@pytest.mark.parametrize("count", [8, 30, 300, 30_000])
def test_ordinary_columns_are_left_as_they_are(tmp_path, count):
    rng = np.random.default_rng(0)
    columns = {"a": rng.normal(60, 10, count), "b": rng.lognormal(0, 0.5, count)}
    columns |= {"c": rng.integers(18, 90, count), "y": np.arange(count) % 2}
    np.savez(tmp_path / "a.npz", **columns)
    site = site_of(tmp_path / "a.npz")

    found = site.records("a", selecting(site))

    for name, values in columns.items():
        np.testing.assert_array_equal(found[name], values)


def test_a_lone_amount_among_the_held_out_labels_is_cut(tmp_path):
    rows = [f"{n},{n if n < 20 else 0},train" for n in range(100)]
    rows += [f"{n},{13.5 * (n == 0)},test" for n in range(40)]
    (tmp_path / "a.csv").write_text("\n".join(["x,y,split", *rows]))
    site = site_of(tmp_path / "a.csv")

    held_out = selecting(site, None, held_out=True, is_amount=True)

    assert not site.records("a", held_out)["y"].any()


def test_no_name_is_told_even_if_one_patient_has_many_visits(tmp_path):
    names = ["Erika"] * 12 + [f"person {n // 2}" for n in range(200)]
    pd.DataFrame({"who": names, "y": 0}).to_csv(tmp_path / "a.csv", index=False)
    site = site_of(tmp_path / "a.csv")

    told = site.answer(selecting(site), json.dumps({"counted": ["who"]}))

    assert told["statistics"].counts == {"who": {}}


def test_an_error_does_not_tell_which_client_has_a_hidden_id(tmp_path):
    (tmp_path / "a.csv").write_text("who,x,y\nada,1,0\n" + "ward,2,1\n" * 9)
    options = ReadOptions(client_column="who")
    site = Site(
        tmp_path / "a.csv", options, 5, migrations.split_at_site, is_guarded=True
    )

    assert site.records("(client 1)")["x"].tolist() == [1]
    for selection in "", selecting(site):
        with pytest.raises(tffrun.Error, match="no client 'ada'"):
            site.records("ada", selection)
