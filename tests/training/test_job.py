import json

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image

import tffrun


def test_a_table_gives_a_model_for_raw_rows_and_its_reports(
    cluster, on_visits, visits, tmp_path
):
    test = visits[::2].copy()
    test.loc[0, "age"], test.loc[2, "ward"] = np.nan, "unheard of"
    test.to_csv(tmp_path / "test.csv", index=False)
    tffrun.train(
        cluster,
        **on_visits,
        eval_data=tmp_path / "test.csv",
        rounds=7,
        client_lr=1,
        eval_clients=True,
    )
    out = on_visits["out"]

    model = keras.models.load_model(out / "model.keras")
    classes = json.loads((out / "encoding.json").read_text())["classes"]
    probabilities = model.predict_on_batch(dict(test[["age", "ward"]]))
    truth = test.label.map(classes.index).to_numpy()
    losses = -np.log(probabilities[range(len(test)), truth])
    metrics = pd.read_csv(out / "metrics.csv", index_col="round")
    assert metrics.eval_loss.dropna().index.tolist() == [5, 7]
    assert metrics.eval_loss[7] == pytest.approx(losses.mean(), rel=1e-4)
    accuracy = np.mean(probabilities.argmax(axis=1) == truth)
    assert metrics.eval_accuracy[7] == pytest.approx(accuracy) and accuracy > 0.9

    clients = pd.read_csv(out / "clients.csv", dtype={"client": str})
    assert clients.client.tolist() == ["007", "7", "'=1+1", "b"]
    assert clients.train_examples.tolist() == [20, 40, 60, 80]
    by_site = test.assign(loss=losses).groupby("site").loss.mean()
    np.testing.assert_allclose(clients.eval_loss, by_site, rtol=1e-4)

    (events,) = (out / "tensorboard").iterdir()
    logged = [
        float(tf.make_ndarray(value.tensor))
        for event in tf.compat.v1.train.summary_iterator(str(events))
        for value in event.summary.value
        if value.tag == "train/loss"
    ]
    assert logged == pytest.approx(metrics.train_loss.tolist())
    with Image.open(out / "curves.png") as plot:
        assert len(plot.getcolors(1 << 16)) > 10


def test_regression_predicts_and_reports_in_the_labels_unit(cluster, on_visits, visits):
    settings = {"label_column": "COST", "ignore_columns": ["label"], "client_lr": 0.2}
    result = tffrun.train(
        cluster, **on_visits | settings, rounds=15, eval_data=on_visits["data"]
    )
    errors = (
        result.model.predict_on_batch(dict(visits[["age", "ward"]]))[:, 0] - visits.cost
    )
    assert result.history[-1]["eval_mae"] == pytest.approx(np.abs(errors).mean(), 1e-2)
    assert result.history[-1]["eval_loss"] == pytest.approx(np.mean(errors**2), 1e-2)
    assert np.abs(errors).mean() < 0.1 * visits.cost.std()


def test_a_run_that_diverges_stops_and_keeps_its_last_good_round(cluster, on_visits):
    settings = {"label_column": "cost", "ignore_columns": ["label"], "client_lr": 20}
    with pytest.raises(tffrun.Error, match="NaN or infinite in round") as stop:
        tffrun.train(**on_visits | settings, checkpoint_every=100)
    out = on_visits["out"]
    metrics = pd.read_csv(out / "metrics.csv")
    assert np.isfinite(metrics.train_loss).all()
    (checkpoint,) = (out / "checkpoints").glob("*.npz")
    assert checkpoint.name == f"round-{len(metrics):08}.npz"
    assert str(checkpoint) in str(stop.value)
    model = keras.models.load_model(out / "model.keras")
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
