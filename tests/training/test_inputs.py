"""Objects as data, chosen features, weights, and a dry run."""

import collections
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow_federated as tff
from tensorflow import keras

import tffrun
from tffrun.apps.training import population
from tffrun.modeling import export

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 3)).astype("f4")
Y = (X[:, 0] > 0).astype(int)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"]).assign(y=Y)


def client_data():
    parts = {str(n): collections.OrderedDict(x=X[n::3], y=Y[n::3]) for n in range(3)}
    return tff.simulation.datasets.TestClientData(parts)


@pytest.mark.parametrize(
    ("data", "new"),
    [(FRAME, FRAME.drop(columns="y")), ((X, Y), X), (client_data, X)],
    ids=["DataFrame", "arrays", "ClientData"],
)
def test_an_object_is_trained_on_and_predicted(
    cluster, tmp_path, monkeypatch, data, new
):
    monkeypatch.chdir(tmp_path)
    data = data() if callable(data) else data
    settings = {"model": "logreg", "client_lr": 1, "eval_data": data}

    first = tffrun.train(cluster, data=data, **settings, rounds=2)
    result = tffrun.train(cluster, data=data, **settings, rounds=8)

    assert result.out == first.out and result.history[0] == first.history[0]
    scored = tffrun.predict(result.out, data, "scored.csv")
    assert scored.metrics["accuracy"] == pytest.approx(
        result.history[-1]["eval_accuracy"]
    )
    tffrun.predict(result.out, new, "new.csv")
    assert np.mean(pd.read_csv("new.csv").prediction == Y) > 0.9


def test_other_data_without_a_name_gets_another_folder(tmp_path):
    folders = (
        tffrun.train(data=(X, y), dry_run=True).settings["out"] for y in (Y, 1 - Y)
    )

    assert len(set(folders)) == 2


def test_feature_columns_reach_the_model_in_their_order(prepare, tmp_path):
    table = FRAME.assign(
        ward=["e", "w"] * 30, number=range(60), junk=[1, 2, "#REF!"] * 20
    )
    table.to_csv(tmp_path / "a.csv", index=False)
    first = keras.layers.Dense(5, kernel_initializer="identity")

    work = prepare(
        data=tmp_path / "a.csv",
        feature_columns=["C", "ward", "number", "a"],
        label_columns=["b"],
        model=lambda: keras.Sequential([first, keras.layers.Dense(1)]),
        scaling="raw",
    )

    saved = export.model_of(work.predictor)
    raw = {name: table[name].to_numpy()[1:2] for name in ("a", "c", "ward", "number")}
    vector = np.array([[X[1, 2], 0, 1, 1, X[1, 0]]])
    np.testing.assert_allclose(
        saved(raw), work.predictor.wired.network.model(vector), 1e-5
    )


@pytest.mark.parametrize("name", ["sample_weight", "cost"])
def test_weights_count_as_they_do_in_fit(cluster, tmp_path, name):
    def build():
        return keras.Sequential([keras.layers.Dense(2, kernel_initializer="zeros")])

    weights = rng.choice([0, 0.5, 3], 60)
    twin = build()
    twin.compile(
        keras.optimizers.SGD(0.05), keras.losses.SparseCategoricalCrossentropy(True)
    )
    twin.fit(X, Y, sample_weight=weights, batch_size=60, epochs=3, verbose=0)

    result = tffrun.train(
        cluster,
        data={"x": X, "y": Y, name: weights},
        eval_data=(X, Y),
        weight_column=None if name == "sample_weight" else name,
        model=build,
        scaling="raw",
        clients=1,
        batch_size=60,
        epochs=3,
        rounds=1,
        out=tmp_path,
    )

    np.testing.assert_allclose(
        result.model.get_weights()[0], twin.get_weights()[0], 1e-4
    )
    assert result.history[-1]["eval_loss"] == pytest.approx(
        twin.evaluate(X, Y, verbose=0), 1e-4
    )


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (-1, "is negative in"),
        (np.nan, "is empty in"),
        ("heavy", "holds text"),
        (0, "is 0 in every"),
    ],
)
def test_weights_that_are_none_are_refused(federate, weights, message):
    with pytest.raises(tffrun.Error, match=f"--weight_column needs .* 'w' {message}"):
        federate(data=FRAME.assign(w=weights), weight_column="W")


def test_a_dry_run_lists_clients_and_columns_and_writes_nothing(visits, tmp_path):
    visits.assign(name=range(200)).to_csv(tmp_path / "visits.csv", index=False)
    command = [Path(sys.executable).with_name("tffrun-train"), "--data=visits.csv"]
    command += ["--client_column=site", "--weight_column=cost", "--dry_run"]

    printed = subprocess.check_output(command, cwd=tmp_path, text=True)

    lines = [" ".join(line.split()) for line in printed.splitlines()]
    assert {
        "007 16 4",
        "b 64 16",
        "label text The label",
        "cost numbers The record's weight",
    } < {*lines}
    assert "ward text The categories 'east', 'süd'" in lines
    assert "name numbers Left out: it is nearly unique, as ids are" in lines
    assert [path.name for path in tmp_path.iterdir()] == ["visits.csv"]


def test_na_is_no_label_unless_it_is_named_as_a_class(federate):
    table = FRAME.assign(y=["NA", "EU", "None"] * 20)

    assert federate(data=table).encoding.target.classes == ["EU", "None"]
    named = federate(data=table, extra_classes=["NA"], eval_fraction=0)
    assert named.encoding.target.class_counts == [20, 20, 20]


def test_a_test_file_without_labels_is_not_used(federate, tmp_path, caplog):
    FRAME[:50].to_csv(tmp_path / "train.csv", index=False)
    FRAME[50:].drop(columns="y").to_csv(tmp_path / "test.csv", index=False)

    data = federate(data=tmp_path)

    assert sum(data.train.sizes.values()) + sum(data.held_out.sizes.values()) == 50
    assert "The test split has no labels" in caplog.text


@pytest.mark.parametrize("model", ["logreg", "2nn"])
def test_default_settings_do_not_diverge_on_long_tails(cluster, tmp_path, model):
    size = np.where(np.arange(600) < 30, 10, 1) * rng.lognormal(0, 0.3, 600)
    table = pd.DataFrame(size[:, None] * rng.normal(1, 0.05, (600, 20)))
    table = table.assign(who=np.arange(600) // 30, age=rng.normal(60, 9, 600))
    settings = {"data": table.assign(y=table.age / 2), "client_column": "who"}
    settings |= {"model": model, "rounds": 25, "epochs": 3}

    result = tffrun.train(cluster, **settings, out=tmp_path / "run")

    assert result.history[-1]["eval_mae"] < 1.8  # Guessing gives 3.6.


@pytest.mark.parametrize("model", ["logreg", "2nn"])
def test_default_settings_do_not_diverge_on_columns_that_move_together(
    cluster, tmp_path, model
):
    x = rng.normal(size=(1000, 1)) + 0.3 * rng.normal(size=(1000, 120))

    result = tffrun.train(
        cluster, data=(x, x.mean(1)), model=model, metrics=["r2"], out=tmp_path
    )

    assert result.history[-1]["eval_r2"] > 0.9


def test_a_bad_weight_outside_the_sample_stops_the_run(cluster, tmp_path):
    table = pd.DataFrame({"x": rng.normal(size=60), "y": rng.normal(size=60)})
    table = table.assign(who=np.arange(60) // 3, sample_weight=[1.0] * 57 + [-5] * 3)
    settings = {"client_column": "who", "survey_clients": 2, "clients_per_round": 20}

    with pytest.raises(tffrun.Error, match=r"Client '19'.*empty or negative"):
        tffrun.train(cluster, data=table, **settings, out=tmp_path)


def test_small_data_with_large_eval_data_resumes(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(population, "LARGE_BYTES", 10_000)
    for name, count in ("a", 100), ("b", 5000):
        np.savez(tmp_path / name, x=rng.normal(size=(count, 2)), y=np.arange(count) % 2)
    settings = {"data": tmp_path / "a.npz", "eval_data": tmp_path / "b.npz"}

    for rounds in 1, 2:
        result = tffrun.train(cluster, **settings, rounds=rounds, out=tmp_path / "run")

    assert len(result.history) == 2


def test_a_class_named_na_is_a_label_when_predicting_too(cluster, tmp_path):
    table = pd.DataFrame({"x": rng.normal(size=60), "label": ["NA", "EU"] * 30})
    run = tffrun.train(
        cluster, data=table, extra_classes=["NA"], rounds=1, out=tmp_path / "run"
    )

    found = tffrun.predict(run.out, table[table.label == "NA"], tmp_path / "p.csv")

    assert "accuracy" in found.metrics


def test_images_with_masks_are_learned_pixel_by_pixel(cluster, tmp_path):
    images = rng.integers(256, size=(40, 6, 6), dtype="u1")

    result = tffrun.train(
        cluster, data=(images, (images > 127).astype("i4")), model="cnn", rounds=10,
        client_optimizer="adam", client_lr=0.01, epochs=5, out=tmp_path,
    )  # fmt: skip

    assert result.history[-1]["eval_accuracy"] > 0.85
