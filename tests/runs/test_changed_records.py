"""A change to the records is noticed when a run is resumed, wherever they are."""

import collections
import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import tensorflow_federated as tff
from PIL import Image

import tffrun

OWNERS = np.arange(200) // 10
X = np.random.default_rng(0).integers(200, size=200).astype("u1")
Y = np.arange(200) % 2
SETTINGS = {"model": "logreg", "survey_clients": 2, "clients_per_round": 20}


def as_npz(folder, x):
    np.savez(folder / "a.npz", x=x, y=Y, who=OWNERS)
    return {"data": folder / "a.npz", "client_column": "who"}


def as_parquet(folder, x):
    pd.DataFrame({"x": x, "y": Y, "who": OWNERS}).to_parquet(folder / "a.parquet")
    return {"data": folder / "a.parquet", "client_column": "who"}


def as_hdf5(folder, x):
    with h5py.File(folder / "a.h5", "w") as file:
        for client in range(20):
            file[f"examples/{client}/x"] = x[client == OWNERS]
            file[f"examples/{client}/y"] = Y[client == OWNERS]
    return {"data": folder / "a.h5"}


def as_images(folder, x):
    for number, (value, label) in enumerate(zip(x, Y, strict=True)):
        (path := folder / f"images/{label}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), int(value)).save(path / f"{number}.bmp")
    return {"data": folder / "images", "clients": 20}


def as_client_data(folder, x):
    parts = {
        str(c): collections.OrderedDict(x=x[c == OWNERS], y=Y[c == OWNERS])
        for c in range(20)
    }
    return {"data": tff.simulation.datasets.TestClientData(parts)}


@pytest.mark.parametrize(
    "save", [as_npz, as_parquet, as_hdf5, as_images, as_client_data]
)
def test_one_value_outside_the_sample_is_noticed(cluster, tmp_path, save):
    def train(x, rounds):
        return tffrun.train(
            cluster,
            **save(tmp_path, x),
            **SETTINGS,
            rounds=rounds,
            out=tmp_path / "run",
        )

    train(X, 1)
    for place in 15, 125, 195:  # No sample of two clients has all of these.
        with pytest.raises(tffrun.Error, match="content of --data has changed"):
            train(X + (np.arange(200) == place), 2)

    assert len(train(X, 2).history) == 2


def test_a_change_at_a_site_that_leaves_all_sums_alone_is_noticed(
    start_worker, tmp_path
):
    def train(labels, rounds):
        pd.DataFrame({"x": X, "y": labels}).to_csv(tmp_path / "a.csv", index=False)
        with tffrun.connect(
            start_worker(f"--data={tmp_path}/a.csv").address
        ) as cluster:
            return tffrun.train(
                cluster,
                data="workers",
                model="logreg",
                rounds=rounds,
                out=tmp_path / "run",
            )

    train(Y, 1)
    with pytest.raises(tffrun.Error, match="content of --data has changed"):
        train(1 - Y, 2)

    assert len(train(Y, 2).history) == 2


def test_a_site_that_changed_before_its_run_is_migrated_is_noticed(
    start_worker, tmp_path, monkeypatch
):
    shutil.unpack_archive(
        Path(__file__).parents[1] / "stored/run_3_workers.zip", tmp_path
    )
    monkeypatch.chdir(tmp_path)
    table = pd.read_csv("visits.csv")
    table.assign(age=table.age + 1).to_csv("visits.csv", index=False)
    site = start_worker(f"--data={tmp_path}/visits.csv", "--client_column=site")

    with tffrun.connect(site.address), pytest.raises(tffrun.Error, match="has changed"):
        tffrun.train(**json.loads(Path("keywords.json").read_text()))
