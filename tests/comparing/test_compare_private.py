"""Comparisons of private runs that are really trained."""

import json

import numpy as np
import pandas as pd
import pytest

import tffrun
from tests.sites.conftest import patients

SMALL = {"model": "logreg", "batch_size": 200, "clients": 3, "progress": False}
RECORDS = SMALL | {"dp_unit": "record", "dp_epsilon": 8}


def digest_of_model(result):
    return json.loads((result.out / "settings.json").read_text())["digests"]["model"]


def test_a_private_surveys_wider_dates_make_no_other_model(cluster, tmp_path, caplog):
    days = pd.Timestamp(2015, 1, 1) + pd.to_timedelta(np.arange(3000), "D")
    table = patients(0, 3000).assign(seen=days.strftime("%Y-%m-%d"))
    plain = tffrun.train(**SMALL, data=table, rounds=1, out=tmp_path / "plain")
    private = tffrun.train(**RECORDS, data=table, rounds=1, out=tmp_path / "private")
    assert digest_of_model(plain) != digest_of_model(private)

    rows = tffrun.compare([plain, private]).rows

    assert "same content" not in caplog.text
    assert [row["dp_epsilon"] for row in rows] == [None, 8]
    assert "model" not in rows[0]


@pytest.mark.parametrize("unit", ["client", "record"])
def test_a_run_that_has_spent_its_budget_is_finished(cluster, tmp_path, caplog, unit):
    settings = SMALL | {"dp_unit": unit, "dp_epsilon": 8, "clients_per_round": 2}
    spent, stopped = tmp_path / "spent", tmp_path / "stopped"
    tffrun.train(**settings, rounds=3, out=spent)
    result = tffrun.train(**settings, rounds=9, out=spent)
    assert "Stopped before round" in str(result)
    tffrun.train(**settings, rounds=9, seed=1, out=stopped, on_round=lambda _: True)

    (row,) = tffrun.compare([spent, stopped], metric="epsilon").rows

    assert (row["folders"], row["runs_left_out"]) == (str(spent), 1)
    assert f"{spent} has only" not in caplog.text
    assert f"{stopped} has only 1 of 9 rounds" in caplog.text


def test_only_noise_that_was_given_tells_groups_apart(cluster, tmp_path):
    def train(name, **settings):
        tffrun.train(**RECORDS | {"rounds": 1, "out": tmp_path / name} | settings)

    train("low", dp_noise_multiplier=2)
    train("high", dp_noise_multiplier=3)
    train("derived", partition="dirichlet:1", seed=0)
    train("derived_too", partition="dirichlet:1", seed=1)
    train("derived_too", partition="dirichlet:1", seed=1)  # It is resumed.

    rows = tffrun.compare(tmp_path).rows

    found = {row["dp_noise_multiplier"]: row["runs"] for row in rows}
    assert found == {None: 2, 3: 1, 2: 1}
