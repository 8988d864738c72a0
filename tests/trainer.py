"""Fixtures for the tests of the trainer and of its parts."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tffrun.apps.training import population, preparing
from tffrun.apps.training.settings import Settings


@pytest.fixture
def visits():
    """Four sites of unequal size. `label` and `cost` follow from `age` and `ward`."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "site": np.repeat(["007", "7", "=1+1", "b"], [20, 40, 60, 80]),
            "age": rng.normal(50, 10, 200).round(1),
            "ward": rng.choice(["east", "süd"], 200),
        }
    )
    risk = table.age + 10 * (table.ward == "east")
    return table.assign(
        label=np.where(risk > 55, "stays", "leaves"), cost=risk * 1000.01
    )


@pytest.fixture
def on_visits(visits, tmp_path):
    """Settings that predict `label` at the four sites."""
    visits.to_csv(tmp_path / "visits.csv", index=False)
    return {
        "data": tmp_path / "visits.csv",
        "client_column": "site",
        "ignore_columns": ["cost"],
        "model": "logreg",
        "out": tmp_path / "run",
    }


def surveyed(cluster=None, **settings):
    settings = Settings(**settings).with_defaults()
    data = None if settings.data == "workers" else population.read(settings)
    clients = preparing.population_of(data, settings, cluster)
    return clients, preparing.encoding_for(clients)


@pytest.fixture
def prepare():
    """Makes what a job has just before it trains, with plain datasets."""
    return lambda cluster=None, **given: preparing.prepare(*surveyed(cluster, **given))[
        0
    ]


@pytest.fixture
def federate():
    """The same clients, without a model."""

    def federate(cluster=None, **settings):
        clients, encoding = surveyed(cluster, **settings)
        settings = preparing.settled(clients, encoding)
        return clients.federate(settings, encoding.as_offered(), None)

    return federate


@pytest.fixture
def format_1(tmp_path, monkeypatch):
    """A copy of folders that format 1 wrote, whose data now counts as large."""
    shutil.unpack_archive(Path(__file__).parent / "stored/format_1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(population, "LARGE_BYTES", 0)
    return tmp_path
