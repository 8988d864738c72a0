"""A real chief, with the test in place of the tuners and their training."""

import concurrent.futures
import csv
import itertools
import math

import pytest
from absl import flags

import tffrun
from tffrun.apps.tuning import result
from tffrun.commands import train_flags


def read_table(search):
    with (search.out / "trials.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def play(lead, search, score):
    """Runs the whole search. A score of None fails the trial."""
    with lead(search) as chief, chief.join() as line:
        for trial in line.trials():
            if (value := score(trial.hyperparameters.values)) is None:
                line.fail(trial, "=diverged\nbadly")
            else:
                chief.complete(line, trial, value)
    return chief.ledger.record


@pytest.mark.parametrize(
    ("objective", "best"),
    [
        ("eval_loss", min),
        ("eval_accuracy", max),
        ("eval_pr_auc", max),
        ("train_rmse", min),
    ],
)
def test_the_files_hold_the_best_trial(lead, make_search, objective, best):
    settings = {"ignore_columns": ["a,b", 'c"d'], "label_column": "#1 = süd"}
    search = make_search(settings=settings, trials=5, objective=objective)
    play(lead, search, lambda values: values["client_lr"])

    rows = read_table(search)
    rates = [float(row["client_lr"]) for row in rows]
    assert rates == sorted(set(rates), reverse=best is max)
    assert [row["rank"] for row in rows] == list("12345")
    assert (search.out / "model.keras").read_text().endswith(f"of {rows[0]['trial']}")

    values = flags.FlagValues()
    train_flags.define(values)
    values(["tffrun-train", f"--flagfile={search.out / 'best.flags'}"])
    assert train_flags.settings(values) == search.settings({"client_lr": best(rates)})


def test_many_failures_in_a_row_are_recorded_and_do_not_end_it(lead, make_search):
    search, scores = make_search(trials=6), iter([None] * 5 + [1.0])
    record = play(lead, search, lambda _: next(scores))
    rows = read_table(search)
    assert [row["status"] for row in rows] == ["completed"] + ["failed"] * 5
    assert rows[1]["error"] == "'=diverged badly"
    assert result.of(search, record).best == {"client_lr": float(rows[0]["client_lr"])}


def test_a_search_of_nothing_but_failures_is_an_error(lead, make_search):
    search = make_search(trials=2)
    with pytest.raises(tffrun.Error, match=r"Every trial failed.*diverged"):
        result.of(search, play(lead, search, lambda _: None))


def test_the_bayesian_oracle_closes_in_on_the_optimum(lead, make_search):
    search = make_search(oracle="bayesian", trials=7)
    record = play(lead, search, lambda v: (math.log10(v["client_lr"]) + 2) ** 2)
    assert record.ranking[0]["trial"] >= 3  # The first three are random.
    assert record.ranking[0]["client_lr"] == pytest.approx(0.01, rel=0.3)


def test_hyperband_promotes_the_best_although_most_fail(lead, make_search):
    search = make_search(settings={"rounds": 9}, oracle="hyperband")
    record = play(
        lead, search, lambda v: v["client_lr"] if v["client_lr"] < 0.03 else None
    )
    rows = {row["trial"]: row for row in record.ranking}
    first_rung = [row for row in rows.values() if row["rounds"] == 1]
    assert sum(row["status"] == "failed" for row in first_rung) >= 3
    line = [min(first_rung, key=lambda row: row["client_lr"])]
    while heirs := [
        r for r in rows.values() if r.get("continues") == line[-1]["trial"]
    ]:
        line += heirs
    assert [row["rounds"] for row in line] == [1, 3, 9]


def test_a_stopped_search_resumes_to_the_trials_of_an_unbroken_one(
    lead, make_search, tmp_path
):
    with lead(make_search(trials=3)) as chief:
        line = chief.join()
        trials = line.trials()
        chief.complete(line, next(trials), 0.0)
        interrupted = next(trials)
    with line, pytest.raises(tffrun.Error, match="Lost the chief"):
        line.wait()

    seen = []
    resumed = play(lead, make_search(trials=4), lambda v: seen.append(v) or 1.0)
    assert len(seen) == 3
    assert seen[0] == interrupted.hyperparameters.values
    whole = make_search(settings={"out": tmp_path / "whole"}, trials=4)
    rates = [
        [row["client_lr"] for row in record.ranking]
        for record in (resumed, play(lead, whole, lambda _: 1.0))
    ]
    assert rates[0] == rates[1]


def test_a_grid_has_each_combination_once_across_tuners_and_a_stop(
    lead, make_search, caplog
):
    ranges = {"client_lr": [0.1, 0.003], "epochs": "linear:1:3"}
    ranges |= {"compression": [True, False], "model": ["cnn"]}
    with lead(make_search(ranges, oracle="grid")) as chief:
        first, second = chief.join(), chief.join()
        interrupted = next(first.trials())
        chief.complete(second, next(second.trials()), 0.0)
    with first, second:
        seen = []
    play(lead, make_search(ranges, oracle="grid", trials=3), seen.append)
    assert seen[0] == interrupted.hyperparameters.values
    assert "part of the grid untried" in caplog.text

    caplog.clear()
    record = play(lead, make_search(ranges, oracle="grid"), lambda _: 1.0)
    tried = [(r["client_lr"], r["epochs"], r["compression"]) for r in record.ranking]
    assert sorted(tried) == [*itertools.product([0.003, 0.1], [1, 2, 3], [False, True])]
    assert "untried" not in caplog.text


def test_a_grid_covers_what_only_some_branches_declare(lead, make_search):
    search = make_search({"epochs": [1, 2]}, oracle="grid")
    with lead(search) as chief, chief.join() as line:
        for trial in line.trials():
            hp = trial.hyperparameters
            if hp["epochs"] == 2 and hp.Choice("kind", ["plain", "wide"]) == "wide":
                with hp.conditional_scope("kind", ["wide"]):
                    hp.Int("width", 8, 16, step=8)
            chief.complete(line, trial, 1.0)
    rows = chief.ledger.record.ranking
    assert [(row["epochs"], row.get("kind"), row.get("width")) for row in rows] == [
        (1, None, None),
        (2, "plain", None),
        (2, "wide", 8),
        (2, "wide", 16),
    ]


def test_a_trial_outlives_one_tuner_and_fails_with_the_second(lead, make_search):
    search = make_search(trials=1)
    with lead(search) as chief, concurrent.futures.ThreadPoolExecutor() as threads:
        first, second, third, fourth = (chief.join() for _ in range(4))
        with first:  # It had no means to train, which is no fault of the trial's.
            first.give_back(next(first.trials()))
        with second:
            trial = next(second.trials())
            waiting = threads.submit(next, third.trials())
        with third:
            assert waiting.result(30).trial_id == trial.trial_id
        assert list(fourth.trials()) == []
    with fourth:
        fourth.wait()
    (row,) = read_table(search)
    assert (row["status"], row["error"][:10]) == ("failed", "Two tuners")


def test_a_failure_to_write_stops_the_chief_with_the_reason(lead, make_search):
    search = make_search()
    with lead(search) as chief, chief.join() as line:
        (search.out / ".draft-search.json").symlink_to("/dev/full")
        with pytest.raises(tffrun.Error, match="Lost the chief"):
            next(line.trials())
        with pytest.raises(tffrun.Error, match=r"Cannot write to .* No space left"):
            chief.ledger.wait(30)
