"""What one patient has does not show in anything that the driver gets.

A site is run twice. The second time, each marked value is another one. All that the
driver receives and writes must then be the same, to the byte. That also catches a value
that is hidden in a sum, or that can be worked out of several.
"""

import json
import re

import numpy as np
import pandas as pd
import pytest

import tffrun
from tests.sites.conftest import Consortium, patients
from tffrun.records.sources import SplitById
from tffrun.runs.seeds import Draw
from tffrun.transport import framing
from tffrun.transport import protocol_pb2 as pb

COUNT = 200
MARKS = {
    "number": (98765.25, 43210.75),
    "whole": (7654321, 1234567),
    "text": ("zebrafish", "zygomatic"),
    "date": ("1901-02-03", "1913-05-08"),
}


def table(variant):
    """One training record and one held-out record have a mark in every column."""
    number, whole, text, date = (pair[variant] for pair in MARKS.values())
    rng, rows = np.random.default_rng(0), patients(1, COUNT)
    days = pd.Timestamp(2020, 1, 1) + pd.to_timedelta(rng.integers(0, 900, COUNT), "D")
    rows = rows.assign(
        clinic="main",
        dose=0.0,
        rarely=np.nan,
        visits=rng.poisson(3, COUNT),
        seen=days.strftime("%Y-%m-%d"),
        note=rng.choice(["feels unwell", "feels fine"], COUNT),
        name=[f"patient {n}" for n in range(COUNT)],
        cost=rng.gamma(9, 100, COUNT).round(2),
    )
    split = SplitById(0.2, Draw.HOLD_OUT.seed(0))
    for held_out in False, True:
        at = split.rows(["main"], np.array([COUNT]), held_out=held_out)[0]
        rows.loc[at, ["age", "dose", "rarely", "cost"]] = number
        rows.loc[at, ["smoker", "note", "name"]] = text
        rows.loc[at, ["visits", "seen"]] = whole, date
    # A client of one record. Whether that is held out follows from its id.
    ids = (f"{text}{n}" for n in range(99))
    lone = next(i for i in ids if len(split.rows([i], np.array([1]), held_out=False)))
    return pd.concat([rows, rows[5:6].assign(clinic=lone)])


@pytest.fixture(scope="module")
def sites(tmp_path_factory, start_lasting_worker):
    made = [
        Consortium(tmp_path_factory.mktemp("sites"), start_lasting_worker)
        for _ in range(2)
    ]
    with made[0], made[1]:
        for variant, each in enumerate(made):
            each.start("north", table(variant), "--client_column=clinic")
        yield made


@pytest.fixture
def received(monkeypatch):
    """Each message and each tensor that the driver reads, but for its heartbeats."""
    found, finish = [], framing.AsyncReader._finish

    async def noting(self, parsing):
        read = await finish(self, parsing)
        if isinstance(read, pb.Description):
            found.append(f"{read.columns}{read.resident_clients}".encode())
        elif isinstance(read, pb.Answer):
            found.append(read.content.encode())
        elif isinstance(read, pb.Reply):
            values = [*read.done.values, *read.results.values]
            found.extend(each.SerializeToString() for each in values)
            found.append(f"{read.failure.message}".encode())
        else:
            found.append(bytes(read.data))
        return read

    monkeypatch.setattr(framing.AsyncReader, "_finish", noting)
    return found


@pytest.mark.parametrize(
    "settings",
    [
        {"label_column": "label", "metrics": ["auc", "pr_auc", "f1"]},
        {"label_column": "cost", "metrics": ["r2"], "ignore_columns": ["label"]},
        {"label_column": "label", "tokenize": ["note"], "model": "2nn"},
    ],
    ids=["classes", "an amount", "words"],
)
def test_nothing_at_the_driver_depends_on_a_marked_value(
    sites, received, tmp_path, settings, caplog
):
    def run(variant):
        received.clear()
        with sites[variant].listen(["north"], engine="tensorflow") as cluster:
            given = {"model": "logreg", "rounds": 2} | settings
            result = tffrun.train(
                cluster, data="workers", out=tmp_path / str(variant), **given
            )
        names = "encoding.json", "confusion.csv"
        written = [
            (result.out / n).read_bytes() for n in names if (result.out / n).exists()
        ]
        history = [{**row, "seconds": 0} for row in result.history]
        weights = [each.tobytes() for each in result.model.get_weights()]
        return set(received), written, history, weights

    first, second = run(0), run(1)

    assert first == second
    assert len(first[0]) > 15 and "eval_loss" in first[2][-1]
    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    everything = b" ".join([*first[0], *second[0], *files, caplog.text.encode()])
    for mark in (
        str(each).partition(".")[0] for pair in MARKS.values() for each in pair
    ):
        assert not re.search(rb"(?<![\d.a-f])" + mark.encode(), everything)


def test_a_marked_label_is_refused_before_anything_of_it_leaves(
    sites, received, tmp_path
):
    def run(variant):
        received.clear()
        with (
            sites[variant].listen(["north"]) as cluster,
            pytest.raises(tffrun.Error, match="fewer than --min_count") as raised,
        ):
            tffrun.train(
                cluster, data="workers", label_column=label, out=tmp_path / "run"
            )
        return set(received), str(raised.value)

    for label in "smoker", "visits":  # noqa: B007
        assert run(0) == run(1)
    assert not (tmp_path / "run").exists()


def test_a_category_that_only_another_site_reports_is_not_trained_on_here(
    consortium, tmp_path
):
    def table_of(seed, rare):
        return patients(seed).assign(
            ward=["isolation"] * rare + ["main"] * (200 - rare)
        )

    consortium.start("north", table_of(0, 2), f"--audit_log={tmp_path}/audit.jsonl")
    consortium.start("south", table_of(1, 30))
    with consortium.listen(["north", "south"]) as cluster:
        settings = {"model": "logreg", "clients_per_round": 1, "eval_fraction": 0}
        for seed in range(20):  # Until one has north alone in its first round.
            out = tmp_path / str(seed)
            result = tffrun.train(
                cluster, data="workers", rounds=1, seed=seed, out=out, **settings
            )
            if '"training"' in (tmp_path / "audit.jsonl").read_text():
                break

    assert json.loads((out / "encoding.json").read_text())["categories"]["ward"] == [
        "isolation",
        "main",
    ]
    (kernel,) = (each for each in result.model.get_weights() if each.ndim == 2)
    assert (kernel != 0).any(1).tolist() == [True, True, True, True, False, True]


def test_no_total_is_over_fewer_records_than_min_count(consortium, tmp_path, caplog):
    log = tmp_path / "audit.jsonl"
    one_each = patients(0, 60).assign(who=[f"person {n}" for n in range(60)])
    consortium.start("north", one_each, "--client_column=who", f"--audit_log={log}")
    consortium.start("small", patients(1, 4))
    with consortium.listen(["north", "small"]) as cluster:
        assert not any("person" in id_ for id_ in cluster.client_data().client_ids)
        settings = {"model": "logreg", "rounds": 3, "clients_per_round": 2}
        tffrun.train(cluster, data="workers", out=tmp_path / "run", **settings)

    lines = pd.read_json(log, lines=True)
    assert lines[lines.claimed_purpose == "training"].records.tolist() == [5, 5, 5]
    assert "small has fewer than --min_count=5 training records" in caplog.text
