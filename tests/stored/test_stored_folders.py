"""Folders that earlier code wrote on TensorFlow 2.14, against that code's results."""

import importlib
import itertools
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pandas as pd
import pytest
from tensorflow import keras

import tffrun
from tffrun.apps.tuning import folder as search_folder
from tffrun.driver import interpreter
from tffrun.modeling import keras_file
from tffrun.plan import keys
from tffrun.privacy import randomness
from tffrun.runs import run_folder
from tffrun.runs.seeds import Draw

HERE = Path(__file__).parent
RUNS = sorted(path.stem for path in HERE.glob("run_*.zip"))
SEARCHES = sorted(path.stem for path in HERE.glob("search_*.zip"))


def assert_close(actual, expected):
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-4, atol=1e-6)


def assert_predicts_as_it_did(folder, **options):
    new = "new" if Path("new").exists() else "new.csv"
    tffrun.predict(folder, new, "predictions.csv", progress=False, **options)
    expected = pd.read_csv("expected/predictions.csv")
    assert_close(pd.read_csv("predictions.csv")[expected.columns], expected)


def contents(folder):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {file: file.read_bytes() for file in files}


def test_every_format_has_a_fixture():
    def formats(names):
        return {int(name.split("_")[1]) for name in names}

    assert formats(RUNS) == set(range(1, run_folder.RunFolder.FORMAT_VERSION + 1))
    assert formats(SEARCHES) == set(
        range(1, search_folder.SearchFolder.FORMAT_VERSION + 1)
    )


@pytest.mark.parametrize("name", RUNS + SEARCHES)
def test_folder_predicts_as_it_did_and_is_left_as_it_is(keywords):
    before = contents(keywords["out"])

    assert_predicts_as_it_did(keywords["out"])

    assert contents(keywords["out"]) == before


@pytest.mark.parametrize("name", ["run_3_table"])
def test_best_model_predicts_as_it_did(keywords):
    Path("run/model.keras").write_text("Only best.keras is to be read.")

    assert_predicts_as_it_did("run", best=True)  # The last round was the best.


@pytest.mark.parametrize("name", RUNS)
def test_run_resumes_to_the_same_weights_and_metrics(
    keywords, addresses, start_worker, monkeypatch
):
    before = pd.read_csv("run/metrics.csv")
    # A private run's sample is secret now. Here it is the one that was expected.
    rngs = (Draw.COHORT.rng(0, round_) for round_ in itertools.count(len(before) + 1))
    monkeypatch.setattr(
        randomness,
        "poisson_sample",
        lambda count, rate: np.flatnonzero(next(rngs).random(count) < rate),
    )
    if keywords.get("dp_noise_multiplier") and "dp_unit" not in keywords:
        # Clients shuffle by their phase's number, and TFF's aggregator added a phase.
        later = SimpleNamespace(derive=lambda key, phase: keys.derive(key, phase + 1))
        monkeypatch.setattr(interpreter, "keys", later)
    if keywords["data"] == "workers":
        flags = f"--data={Path('visits.csv').absolute()}", "--client_column=site"
        addresses = start_worker(*flags).address

    with tffrun.connect(addresses) as cluster:
        result = tffrun.train(cluster, **keywords, progress=False)

    after, expected = map(pd.read_csv, ["run/metrics.csv", "expected/metrics.csv"])
    # The seconds show that the stored rounds were not trained again.
    pd.testing.assert_frame_equal(after[: len(before)], before)
    if keywords.get("dp_noise_multiplier"):  # Its new rounds have no training metrics.
        expected.loc[len(before) :, expected.columns.str.startswith("train_")] = np.nan
    assert_close(after.drop(columns="seconds"), expected.drop(columns="seconds"))
    weights = [w for w in result.model.get_weights() if np.asarray(w).dtype.kind == "f"]
    with np.load("expected/weights.npz") as stored:
        for now, then in zip(weights, stored.values(), strict=True):
            np.testing.assert_allclose(now, then, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["run_3_lambda"])
def test_run_still_refuses_another_network(keywords, cluster):
    code = Path("network.py")
    code.write_text(code.read_text().replace("* 2 + 1", "* 2 - 1"))

    with pytest.raises(tffrun.Error, match="content of --model has changed"):
        tffrun.train(cluster, **keywords, progress=False)
    with pytest.raises(tffrun.Error, match="does not build the network"):
        assert_predicts_as_it_did("run")


@pytest.mark.parametrize("name", ["run_1", "run_3_text"])
def test_repeating_the_command_writes_a_model_that_plain_keras_loads(keywords, cluster):
    before = pd.read_csv("run/metrics.csv")

    tffrun.train(cluster, **keywords | {"rounds": len(before)}, progress=False)

    pd.testing.assert_frame_equal(pd.read_csv("run/metrics.csv"), before)
    model = keras.models.load_model("run/model.keras")
    rows = pd.read_csv("new.csv")
    rows = rows.fillna(dict.fromkeys(rows.select_dtypes(exclude="number"), ""))
    expected = pd.read_csv("expected/predictions.csv").filter(like="probability")
    np.testing.assert_allclose(model.predict(dict(rows), verbose=0), expected, 1e-4)


@pytest.mark.parametrize("name", ["run_3_workers"])
@pytest.mark.usefixtures("keywords")
def test_model_loads_by_the_manuals_recipe(capsys):
    shutil.copytree("run", "runs/visits")
    manual = (HERE.parents[1] / "docs/training.md").read_text()
    (recipe,) = re.findall(r"```python\n([^`]*load_model[^`]*)```", manual)

    exec(recipe.replace("import keras", "import tf_keras as keras"), {})

    expected = pd.read_csv("expected/predictions.csv").prediction.tolist()
    assert capsys.readouterr().out.splitlines()[-1] == str(expected)


@pytest.mark.parametrize("name", SEARCHES)
def test_search_keeps_its_trials_and_goes_on_as_it_would_have(keywords, cluster):
    hypermodel = None
    if Path("network.py").exists():
        hypermodel = importlib.import_module("network").build
    before = contents("search/trials")

    tffrun.Tuner(hypermodel, **keywords).search(cluster)

    assert before.items() < contents("search/trials").items()
    assert_close(pd.read_csv("search/trials.csv"), pd.read_csv("expected/trials.csv"))


@pytest.mark.parametrize("name", ["search_1"])
@pytest.mark.usefixtures("keywords")
def test_network_that_plain_keras_2_14_saved_loads_with_its_weights():
    path = Path("search/trials/1.keras")
    shutil.unpack_archive(path, "parts", "zip")
    with h5py.File("parts/model.weights.h5") as file:
        layers = file["_layer_checkpoint_dependencies"]
        stored = [
            layers[f"{n}/vars/{i}"][:] for n in ("dense", "dense_1") for i in "01"
        ]

    np.testing.assert_equal(keras_file.load(path).get_weights(), stored)


@pytest.mark.parametrize("name", RUNS)
def test_compare_reads_a_runs_last_round(keywords):
    last = pd.read_csv("run/metrics.csv").iloc[-1]

    tffrun.compare(["run"], out="figures")

    (row,) = pd.read_csv("figures/comparison.csv").itertuples()
    assert (row.runs, row.last_round_max) == (1, last["round"])
    assert row.eval_loss_mean == pytest.approx(last.eval_loss)


@pytest.mark.parametrize("name", SEARCHES)
def test_compare_gives_a_searchs_own_scores(keywords):
    ranking = json.loads(Path("search/search.json").read_text())["ranking"]

    tffrun.compare(["search"], out="figures")

    scores = sorted(pd.read_csv("figures/comparison.csv").eval_loss_mean)
    assert scores == pytest.approx([row["eval_loss"] for row in ranking])
