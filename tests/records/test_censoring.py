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
        return site.answer(selecting(site), json.dumps({"summarised": ["x"]}))

    assert told(98765.5) == told(-12.25)


def test_a_column_that_varies_in_enough_records_is_measured_as_it_is(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.r_[1:6, np.zeros(45)], y=np.arange(50) % 2)
    site = site_of(tmp_path / "a.npz")

    told = site.answer(selecting(site), json.dumps({"summarised": ["x"]}))

    assert told["statistics"]["summaries"]["x"]["moments"][0]["mean"] == 0.3


def test_a_site_without_a_labelled_record_has_no_client(tmp_path):
    (tmp_path / "a.csv").write_text("x,p,q\n1,,\n2,,\n")
    site = site_of(tmp_path / "a.csv")

    assert site.answer(selecting(site, label=("p", "q")), "")["sizes"] == {}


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
