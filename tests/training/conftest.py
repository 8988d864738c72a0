import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tffrun.apps.training import preparing, sources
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


@pytest.fixture
def prepare():
    """Makes what a job has just before it trains, with plain datasets."""

    def prepare(cluster=None, **settings):
        settings = Settings(**settings).with_defaults()
        source = None if settings.data == "workers" else sources.read(settings)
        return preparing.recipe(*preparing.survey(source, settings, cluster))[0]

    return prepare


@pytest.fixture
def federate():
    """The same clients, without a model."""

    def federate(cluster=None, **settings):
        settings = Settings(**settings).with_defaults()
        source = None if settings.data == "workers" else sources.read(settings)
        found, fitted = preparing.survey(source, settings, cluster)
        return found.federate(found.settings, fitted.encoding)

    return federate


@pytest.fixture
def format_1(tmp_path, monkeypatch):
    """A copy of folders that format 1 wrote, whose data now counts as large."""
    shutil.unpack_archive(Path(__file__).with_name("format_1.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sources, "LARGE_BYTES", 0)
    return tmp_path
