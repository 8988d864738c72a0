import numpy as np
import pandas as pd
import pytest

from tests import trainer
from tffrun.apps.training import preparing
from tffrun.modeling import export
from tffrun.runs import model_file
from tffrun.runs.run_folder import RunFolder


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def visits():
    """About one in six has sepsis, which follows from `age` and `ward`."""
    rng = np.random.default_rng(0)
    days = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(0, 300, 300), "D")
    table = pd.DataFrame(
        {
            "Site": rng.choice(["007", "7", "b"], 300),
            "Age": rng.normal(50, 10, 300).round(1),
            "Ward": rng.choice(["east", "süd"], 300),
            "Seen": days.strftime("%d/%m/%Y"),
        }
    )
    risk = table.Age + 10 * (table.Ward == "east") + rng.normal(0, 4, 300)
    table.loc[::17, "Age"] = np.nan
    return table.assign(Outcome=np.where(risk > 67, "sepsis", "well"))


@pytest.fixture
def save_run(tmp_path):
    """Writes run/ with a network's first weights, and returns its Keras model."""

    def save(**given):
        work, record = preparing.prepare(*trainer.surveyed(**{"model": "2nn"} | given))
        built, folder = work.predictor, RunFolder(tmp_path / "run")
        saver = model_file.Saver(export.model_of(built), built.wired.network)
        with folder.claim(record):
            (saver.tried(built.example) if "model" in given else saver).save(
                folder.model
            )
        return saver.model

    return save
