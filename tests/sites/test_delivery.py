"""What a site has after a run: the model, its own scores, and a readable log."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import tffrun
from tests.sites.conftest import patients
from tffrun.records.sources import SplitById
from tffrun.runs.seeds import Draw


def test_a_site_gets_the_model_its_exact_scores_and_a_readable_log(
    consortium, tmp_path
):
    home, log, listed = tmp_path / "model", tmp_path / "log", tmp_path / "approved.txt"
    north = patients(0).rename(columns={"age": "Alter"})
    north.loc[:9, "level"] = -1
    consortium.start(
        *("north", north, "--rename_columns=alter:age", "--missing_values=-1"),
        *(f"--model_dir={home}", f"--audit_log={log}", f"--rehearsal={listed}"),
    )
    consortium.start("south", patients(1).assign(level=[1.5] + [np.nan] * 199))
    settings = {"data": "workers", "metrics": ["f1"], "out": tmp_path / "study"}
    with consortium.listen(["north", "south"]) as cluster:
        first = tffrun.train(cluster, **settings, rounds=1)
        earlier = (home / "model.keras").read_bytes()
        result = tffrun.train(cluster, **settings, rounds=6)

    assert "The model is now also at north." in str(first)
    assert (home / "model.keras").read_bytes() == (
        result.out / "model.keras"
    ).read_bytes()
    assert [p.read_bytes() for p in home.glob("earlier/*/model.keras")] == [earlier]
    assert json.loads((result.out / "encoding.json").read_text())["withheld"]
    assert not json.loads((home / "encoding.json").read_text())["withheld"]
    assert (
        "held-out records: round 6, records 40, loss"
        in consortium.workers["south"].log()
    )

    tffrun.predict(home, tmp_path / "north/records.csv", tmp_path / "out.csv")
    rows = SplitById(0.2, Draw.HOLD_OUT.seed(0)).rows(
        ["records"], np.array([200]), held_out=True
    )
    predicted, truth = pd.read_csv(tmp_path / "out.csv").iloc[rows], north.label[rows]
    (own,) = pd.read_csv(home / "scores.csv").to_dict("records")
    assert own["accuracy"] == pytest.approx((predicted.prediction == truth).mean())
    assert own["auc"] == pytest.approx(
        metrics.roc_auc_score(truth, predicted.iloc[:, -1]), abs=1e-4
    )
    assert own["f1"] == pytest.approx(
        metrics.f1_score(truth, predicted.prediction, pos_label="home")
    )

    lines = pd.read_json(log, lines=True).query("call != 'Describe'")
    assert set(lines.claimed_run) == {"study"} and lines.purpose.notna().all()
    sums, runs = lines[lines.call == "Sum"], lines[lines.call == "Run"]
    assert sums.masked.all() and runs.masked.all()
    assert sums.purpose.str.startswith("Sends its masked share and its seal").all()
    training = runs[runs.claimed_purpose == "training"]
    assert training.claimed_round.tolist() == [1, 2, 3, 4, 5, 6]
    assert training.purpose.str.startswith("Runs a graph on the training records").all()
    scoring = runs[runs.claimed_purpose == "evaluation"]
    assert (set(training.records), set(scoring.records)) == ({160}, {40})
    assert "Sites have rounded small counts" in str(result)
    entries = [each.splitlines() for each in listed.read_text().strip().split("\n\n")]
    assert {entry[-1] for entry in entries} == set(lines.digest.dropna())
    assert all(
        entry[0].startswith("# ") and "nothing proves" in " ".join(entry)
        for entry in entries
    )


def test_a_site_takes_only_a_models_files_and_a_failure_spoils_nothing(
    consortium, tmp_path, caplog
):
    consortium.start("north", patients(0), f"--model_dir={tmp_path}/model")
    with consortium.listen(["north"]) as cluster:
        with pytest.raises(tffrun.Error, match="no part of a model"):
            cluster.holders().deliver("north", {"../escaped": b""}, "")
        (tmp_path / "model").rmdir()
        result = tffrun.train(cluster, data="workers", rounds=1, out=tmp_path / "run")

    assert "cannot write to --model_dir" in caplog.text
    assert (result.out / "model.keras").exists()
    assert not (tmp_path / "escaped").exists()


def test_a_models_own_counts_leave_only_rounded_and_only_of_held_out_records(
    consortium, tmp_path
):
    consortium.start("north", patients(0))
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(1, "sigmoid")])
    model.compile(
        loss="binary_crossentropy", metrics=[keras.metrics.TruePositives(name="found")]
    )
    with consortium.listen(["north"]) as cluster:
        result = tffrun.train(
            cluster,
            data="workers",
            model=model,
            scaling="standard",
            rounds=4,
            eval_every=1,
            metrics=["recall"],
            out=tmp_path / "run",
        )

    assert {row["eval_found"] % 5 for row in result.history} == {0}
    assert result.history[-1]["eval_found"] > 0
    assert not {"train_found", "train_recall"} & result.history[-1].keys()


def test_predicting_at_a_site_imports_no_code_that_the_driver_names(
    consortium, tmp_path
):
    (tmp_path / "own_net.py").write_text(
        "import keras\n"
        "class Twice(keras.layers.Layer):\n"
        "    def call(self, x): return 2 * x\n"
        "def build():\n"
        "    layers = [keras.Input([4]), Twice(), keras.layers.Dense(2)]\n"
        "    return keras.Sequential(layers)\n"
    )
    home, model = tmp_path / "model", f"{tmp_path}/own_net.py:build"
    consortium.start("north", patients(0), f"--model_dir={home}")
    with consortium.listen(["north"]) as cluster:
        settings = {"model": model, "scaling": "standard", "out": tmp_path / "run"}
        tffrun.train(cluster, data="workers", rounds=1, **settings)

    with pytest.raises(tffrun.Error, match="Name it with --model"):
        tffrun.predict(home, patients(1), tmp_path / "out.csv")
    here = tffrun.predict(home, patients(1), tmp_path / "out.csv", model=model)
    there = tffrun.predict(tmp_path / "run", patients(1), tmp_path / "out.csv")
    assert here.metrics == there.metrics
