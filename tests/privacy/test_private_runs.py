"""A private run keeps to its budget, and publishes nothing that epsilon leaves out."""

import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import tffrun
from tests.sites.conftest import patients
from tffrun.apps.training import learner, processes
from tffrun.apps.training.sites.consortium import Consortium
from tffrun.privacy import accounting
from tffrun.privacy.releases import Release

BASE = {"model": "logreg", "progress": False}
RECORDS = BASE | {"dp_unit": "record", "batch_size": 200, "client_lr": 0.5}


def wards(count=3000, clients=3, seed=0):
    return patients(seed, count).assign(who=np.arange(count) % clients)


def published(result):
    files = (path for path in result.out.rglob("*") if path.is_file())
    return b" ".join(path.read_bytes() for path in files)


def test_the_budget_is_used_up_and_never_passed(cluster, tmp_path):
    settings = RECORDS | {"data": wards(), "client_column": "who", "out": tmp_path}
    first = tffrun.train(**settings, dp_epsilon=3, rounds=6)
    again = tffrun.train(**settings, dp_epsilon=3, rounds=9)

    stored = json.loads((tmp_path / "settings.json").read_text())["settings"]
    survey = json.loads((tmp_path / "encoding.json").read_text())["survey_release"]
    steps = Release(stored["dp_noise_multiplier"], 200 / 800, 6 * 4)
    spent = accounting.epsilon([Release(*survey), steps], 1e-5)
    assert 2.97 < first.history[-1]["epsilon"] == spent <= 3
    assert first.history[-1]["eval_accuracy"] > 0.72
    assert not any(name.startswith("train_") for name in first.history[-1])
    assert again.history == first.history and "Stopped before round 7" in str(again)
    (tmp_path / "privacy.jsonl").unlink()
    with pytest.raises(tffrun.Error, match=r"privacy\.jsonl is missing"):
        tffrun.train(**settings, dp_epsilon=3, rounds=9)


def test_a_round_that_a_crash_has_lost_is_still_charged(cluster, tmp_path, monkeypatch):
    settings = BASE | {"dp_epsilon": 5, "rounds": 4, "out": tmp_path}
    plain, calls = processes.Noised.next, []

    def crashing(self, *arguments):
        calls.append(result := plain(self, *arguments))
        if len(calls) == 3:
            raise MemoryError
        return result

    monkeypatch.setattr(processes.Noised, "next", crashing)
    with pytest.raises(MemoryError):
        tffrun.train(**settings)
    result = tffrun.train(**settings)

    assert len(calls) == 4 and len(result.history) == 3
    assert 4.95 < result.history[-1]["epsilon"] <= 5
    assert "eval_accuracy" in pd.read_csv(tmp_path / "metrics.csv").dropna(
        axis=1, how="all"
    )


@pytest.mark.parametrize("unit", ["client", "record"])
def test_nothing_that_one_unit_has_is_published(cluster, tmp_path, unit):
    table = wards(3000, 300).assign(note="feels fine today")
    own = table.who == 7 if unit == "client" else table.index == 7
    table.loc[own, ["smoker", "label", "note"]] = "zebra", "zygote", "zenith zenith"
    table.loc[own, "age"] = 1e9

    result = tffrun.train(
        **BASE,
        data=table,
        client_column="who",
        tokenize=["note"],
        sequence_length=4,
        dp_unit=unit,
        dp_noise_multiplier=1,
        rounds=1,
        out=tmp_path,
    )

    encoding = json.loads((tmp_path / "encoding.json").read_text())
    assert encoding["classes"] == ["admitted", "home"]
    assert encoding["categories"] == {"smoker": ["no", "yes"]}
    assert sorted(encoding["texts"]["note"]["vocabulary"][2:]) == [
        "feels",
        "fine",
        "today",
    ]
    assert 40 < encoding["numbers"]["age"]["mean"] < 90
    assert not any(
        word in published(result) for word in (b"zebra", b"zygote", b"zenith")
    )
    if unit == "client":  # Its held-out records and its time would tell of a client.
        assert result.history[0].keys() == {"round", "epsilon"}


def test_a_clients_size_does_not_show_in_the_encoding(tmp_path):
    table = pd.concat([wards(3000, 300), wards(9000, 1, seed=1)])
    settings = {"client_column": "who", "dp_epsilon": 3, "out": tmp_path}

    plan = tffrun.train(**BASE, **settings, data=table, dry_run=True)

    assert max(plan.encoding["class_counts"]) < 350


def test_too_few_units_are_asked_for_public_input(cluster, tmp_path):
    settings = BASE | {"data": wards(), "client_column": "who", "dp_epsilon": 2}
    with pytest.raises(tffrun.Error, match="Give --extra_classes with all the classes"):
        tffrun.train(**settings, out=tmp_path / "run")
    made_up = patients(9, 50).assign(age=np.tile([40.5, 80.5], 25))

    result = tffrun.train(
        **settings, public_data=made_up, rounds=2, out=tmp_path / "run"
    )

    encoding = json.loads((result.out / "encoding.json").read_text())
    assert encoding["numbers"]["age"] == {"mean": 60.5, "deviation": 20}
    assert not encoding["survey_release"] and 1.98 < result.history[-1]["epsilon"] <= 2


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
def test_arrays_are_encoded_about_as_in_a_plain_run(tmp_path, dtype):
    images = np.random.default_rng(0).integers(256, size=(2000, 6, 6)).astype(dtype)
    settings = {"data": (images, np.arange(2000) % 2), "out": tmp_path, "dry_run": True}

    plain, private = (
        tffrun.train(**settings, **others).encoding["arrays"]["x"]
        for others in ({}, {"dp_epsilon": 8, "dp_unit": "record"})
    )

    assert private.pop("scale") == pytest.approx(plain.pop("scale"), rel=0.4)
    assert private == plain


def test_an_array_beside_a_category_is_not_taken_for_ids(tmp_path):
    rng = np.random.default_rng(0)
    features = {"x": rng.normal(size=(2000, 4)), "ward": rng.choice(["a", "b"], 2000)}
    data = features, np.arange(2000) % 2

    plan = tffrun.train(**RECORDS, data=data, dp_epsilon=8, out=tmp_path, dry_run=True)

    assert plan.encoding["arrays"]["x"]["ids"] == 0
    assert plan.encoding["inputs"]["x"]["form"] == "standard"


def test_a_column_that_is_named_like_an_id_is_pointed_out(tmp_path, caplog):
    rows = np.arange(2000)
    data = pd.DataFrame({"patient_id": rows, "x": np.sin(rows), "label": rows % 2})

    tffrun.train(**RECORDS, data=data, dp_epsilon=8, out=tmp_path, dry_run=True)

    assert "'patient_id' is named like an id" in caplog.text


def test_an_amount_and_a_date_are_scaled_privately(cluster, tmp_path):
    table = wards().drop(columns=["who", "label"])
    days = pd.Timestamp(2015, 1, 1) + pd.to_timedelta(table.index, "D")
    table = table.assign(label=table.age * 1000.01, seen=days.strftime("%Y-%m-%d"))

    settings = RECORDS | {"algorithm": "pooled", "client_lr": 0.2}
    result = tffrun.train(**settings, data=table, dp_epsilon=8, rounds=8, out=tmp_path)

    assert result.history[-1]["eval_mae"] < 3000  # Guessing the mean gives 9,600.
    assert 7.9 < result.history[-1]["epsilon"] <= 8


def test_a_search_shares_one_budget_among_its_trials(cluster, tmp_path):
    settings = {"model": "logreg", "dp_epsilon": 6, "rounds": 2, "out": tmp_path}
    search = {"client_lr": [0.1, 0.01]}

    result = tffrun.Tuner(search=search, oracle="grid", trials=2, **settings).search(
        cluster
    )

    assert [row["epsilon"] for row in result.trials] == pytest.approx([3, 3], rel=0.01)
    assert result.privacy == pytest.approx((6, 1e-5), rel=0.01)
    assert "together have spent epsilon" in str(result)
    with pytest.raises(tffrun.Error, match="for the whole search"):
        tffrun.Tuner(search=search, oracle="hyperband", **settings)


def test_a_site_holds_all_drivers_to_its_budget(consortium, tmp_path):
    approved, state = tmp_path / "approved.txt", f"--state_dir={tmp_path}/state"
    settings = RECORDS | {"data": "workers", "eval_fraction": 0, "rounds": 2}
    flags = f"--approved={approved}", "--dp_epsilon=4", state

    def train(cluster, out, **others):
        return tffrun.train(cluster, **settings | others, out=tmp_path / out)

    consortium.start("trial", patients(9, 2000), f"--rehearsal={approved}")
    with consortium.listen(["trial"]) as cluster:
        train(cluster, "rehearsal", dp_epsilon=9)
        train(cluster, "plain", dp_unit=None, rounds=1)  # Approved by mistake.
    for seed, name in enumerate(["east", "west"]):
        consortium.start(name, patients(seed, 1500 + 300 * seed), *flags)
    with consortium.listen(["east", "west"]) as cluster:
        first = train(
            cluster, "first", dp_epsilon=3, eval_data=patients(7), eval_fraction=None
        )
    consortium.workers["east"].process.kill()
    consortium.start("east", None, *flags)
    with consortium.listen(["east", "west"]) as cluster:
        with pytest.raises(tffrun.Error, match=r"has room for [01] of the 2 rounds"):
            train(cluster, "second", dp_epsilon=3)
        with pytest.MonkeyPatch.context() as patch:  # As a driver that does not ask.
            patch.setattr(Consortium, "check_affords", lambda *_: None)
            with pytest.raises(
                tffrun.Error, match="At this site, epsilon would go from"
            ):
                train(cluster, "regardless", dp_epsilon=3)
            with pytest.raises(tffrun.Error, match="has not approved"):
                train(
                    cluster, "third", dp_epsilon=3, dp_clip=2, public_data=patients(8)
                )
        with pytest.raises(tffrun.Error, match="has a privacy budget"):
            train(cluster, "fourth", dp_unit=None)
        for offer in cluster.holders().present().values():
            offer.has_budget = False  # As a driver that takes no notice.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(type(cluster.holders()), "refresh", lambda _: None)
            with pytest.raises(tffrun.Error, match="only a run with --dp_unit=record"):
                train(cluster, "fifth", dp_unit=None)

    assert first.history[-1]["eval_accuracy"] > 0.7
    assert (
        f"{first.history[-1]['epsilon']:.3g} is spent"
        in consortium.workers["east"].log()
    )


@pytest.mark.parametrize("engine", ["tensorflow", "compiled"])
def test_a_sites_noise_follows_from_nothing_that_the_driver_knows(
    consortium, tmp_path, monkeypatch, engine
):
    monkeypatch.setattr(learner, "secrets", SimpleNamespace(randbits=lambda _: 1))
    settings = RECORDS | {"data": "workers", "public_data": patients(1), "rounds": 1}
    consortium.start("east", patients(0))
    with consortium.listen(["east"], engine=engine) as cluster:
        first, second = (
            tffrun.train(
                cluster, **settings, dp_noise_multiplier=1, out=tmp_path / name
            )
            for name in "ab"
        )

    assert (first.model.get_weights()[-2] != second.model.get_weights()[-2]).all()


def test_a_sites_budget_needs_approval(tmp_path):
    patients(0).to_csv(tmp_path / "records.csv", index=False)
    flags = "--port=0", f"--data={tmp_path}/records.csv", "--dp_epsilon=1"

    ended = subprocess.run(
        [sys.executable, "-m", "tffrun_worker", *flags], capture_output=True, text=True
    )

    assert ended.returncode and "needs --data and --approved" in ended.stderr
