import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import portpicker
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tests.trainer import surveyed

EXAMPLE = Path(__file__).parents[2] / "examples" / "held_tables.py"


def ages(data, clients):
    """Fetches the last client's ages, which the job itself never does."""

    @tff.tensorflow.computation(
        tff.SequenceType(tff.types.tensorflow_to_type(data.encoding.batch_spec))
    )
    def first_batch(dataset):
        scale = data.encoding.numbers["age"]
        encoded = tf.cast(dataset.get_single_element()["x"][0]["numbers"], tf.float64)
        return encoded[:, 0] * scale.deviation + scale.mean

    at_clients = tff.FederatedType(first_batch.type_signature.parameter, tff.CLIENTS)
    fetch = tff.federated_computation(
        lambda datasets: tff.federated_map(first_batch, datasets), at_clients
    )
    return fetch(clients.for_evaluation().datasets)[-1].round(1).tolist()


def test_workers_data_trains_as_the_same_records_do_on_the_driver(
    start_worker, federate, on_visits, visits, tmp_path, caplog
):
    visits.loc[5, "age"], visits.loc[30, "label"] = np.nan, ""
    visits.loc[195:, "ward"] = "only at b"
    visits["name"] = [f"patient {n}" for n in range(200)]
    visits.to_csv(on_visits["data"], index=False)
    addresses = []
    for name, rows in [("one.csv", visits[:60]), ("two.csv", visits.iloc[60:, ::-1])]:
        rows.to_csv(tmp_path / name, index=False)
        flags = "--client_column=Site", "--noguarded"
        worker = start_worker(f"--data={tmp_path / name}", *flags)
        addresses.append(worker.address)
    # With one batch a client, the order of its records does not matter.
    shared = {"rounds": 3, "batch_size": 80, "client_lr": 1, "model": "logreg"}
    shared |= {"ignore_columns": ["cost"], "eval_data": on_visits["data"]}

    with tffrun.connect(addresses) as cluster:
        held = tffrun.train(cluster, **shared, data="workers", out=tmp_path / "held")
        pooled = tffrun.train(cluster, **on_visits | shared)

        split = federate(cluster, data="workers", ignore_columns=["cost"])
        assert split.held_out.sizes == {"007": 4, "7": 8, "=1+1": 12, "b": 16}
        both = ages(split, split.train) + ages(split, split.held_out)
        assert sorted(both) == sorted(visits.age[visits.site == "b"])

    encoding = json.loads((held.out / "encoding.json").read_text())
    assert caplog.text.count("Left out column 'name', which is nearly unique") == 2
    labelled = visits.drop(30)
    assert encoding["categories"] == {"ward": ["east", "only at b", "süd"]}
    assert encoding["numbers"]["age"] == pytest.approx(
        {"mean": labelled.age.mean(), "deviation": labelled.age.std(ddof=0)}
    )
    for pair in zip(held.model.get_weights(), pooled.model.get_weights(), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)
    assert held.history[-1]["eval_loss"] == pytest.approx(
        pooled.history[-1]["eval_loss"], rel=1e-4
    )


def test_rare_values_stay_home_and_a_run_that_has_them_goes_on(
    start_worker, visits, tmp_path, caplog
):
    visits = visits[["age", "ward", "label"]].assign(
        note="feels unwell", name=[f"patient {n}" for n in range(200)]
    )
    visits.loc[:3, "ward"], visits.loc[7, "note"] = "isolation", "leprosy " * 9
    visits.loc[9, "label"] = "died"
    visits.to_csv(tmp_path / "site.csv", index=False)
    telling, unguarded, guarded = (
        start_worker(f"--data={tmp_path}/site.csv", *flags)
        for flags in (["--min_count=1"], ["--noguarded"], [])
    )

    def train(worker, out, **settings):
        settings = {"model": "logreg", "rounds": 1, "eval_fraction": 0} | settings
        columns = {"tokenize": ["note"], "text_columns": ["name"]}
        with tffrun.connect(worker.address) as cluster:
            tffrun.train(
                cluster, data="workers", out=tmp_path / out, **columns | settings
            )
        return json.loads((tmp_path / out / "encoding.json").read_text())

    encoding = train(unguarded, "new")
    assert encoding["categories"] == {"ward": ["east", "süd"]}
    assert encoding["texts"]["note"]["vocabulary"] == ["", "[UNK]", "feels", "unwell"]
    assert encoding["classes"] == ["died", "leaves", "stays"]
    assert "Left out column 'name', all of whose values are too rare" in caplog.text
    for log in (caplog.text, unguarded.log()):
        assert "1 of the values of the label 'label' are in fewer than" in log

    assert "a driver can read every record" in unguarded.log()

    begun = train(telling, "begun")
    assert "isolation" in begun["categories"]["ward"]
    assert train(unguarded, "begun", rounds=2) == begun
    assert len(pd.read_csv(tmp_path / "begun/metrics.csv")) == 2

    with pytest.raises(tffrun.Error, match="guarded, and 1 of the values of the label"):
        train(guarded, "refused")
    for own in ({"eval_clients": True}, {"finetune_epochs": 1}, {"algorithm": "local"}):
        with pytest.raises(tffrun.Error, match="needs each client's own result"):
            train(guarded, "refused", eval_fraction=0.2, **own)


def test_no_mean_is_of_a_sites_few_records_and_a_rare_tag_is_noticed(
    start_worker, tmp_path, caplog, monkeypatch
):
    def site(name, count, *flags, **columns):
        rows = np.arange(count)
        table = pd.DataFrame({"x": rows / 2, "flu": rows % 2, "hiv": rows < 1})
        for column, cells in columns.items():
            table[column] = pd.Series(cells)
        table.astype({"hiv": int}).to_csv(tmp_path / f"{name}.csv", index=False)
        log = f"--audit_log={tmp_path}/{name}.jsonl"
        return start_worker(f"--data={tmp_path}/{name}.csv", log, *flags)

    def digests(name):
        return set(re.findall("[0-9a-f]{64}", (tmp_path / f"{name}.jsonl").read_text()))

    day = ["2021-03-17"]
    workers = [
        site("north", 10, load=[48213.5], died=day, cost=[777.5]),
        site("south", 10, "--noguarded", load=[1.5] * 10, died=day, cost=[2.5] * 10),
        site("small", 2, "--noguarded", load=[99.5] * 2, died=day, cost=[99.5] * 2),
    ]
    settings = {"data": "workers", "model": "logreg", "eval_fraction": 0, "rounds": 1}
    amounts = settings | {"label_columns": ["x", "cost"], "out": tmp_path / "run"}
    tags = settings | {"label_columns": ["flu", "hiv"], "out": tmp_path / "tags"}
    with tffrun.connect([worker.address for worker in workers]) as cluster:
        tffrun.train(cluster, **amounts)
        assert digests("north") == digests("south")
        begun = (tmp_path / "run/encoding.json").read_text()
        assert len(tffrun.train(cluster, **amounts | {"rounds": 2}).history) == 2
        with pytest.raises(tffrun.Error, match="guarded, and 1 of the values"):
            tffrun.train(cluster, **tags)
    with tffrun.connect(workers[1].address) as cluster:
        assert surveyed(cluster, **tags)[1].target.class_counts == [5, 1]
    with (
        tffrun.connect(workers[2].address) as cluster,
        pytest.raises(tffrun.Error, match="No site has as many"),
    ):
        tffrun.train(cluster, **tags)

    assert (tmp_path / "run/encoding.json").read_text() == begun
    encoding = json.loads(begun)
    assert encoding["numbers"]["load"]["mean"] == 1.5
    assert encoding["label_mean"] == [2.25, 2.5]
    assert not encoding["times"]
    assert encoding["withheld"] == [
        {"clients": ["north"], "columns": ["cost", "died", "load"]},
        {"clients": ["south"], "columns": ["died"]},
        {"clients": ["small"], "columns": []},
    ]
    assert "fewer than 5 training records have a value in" in caplog.text
    assert "1 of the values of the label 'flu,hiv' are in fewer than 5" in caplog.text


def test_a_rehearsal_on_other_values_approves_a_whole_run(start_worker, tmp_path):
    def table(seed, wards, labels, shares):
        rng, count = np.random.default_rng(seed), 100 * seed
        days = pd.Timestamp(2010 + seed, 1, 1) + pd.to_timedelta(range(count), "D")
        columns = {
            "clinic": rng.choice([f"{seed}-{n}" for n in range(1 + seed)], count),
            "age": rng.normal(30 * seed, 9, count).round(1),
            "ward": rng.choice(wards, count),
            "day": days.strftime("%Y-%m-%d"),
            "label": rng.choice(labels, count, p=shares),
        }
        pd.DataFrame(columns).to_csv(tmp_path / f"{seed}.csv", index=False)
        return f"--data={tmp_path}/{seed}.csv", "--client_column=clinic"

    def train(worker, engine, rounds):
        settings = {"model": "logreg", "class_weight": "balanced", "robust": True}
        with tffrun.connect(worker.address, engine=engine) as cluster:
            out = tmp_path / engine
            tffrun.train(cluster, data="workers", rounds=rounds, out=out, **settings)
            return cluster.status()[0].engine

    log, approved = tmp_path / "audit.jsonl", tmp_path / "approved"
    made_up = table(1, ["a", "b"], ["p", "q"], [0.4, 0.6])
    train(start_worker(*made_up, f"--audit_log={log}"), "tensorflow", 1)
    approved.write_text("\n".join(re.findall("[0-9a-f]{64}", log.read_text())))
    real = table(2, ["east", "süd"], ["leaves", "stays"], [0.9, 0.1])

    site = start_worker(*real, f"--approved={approved}")
    assert train(site, "compiled", 3) == "compiled"


def test_the_example_learns_from_three_guarded_sites(
    start_worker, tmp_path, monkeypatch, capsys
):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *arguments])
        runpy.run_path(str(EXAMPLE), run_name="__main__")

    run(f"--write={tmp_path}")
    run(f"--rehearse={tmp_path}")
    address = f"localhost:{portpicker.pick_unused_port()}"
    for path in tmp_path.glob("*.csv"):
        start_worker(
            *(f"--connect={address}", f"--name={path.stem}", f"--data={path}"),
            f"--approved={tmp_path}/approved.txt",
        )
    run(f"--listen={address}", f"--out={tmp_path}/run")
    printed = capsys.readouterr().out
    assert "A smoker of 70 is admitted" in printed
    assert "diagnoses ['asthma', 'flu']" in printed
    accuracy = pd.read_csv(tmp_path / "run/metrics.csv").eval_accuracy.iloc[-1]
    assert accuracy > 0.85
