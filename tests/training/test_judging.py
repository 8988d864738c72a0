"""The best round, stopping, and scores by client, through whole runs."""

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk

import tffrun
from tffrun.apps.training.monitoring import Monitor
from tffrun.records import partitions

rng = np.random.default_rng(0)


def test_patience_counts_evaluations_and_the_first_of_equals_is_best():
    scores = {1: 0.5, 3: 0.7, 5: 0.7, 7: 0.6}
    rows = [
        {"round": n} | ({"eval_auc": scores[n]} if n % 2 else {}) for n in range(1, 8)
    ]
    assert not Monitor("eval_auc", 2, 1, rows[:-1]).has_run_out
    monitor = Monitor("eval_auc", 2, 1, rows)
    assert monitor.has_run_out and monitor.best["round"] == 3


def test_an_evaluation_off_the_schedule_counts_only_while_it_is_the_last():
    rows = [{"round": n, "eval_loss": float(n)} for n in (2, 5, 10)]
    assert Monitor("eval_loss", 2, 5, rows[:1]).best_with(rows[0]) == rows[0]
    resumed = Monitor("eval_loss", 2, 5, rows)
    assert resumed.best_with(rows[2]) == rows[1] and not resumed.has_run_out


def test_test_records_are_shared_out_by_each_clients_labels():
    train = {"a": np.arange(30), "b": np.arange(30, 40)}
    labels = np.repeat([0, 1], [20, 20])
    rows = partitions.alike(np.repeat([0, 1], 500), labels, train, rng)
    assert sorted([*rows["a"], *rows["b"]]) == list(range(1000))
    assert rows["b"].min() >= 500 and len(rows["b"]) == pytest.approx(250, abs=40)


def test_a_stopped_run_resumes_keeps_its_best_round_and_runs_out_of_patience(
    cluster, tmp_path
):
    x = rng.normal(size=(400, 2))
    y = x[:, 0] + 0.5 * rng.normal(size=400) > 1.4
    # What training learns is wrong for the held-out records, so later rounds are worse.
    np.savez(tmp_path / "rare.npz", x_train=x, y_train=y, x_test=-x, y_test=y)
    settings = {
        "data": tmp_path / "rare.npz",
        "model": "logreg",
        "out": tmp_path / "run",
    }
    settings |= {
        "patience": 3,
        "eval_every": 1,
        "class_weight": "balanced",
        "metrics": ["f1"],
    }
    seen = []

    def second(row):
        seen.append(row)
        return row["round"] == 2

    assert tffrun.train(cluster, **settings, on_round=second).history == seen
    with pytest.raises(ZeroDivisionError):
        tffrun.train(cluster, **settings, on_round=lambda _: 1 / 0)
    assert "after round 2" in (tmp_path / "run/unfinished.txt").read_text()
    result = tffrun.train(cluster, **settings)
    assert not (tmp_path / "run/unfinished.txt").exists()

    assert len(result.history) == 4 and result.history[:2] == seen
    assert "Round 1 was the best" in str(result) and "Stopped early" in str(result)
    assert f"commonest class gives held-out accuracy {1 - y.mean():.4g}" in str(result)
    for name, row in [("best", result.history[0]), ("model", result.history[-1])]:
        chances = keras.models.load_model(result.out / f"{name}.keras")(-x).numpy()[
            :, 1
        ]
        assert row["eval_loss"] == pytest.approx(sk.log_loss(y, chances), rel=1e-4)
        assert row["eval_auc"] == pytest.approx(sk.roc_auc_score(y, chances), abs=1e-3)
        assert row["eval_f1"] == pytest.approx(sk.f1_score(y, chances > 0.5))
    confusion = pd.read_csv(result.out / "confusion.csv", index_col="actual")
    np.testing.assert_array_equal(confusion, sk.confusion_matrix(y, chances > 0.5))


@pytest.fixture
def opposed(tmp_path):
    """Two sites whose labels follow the feature in opposite ways."""
    x, site = rng.choice([-1.0, 1.0], 200), np.arange(200) % 2
    np.savez(tmp_path / "sites.npz", x=x, y=(x > 0) == site, site=site)
    settings = {
        "data": tmp_path / "sites.npz",
        "client_column": "site",
        "model": "logreg",
    }
    return settings | {"client_lr": 1, "out": tmp_path / "run"}


def test_fine_tuning_helps_clients_that_one_model_cannot_serve(cluster, opposed):
    result = tffrun.train(cluster, **opposed, rounds=1, finetune_epochs=2)
    clients = pd.read_csv(result.out / "clients.csv")
    assert (
        clients.eval_accuracy.mean() < 0.8 and (clients.finetuned_accuracy == 1).all()
    )
    assert (result.out / "clients.png").exists()


def test_clients_alone_keep_their_own_models_and_resume(cluster, opposed, tmp_path):
    settings = opposed | {"algorithm": "local", "client_momentum": 0.5}
    unbroken = tffrun.train(cluster, **settings | {"out": tmp_path / "other"}, rounds=2)
    tffrun.train(cluster, **settings, rounds=1)
    resumed = tffrun.train(cluster, **settings, rounds=2)
    assert resumed.history[-1]["eval_loss"] == unbroken.history[-1]["eval_loss"]
    assert resumed.history[-1]["eval_accuracy"] == 1 and resumed.model is None
    clients = pd.read_csv(resumed.out / "clients.csv")
    assert clients.eval_loss.mean() == pytest.approx(
        resumed.history[-1]["eval_loss"], rel=1e-4
    )
