"""Predictions from runs that were really trained."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import tffrun
from tffrun.apps.predicting import layout
from tffrun.records.formats import grids

FORMAT_1 = Path(__file__).parents[1] / "stored/format_1.zip"


@pytest.fixture(scope="module")
def trained(addresses, visits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    visits[:200].to_csv(folder / "train.csv", index=False)
    visits[200:].to_csv(folder / "test.csv", index=False)
    with tffrun.connect(addresses) as cluster:
        return tffrun.train(
            cluster,
            data=folder / "train.csv",
            eval_data=folder / "test.csv",
            label_column="outcome",
            client_column="site",
            model="logreg",
            rounds=3,
            client_lr=0.5,
            eval_every=1,
            metrics=["f1"],
            monitor="train_f1",
            out=folder / "run",
        )


def predict(run, text, **options):
    Path("new.csv").write_text(text)
    result = tffrun.predict(run, "new.csv", "out.csv", **options)
    return result, pd.read_csv("out.csv", dtype=str, keep_default_na=False)


def sepsis(model, age, ward, seen):
    rows = {"age": np.array(age, float), "ward": np.array(ward), "seen": np.array(seen)}
    return model(rows).numpy()[:, 0]


def test_the_held_out_file_gives_the_runs_figures_in_pieces_of_any_size(
    trained, visits, monkeypatch, caplog
):
    monkeypatch.setattr(grids, "FIRST_ROWS", 10)
    monkeypatch.setattr(grids, "_CELLS_A_PIECE", 100)
    test = trained.out.with_name("test.csv")

    result = tffrun.predict(
        trained.out, test, "out.csv", metrics=["recall"], keep_columns=["Outcome"]
    )

    for name in ("loss", "accuracy", "f1", "auc"):
        expected = trained.history[-1][f"eval_{name}"]
        assert result.metrics[name] == pytest.approx(expected, 1e-5)
    table = pd.read_csv("out.csv")
    assert result.rows == 100 and list(table.Outcome) == list(visits.Outcome[200:])
    recall = metrics.recall_score(table.Outcome, table.prediction, pos_label="sepsis")
    assert result.metrics["recall"] == pytest.approx(recall)
    assert "--best" in caplog.text


def test_a_messy_file_means_what_it_would_have_in_training(trained, caplog):
    result, table = predict(
        trained.out,
        "Export of May\n"
        "=Id;OUTCOME;Notes;Seen; ward ;AGE\n"
        "007;sepsis ;#DIV/0!;01/02/2023;east;70,5\n"
        "-1,50;;3;;süd;\n"
        "=1+1;gone;4;03/02/2023;north;40\n"
        "-2+3;well;5;04/02/2023;;NA\n",
        keep_columns=["=Id"],
    )

    expected = sepsis(
        trained.model,
        [70.5, np.nan, 40, np.nan],
        ["east", "süd", "", ""],
        ["2023-02-01", "", "2023-02-03", "2023-02-04"],
    )
    names = ["prediction", "probability_sepsis", "probability_well", "'=Id"]
    assert list(table) == names
    np.testing.assert_allclose(table.probability_sepsis.astype(float), expected, 1e-5)
    assert list(table.prediction) == ["sepsis" if p > 0.5 else "well" for p in expected]
    assert list(table["'=Id"]) == ["007", "-1,50", "'=1+1", "'-2+3"]
    loss = -np.log([expected[0], 1 - expected[3]]).mean()
    assert result.metrics["loss"] == pytest.approx(loss, 1e-4)
    assert result.unseen == {"ward": 1, "outcome": 1}
    assert "'north'" in caplog.text and "'gone'" in caplog.text


def test_best_takes_the_other_model_and_labels_may_be_absent(trained, caplog):
    shutil.copytree(trained.out, "run")
    Path("run/unfinished.txt").write_text("It has not ended.")
    best = keras.models.load_model("run/best.keras")
    for weight in best.trainable_weights:
        weight.assign(-weight)
    best.save("run/best.keras")

    result, table = predict("run", "age,ward,seen\n70,east,2023-05-06\n", best=True)

    expected = sepsis(best, [70], ["east"], ["2023-05-06"])
    np.testing.assert_allclose(table.probability_sepsis.astype(float), expected, 1e-5)
    assert result.metrics == {}
    assert "It has not ended." in caplog.text


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("age,seen\n1,\n", {}, "lacks 'ward'"),
        ("a,b\nc,d\n", {}, "Its columns are 'a', 'b'"),
        ("age,ward,seen\nold,east,\n", {}, "line 2, column 'age'"),
        ("age,ward,seen\n1,east,soon\n", {}, "'soon' is not a date"),
        ("age,ward,seen\n", {}, "no rows"),
        ("age,ward,seen\n1,east,\n", {"keep_columns": ["id"]}, "'id' to keep"),
        (
            "age,ward,seen,prediction\n1,,,\n",
            {"keep_columns": ["Prediction"]},
            "two columns named",
        ),
        ("age,ward,seen\n1,,\n", {"keep_columns": ["age", "Age"]}, "two columns named"),
        ("", {"keep_columns": "age"}, "a list of"),
        ("", {"metrics": ["luck"]}, "--metrics must"),
    ],
)
def test_bad_input_is_refused_by_name(trained, text, options, message):
    with pytest.raises(tffrun.Error, match=message):
        predict(trained.out, text, **options)


def test_it_writes_over_neither_its_input_nor_the_run(trained, tmp_path):
    Path("new.csv").write_text("age,ward,seen\n1,east,\n")
    Path("link.csv").symlink_to("new.csv")
    run = trained.out
    ours = [run / "metrics.csv", run / "model.keras", run.with_name("train.csv")]
    for out in [tmp_path / "new.csv", "link.csv", *ours]:
        with pytest.raises(tffrun.Error, match="--out"):
            tffrun.predict(run, "new.csv", out)
    with pytest.raises(tffrun.Error, match="not the folder of a run"):
        tffrun.predict(tmp_path, "new.csv", "out.csv")


def test_a_late_error_or_ctrl_c_leaves_the_earlier_file(trained, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    Path("out.csv").write_text("earlier")
    rows = "age,ward,seen\n" + "1,east,\n" * 300
    monkeypatch.setattr(grids, "_CELLS_A_PIECE", 100)
    monkeypatch.setattr(layout, "as_written", interrupt)

    with pytest.raises(tffrun.Error, match="line 302"):
        predict(trained.out, rows + "old,east,\n")
    with pytest.raises(KeyboardInterrupt):
        predict(trained.out, rows, keep_columns=["age"])

    assert {path.name for path in Path().iterdir()} == {"new.csv", "out.csv"}
    assert Path("out.csv").read_text() == "earlier"


def test_a_search_of_format_1_predicts_and_scores():
    shutil.unpack_archive(FORMAT_1)
    run = Path("search/trials/0")
    with h5py.File(
        zipfile.ZipFile(run / "model.keras").extract("model.weights.h5")
    ) as f:
        kernel, bias = (f[f"layers/sequential/layers/dense/vars/{n}"][:] for n in "01")
    before = {p: p.read_bytes() for p in Path("search").rglob("*") if p.is_file()}

    text = "Age,ward,label\n60,east,1.0\n40,west,0\n50,west,maybe\n"
    result, table = predict("search", text)

    age = json.loads((run / "encoding.json").read_text())["numbers"]["age"]
    ages = (np.array([60, 40, 50]) - age["mean"]) / age["deviation"]
    odds = np.exp(np.c_[ages, [1, 0, 0], [0, 1, 1]] @ kernel + bias)
    expected = odds[:, 1] / odds.sum(1)
    np.testing.assert_allclose(table.probability_1.astype(float), expected, 1e-5)
    assert result.metrics["loss"] == pytest.approx(
        metrics.log_loss([1, 0], expected[:2]), 1e-5
    )
    assert result.unseen == {"label": 1}
    assert before == {
        p: p.read_bytes() for p in Path("search").rglob("*") if p.is_file()
    }


def test_the_command_prints_the_metrics_and_loads_no_tff(trained):
    script = (
        "import sys; sys.modules['tensorflow_federated'] = None;"
        "from tffrun.commands.predict import main; main()"
    )
    data = f"--data={trained.out.with_name('test.csv')}"
    command = [sys.executable, "-c", script, trained.out, data, "--out=a/b.csv"]

    printed = subprocess.check_output([*command, "--keep_columns=site"], text=True)

    assert f"accuracy {trained.history[-1]['eval_accuracy']:.4g}" in printed
    assert set(pd.read_csv("a/b.csv", dtype=str).site) == {"007", "7", "b"}
