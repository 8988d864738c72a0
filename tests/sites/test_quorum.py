"""Rounds go on with the sites that are there, and each of those counts once."""

import signal

import numpy as np
import pandas as pd
import pytest

import tffrun
from tests.sites.conftest import Consortium, patients
from tests.workers import wait_until
from tffrun.driver import asking
from tffrun.transport import links

NAMES = "east", "north", "south"
TABLES = {name: patients(seed, 100 * (seed + 1)) for seed, name in enumerate(NAMES)}
ALL, TWO = "east;north;south", "east;north"
# With one batch a client, a round is a step of gradient descent on those who are there.
SETTINGS = {"data": "workers", "model": "logreg", "batch_size": 1000, "client_lr": 0.5}


@pytest.fixture(scope="module")
def sites(tmp_path_factory, start_lasting_worker):
    with Consortium(tmp_path_factory.mktemp("sites"), start_lasting_worker) as made:
        for name, table in TABLES.items():
            made.start(name, table, f"--model_dir={made.folder}/{name}/model")
        made.start("west", TABLES["east"].assign(level=TABLES["east"].level * 88.4))
        yield made


@pytest.fixture(autouse=True)
def no_lingering(monkeypatch):
    monkeypatch.setattr(links, "LINGER_SECONDS", 2)


def listen_to_all(sites, monkeypatch, **options):
    monkeypatch.setattr(links, "LINGER_SECONDS", 60)
    return sites.listen(NAMES, **options)


def is_there(cluster, name):
    return name in cluster.holders().present()


def assert_is_gradient_descent(result, attendance):
    encoding = pd.read_json(result.out / "encoding.json", typ="series")
    kernel = np.zeros((5, 2))
    for names in attendance:
        rows = pd.concat([TABLES[name] for name in names.split(";")])
        scaled = [
            (rows[n] - s["mean"]) / s["deviation"]
            for n, s in encoding["numbers"].items()
        ]
        x = np.c_[
            (*scaled, rows.smoker == "no", rows.smoker == "yes", np.ones(len(rows)))
        ]
        chances = np.exp(x @ kernel) / np.exp(x @ kernel).sum(1, keepdims=True)
        kernel -= 0.5 * x.T @ (chances - pd.get_dummies(rows.label).to_numpy()) / len(x)
    found = result.model.predict_on_batch(dict(rows.drop(columns="label")))
    expected = np.exp(x @ kernel) / np.exp(x @ kernel).sum(1, keepdims=True)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert pd.read_csv(result.out / "metrics.csv").sites.tolist() == attendance


@pytest.mark.parametrize("fault", ["killed", "frozen", "cut off", "reply held"])
def test_a_lost_site_sits_out_and_counts_once_when_it_returns(
    sites, tmp_path, monkeypatch, fault
):
    switch = sites.switches["south"]

    def on_round(row):
        process = sites.workers["south"].process
        if row["round"] == 2:
            {
                "killed": process.kill,
                "frozen": lambda: process.send_signal(signal.SIGSTOP),
                "cut off": switch.close,
                "reply held": lambda: switch.hold("replies"),
            }[fault]()
        elif row["round"] == 4:
            if fault == "killed":
                sites.start("south", None, f"--model_dir={sites.folder}/south/model")
            else:
                process.send_signal(signal.SIGCONT)
            switch.release()
            sites.put_through("south")
            wait_until(lambda: is_there(cluster, "south"))

    with listen_to_all(sites, monkeypatch, quorum=2, heartbeat_timeout=5) as cluster:
        result = tffrun.train(
            cluster,
            **SETTINGS,
            eval_fraction=0,
            rounds=6,
            out=tmp_path,
            on_round=on_round,
        )

    # A site whose link is only held dials again, and may be back sooner.
    fourth = result.history[3]["sites"] if fault == "reply held" else TWO
    assert_is_gradient_descent(result, [ALL, ALL, TWO, fourth, ALL, ALL])
    assert "also at east, north, south" in str(result)


def test_a_site_joins_late_and_a_resumed_run_takes_any_quorum(
    sites, tmp_path, monkeypatch
):
    def train(cluster, rounds, **others):
        settings = SETTINGS | {"eval_fraction": 0, "out": tmp_path, "rounds": rounds}
        return tffrun.train(cluster, **settings, **others)

    def on_round(row):
        if row["round"] == 1:
            sites.put_through("south")
            wait_until(lambda: is_there(cluster, "south"))

    with sites.listen(NAMES[:2], later=["south"], quorum=2) as cluster:
        train(cluster, 2, on_round=on_round)
    with sites.listen(NAMES[1:], later=["east"], quorum=2) as cluster:
        train(cluster, 3)
    with (
        sites.listen(NAMES[1:]) as cluster,
        pytest.raises(tffrun.Error, match=r"east is absent\. Give --quorum"),
    ):
        train(cluster, 4)
    with sites.listen(NAMES) as cluster:
        result = train(cluster, 4)

    history = pd.read_csv(tmp_path / "metrics.csv").fillna({"sites": ALL})
    history.to_csv(tmp_path / "metrics.csv", index=False)  # No quorum, so no names.
    assert_is_gradient_descent(result, [TWO, ALL, "north;south", ALL])
    assert tffrun.compare([tmp_path])


def test_a_site_that_is_lost_in_the_survey_or_an_evaluation_is_left_out_of_it(
    sites, tmp_path, monkeypatch
):
    ask, questions = asking.ask, []

    def failing(link, method, request, *others):
        questions.append(link.endpoint.address)
        if questions.count("south") == 4 and questions[-1] == "south":
            sites.switches["south"].close()
        return ask(link, method, request, *others)

    def on_round(row):
        if row["round"] == 1:
            sites.put_through("south")
            wait_until(lambda: is_there(cluster, "south"))
            return False
        sites.switches["east"].close()
        return True  # The round is then evaluated.

    monkeypatch.setattr(asking, "ask", failing)
    with listen_to_all(sites, monkeypatch, quorum=2) as cluster:
        result = tffrun.train(cluster, **SETTINGS, out=tmp_path, on_round=on_round)

    assert [row["sites"] for row in result.history] == [TWO, ALL]
    assert result.history[-1]["sites_evaluated"] == "north;south"
    own = [pd.read_csv(sites.folder / name / "model/scores.csv") for name in NAMES[1:]]
    own = pd.concat(own)
    assert own.records.tolist() == [40, 60]
    pooled = np.average(own.accuracy, weights=own.records)
    assert result.history[-1]["eval_accuracy"] == pytest.approx(pooled)


@pytest.mark.parametrize(
    "quorum, reason", [(None, "only south holds"), (3, "Only 2 of")]
)
def test_too_few_sites_stop_the_run_which_leaves_the_last_good_model(
    sites, tmp_path, monkeypatch, quorum, reason
):
    def on_round(row):
        if row["round"] == 2:
            sites.switches["south"].close()

    with (
        listen_to_all(sites, monkeypatch, quorum=quorum, timeout=8) as cluster,
        pytest.raises(tffrun.Error, match=f"(?s){reason}.*south: its link"),
    ):
        tffrun.train(cluster, **SETTINGS, out=tmp_path / "run", on_round=on_round)

    assert len(pd.read_csv(tmp_path / "run/metrics.csv")) == 2
    scored = tffrun.predict(tmp_path / "run", TABLES["east"], tmp_path / "out.csv")
    assert scored.metrics["accuracy"] > 0.7


def test_a_late_site_in_another_unit_stops_the_run_before_it_trains(sites, tmp_path):
    def on_round(_):
        sites.put_through("west")
        wait_until(lambda: is_there(cluster, "west"))

    with (
        sites.listen(NAMES[1:], later=["west"], quorum=2) as cluster,
        pytest.raises(
            tffrun.Error, match="At west, column 'level' seems to be in another"
        ),
    ):
        tffrun.train(cluster, **SETTINGS, out=tmp_path, on_round=on_round)

    assert pd.read_csv(tmp_path / "metrics.csv").sites.tolist() == ["north;south"]
    assert "column 'level' seems to be in another unit" in sites.workers["west"].log()


@pytest.mark.parametrize("quorum", [None, 1])
def test_a_site_that_returns_with_other_records_is_refused(
    consortium, tmp_path, quorum
):
    def on_round(_):
        consortium.workers["north"].process.kill()
        consortium.start("north", patients(9))
        wait_until(lambda: "came" in consortium.workers["north"].log())

    consortium.start("north", patients(0))
    with (
        consortium.listen(["north"], quorum=quorum) as cluster,
        pytest.raises(tffrun.Error, match="--data has changed"),
    ):
        tffrun.train(cluster, **SETTINGS, out=tmp_path / "run", on_round=on_round)

    assert len(pd.read_csv(tmp_path / "run/metrics.csv")) == 1
