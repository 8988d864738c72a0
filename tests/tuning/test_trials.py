"""Real training, by a tuner in the test's own process."""

import types

import keras_tuner as kt
import numpy as np
import pandas as pd
import pytest
from absl import flags
from keras_tuner.engine.trial import Trial
from tensorflow import keras

import tffrun
from tests.trainer import format_1  # noqa: F401 (a fixture)
from tffrun.apps.training import job, population
from tffrun.apps.tuning import preflight, result, trial, tuner
from tffrun.apps.tuning.folder import SearchFolder
from tffrun.commands import train_flags

SMALL = {"rounds": 2, "clients": 2, "batch_size": 200}


def test_best_flags_train_the_best_model_again_after_two_failures(
    lead, make_search, cluster, tmp_path
):
    class Fragile(kt.HyperModel):
        crashes = False

        def declare_hyperparameters(self, hp):
            hp.Float("server_lr", 0.5, 1)

        def build(self, hp):
            if self.crashes:
                raise ValueError("too wide")
            hidden = keras.layers.Dense(hp.Int("width", 5, 9))
            return keras.Sequential(
                [keras.layers.Flatten(), hidden, keras.layers.Dense(10)]
            )

    hypermodel = Fragile()
    search = make_search(settings=SMALL, hypermodel=hypermodel, trials=3)
    with lead(search) as chief, chief.join() as line:
        for number, given in enumerate(line.trials()):
            hypermodel.crashes = number == 0
            if number == 1:
                given.hyperparameters.values["client_lr"] = 1e30
            tuner.attempt(search, given, cluster, line)

    best, crashed, diverged = chief.ledger.record.ranking
    assert crashed["error"].startswith("ValueError: too wide")
    assert "in build" in (search.out / "trials/0.txt").read_text()
    assert "NaN" in diverged["error"]

    values = flags.FlagValues()
    train_flags.define(values)
    values(["", f"--flagfile={search.out}/best.flags", f"--out={tmp_path}/again"])
    assert values.server_lr == best["server_lr"] != 1
    again = tffrun.train(cluster, **{n: values[n].value for n in values})
    model = keras.models.load_model(search.out / "model.keras")
    assert (64, best["width"]) in [weights.shape for weights in model.get_weights()]
    for pair in zip(model.get_weights(), again.model.get_weights(), strict=True):
        np.testing.assert_array_equal(*pair)


def _pretend_to_train(settings, *_, **__):
    """Scores seed times client_lr, and logs each round as a checkpoint."""
    log = settings.out / "checkpoints/log"
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a") as file:
        print(f"seed {settings.seed} to {settings.rounds}", file=file)
    for name in ("model.keras", "encoding.json"):
        (settings.out / name).write_text(f"{settings.client_lr} {settings.seed}")
    if (settings.client_lr, settings.seed) == (0.5, 6):
        raise tffrun.Error("It diverged.")
    row = {"eval_loss": settings.seed * settings.client_lr, "eval_auc": np.nan}
    return types.SimpleNamespace(history=[row])


def test_seeds_score_a_setting_by_their_mean(lead, make_search, monkeypatch):
    monkeypatch.setattr(job, "run", _pretend_to_train)
    search = make_search({"client_lr": [2, 0.5, 1]}, oracle="grid", seeds=(1, 2, 6))
    with lead(search) as chief, chief.join() as line:
        for given in line.trials():
            tuner.attempt(search, given, types.SimpleNamespace(status=list), line)

    table = pd.read_csv(search.out / "trials.csv")
    assert list(table.eval_loss[:2]) == [3, 6]
    assert list(table.eval_loss_std[:2]) == pytest.approx([7**0.5, 28**0.5])
    assert table.error[2] == "With seed 6: It diverged."
    found = result.of(search, chief.ledger.record)
    assert "scores 3 ± 2.6 with client_lr=1." in str(found)
    assert "6 ± 5.3" in result.table(found, "eval_loss")
    assert (search.out / "model.keras").read_text() == "1.0 1"
    assert "--seed=1\n" in (search.out / "best.flags").read_text()


def test_each_seed_of_a_promoted_trial_goes_on_from_its_own(make_search, monkeypatch):
    monkeypatch.setattr(job, "run", _pretend_to_train)
    search = make_search(oracle="hyperband", seeds=(0, 4))
    _promote(search, None)
    for seed in search.seeds:
        log = (search.out / f"trials/1/seed-{seed}/checkpoints/log").read_text()
        assert log == f"seed {seed} to 1\nseed {seed} to 2\n"


def _promote(search, cluster):
    budgets = [{"tuner/epochs": 1}, {"tuner/epochs": 2, "tuner/trial_id": "0"}]
    for number, budget in enumerate(budgets):
        hp = kt.HyperParameters()
        hp.values = {"client_lr": 0.1, **budget}
        trial.run(search, Trial(hp, str(number)), cluster)


def test_a_promoted_trial_goes_on_from_its_parent(make_search, cluster):
    search = make_search(settings=SMALL | {"model": "logreg"}, oracle="hyperband")
    _promote(search, cluster)
    parent, heir = (
        pd.read_csv(SearchFolder(search.out).run(number) / "metrics.csv")
        for number in range(2)
    )
    assert (len(parent), len(heir)) == (1, 2)
    pd.testing.assert_frame_equal(heir[:1], parent)  # Its seconds too.


@pytest.mark.usefixtures("format_1")
def test_a_search_of_format_1_goes_on_reading_all_records(make_search, cluster):
    settings = {"data": "visits.npz", "client_column": "site", "model": "logreg"}
    settings |= {"rounds": 2, "out": "search"}
    search = make_search({"client_lr": "log:0.01:1"}, settings, trials=2)
    folder = SearchFolder(search.out)
    source = population.read(folder.as_begun(search.settings(search.first_values())))
    _, digests = preflight.check(search, source)

    with folder.claim(search, digests) as record:
        (first,) = record.ranking
        hp = kt.HyperParameters()
        hp.values = {"client_lr": first["client_lr"]}
        again = trial.run(search, Trial(hp, "1"), cluster)

    assert again["eval_loss"] == pytest.approx(first["eval_loss"], rel=1e-5)


def test_a_full_disk_stops_the_tuner_and_spares_the_trial(
    lead, make_search, cluster, monkeypatch
):
    def run(*_, **__):
        raise tffrun.Error("Cannot write.") from OSError()

    monkeypatch.setattr(job, "run", run)
    search = make_search(trials=1)
    with lead(search) as chief, chief.join() as line:
        with pytest.raises(tffrun.Error, match="Cannot write"):
            tuner.attempt(search, next(line.trials()), cluster, line)
        assert next(line.trials()).trial_id == "0"
