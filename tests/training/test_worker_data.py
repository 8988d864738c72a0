import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tffrun

EXAMPLE = Path(__file__).parents[2] / "examples" / "held_tables.py"


def ages(data, clients):
    """Fetches the last client's ages, which the job itself never does."""

    @tff.tensorflow.computation(
        tff.SequenceType(tff.types.tensorflow_to_type(data.batch_spec))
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


@pytest.mark.slow
def test_workers_data_trains_as_the_same_records_do_on_the_driver(
    start_worker, federate, on_visits, visits, tmp_path, caplog
):
    visits.loc[5, "age"], visits.loc[30, "label"] = np.nan, ""
    visits.loc[199, "ward"] = "only at b"
    visits["name"] = [f"patient {n}" for n in range(200)]
    visits.to_csv(on_visits["data"], index=False)
    addresses = []
    for name, rows in [("one.csv", visits[:60]), ("two.csv", visits.iloc[60:, ::-1])]:
        rows.to_csv(tmp_path / name, index=False)
        worker = start_worker(f"--data={tmp_path / name}", "--client_column=Site")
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


def test_the_example_learns_from_two_tables(
    start_worker, tmp_path, monkeypatch, capsys
):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *arguments])
        runpy.run_path(str(EXAMPLE), run_name="__main__")

    run(f"--write={tmp_path}")
    workers = [start_worker(f"--data={path}") for path in tmp_path.glob("*.csv")]
    run(f"--workers={','.join(w.address for w in workers)}", f"--out={tmp_path}/run")
    assert "A smoker of 70 is admitted" in capsys.readouterr().out
    accuracy = pd.read_csv(tmp_path / "run/metrics.csv").eval_accuracy.iloc[-1]
    assert accuracy > 0.85
