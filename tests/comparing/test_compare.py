"""Run folders that the tests write, against values worked out by hand."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tffrun
from tests.trainer import format_1  # noqa: F401 (a fixture)
from tffrun.apps.comparing import figures, groups, plot, runs, table


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, scores=(0.5,), *, digests=None, metric="eval_accuracy", **settings):
    """A run with a round for each score. None is a round without an evaluation."""
    path = Path("runs", name)
    path.mkdir(parents=True)
    record = {
        "format_version": 3,
        "settings": {"rounds": len(scores), "out": name} | settings,
        "digests": {"data": "d", "eval_data": "", "model": "m"} | (digests or {}),
        "from a later release": 1,
    }
    (path / "settings.json").write_text(json.dumps(record))
    lines = [f"round,train_loss,eval_loss,{metric},seconds\n"]
    for round_, score in enumerate(scores, 1):
        held_out = "," if score is None else f"{1 - score},{score}"
        lines.append(f"{round_},1.5,{held_out},0.1\n")
    (path / "metrics.csv").write_text("".join(lines))
    return path


def compared(*paths):
    found = runs.read(map(Path, paths or ["runs"]))
    return [figures.of(group) for group in groups.of(found)]


def rows(*paths, metric=None, target=None):
    tffrun.compare(paths or "runs", metric=metric, target=target, out="figures")
    return list(csv.DictReader(Path("figures/comparison.csv").read_text().splitlines()))


def members(*paths):
    return [[run.path.name for run in each.counted] for each in compared(*paths)]


def test_the_command_averages_seeds_and_loads_no_tensorflow():
    write("a1", [0.1, 0.7, 0.6], seed=1, checkpoint_every=9)
    write("a2", [0.2, 0.3, 0.7], seed=2, metrics=["auc"])
    write("a3", [0.3, 0.4, 0.5], seed=3, algorithm="fedavg")
    write("b1", [0.1, 0.2, 0.3], seed=1, algorithm="fedprox", label_column="=$\\a^$")
    script = "from tffrun.commands.compare import main; main()"
    command = [sys.executable, "-X", "importtime", "-c", script]
    done = subprocess.run(
        [*command, "--target=0.7", "runs", "--out=a/b"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "tensorflow" not in done.stderr
    assert [" ".join(line.split()) for line in done.stdout.splitlines()[2:4]] == [
        "none fedavg 3 3 0.4 ± 0.1 0.6 ± 0.1 2.5 ± 0.71 (1 of 3 never)",
        "=$\\a^$ fedprox 1 3 0.7 0.3 never (1 of 1)",
    ]
    a, b = csv.DictReader(Path("a/b/comparison.csv").read_text().splitlines())
    assert float(a["eval_accuracy_std"]) == pytest.approx(0.1)
    assert (a["rounds_to_target_mean"], a["never_reached"]) == ("2.5", "1")
    assert (b["label_column"], b["eval_accuracy_std"]) == ("'=$\\a^$", "")
    assert Path("a/b/comparison.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("metric", "asked", "first"),
    [
        ("eval_mae", None, 1),
        ("eval_rmse", "rmse", 1),
        ("eval_pr_auc", "eval_pr_auc", 3),
    ],
)
def test_a_target_is_reached_from_the_worse_side(metric, asked, first):
    write("a", [0.2, None, 0.8], metric=metric)
    (row,) = rows(metric=asked, target=0.5)
    assert (row["target_metric"], float(row["rounds_to_target_mean"])) == (
        metric,
        first,
    )


def test_a_run_counts_once_however_often_it_is_there(caplog):
    shutil.copytree(write("a", seed=1), "runs/copy")
    write("b", seed=2)
    assert members("runs", "runs/../runs/b") == [["a", "b"]]
    assert "runs/b is named twice" in caplog.text
    assert "Left out runs/copy" in caplog.text


def test_data_and_models_are_told_apart_by_content(caplog):
    write("a", seed=1, data="x.csv")
    write("b", seed=2, data="/elsewhere/y.csv")
    write("c", seed=3, data="./x.csv", digests={"data": "edited"})
    write("d", seed=4, data="x.csv", digests={"eval_data": "another test split"})
    write("e", seed=5, data="x.csv", digests={"model": "edited"})
    assert members() == [["a", "b"], ["c"], ["d"], ["e"]]
    assert [row["data"][-2:] for row in rows()] == ["#1", "#2", "#3", "#1"]
    assert "--data=x.csv did not have the same content" in caplog.text


@pytest.mark.parametrize("settings", [{"data": "workers"}, {"survey_clients": 9}])
def test_digests_that_follow_the_seed_split_no_group(settings):
    for seed in (1, 2):
        digests = dict.fromkeys(["data", "eval_data", "model"], str(seed))
        path = write(f"a{seed}", seed=seed, digests=digests, **settings)
        encoding = {"format_version": 2, "categories": {"ward": ["x", "y"][:seed]}}
        encoding |= {"label": "y", "classes": [0, 1], "numbers": {}, "array": None}
        (path / "encoding.json").write_text(json.dumps(encoding))
    assert members() == [["a1", "a2"]]
    write("b1", seed=1, digests={"data": "edited"}, **settings)
    assert members() == [["a1"], ["a2"], ["b1"]]


def test_noisy_surveys_that_find_other_vocabularies_split_no_group(caplog):
    for seed, words in enumerate([["a"], ["a", "b"]]):
        path = write(f"a{seed}", seed=seed, dp_epsilon=3, digests={"model": str(seed)})
        encoding = {"format_version": 6, "label": "y", "classes": [0, 1]}
        encoding |= {"categories": {}, "numbers": {}, "times": {}, "arrays": {}}
        encoding["texts"] = {"note": {"length": 4, "vocabulary": words}}
        (path / "encoding.json").write_text(json.dumps(encoding))
    assert members() == [["a0", "a1"]]
    assert "same content" not in caplog.text


def test_a_sample_whose_size_follows_the_seed_splits_no_group(caplog):
    write("a", seed=1, survey_clients=210)
    write("b", seed=2, survey_clients=230)
    assert members() == [["a", "b"]]
    assert "--survey_clients is 210 to 230" in caplog.text
    write("c", seed=1, survey_clients=230)
    assert members() == [["a"], ["c", "b"]]


def test_a_run_that_was_cut_short_is_not_averaged_with_whole_ones(caplog):
    write("a", [0.1, 0.2, 0.9], seed=1)
    write("b", [0.3], seed=2, rounds=3)
    write("c", [], seed=3, rounds=3)
    (row,) = rows()
    assert (row["eval_accuracy_mean"], row["runs_left_out"]) == ("0.9", "2")
    assert "1 of 3" in table.as_text(compared(), "eval_accuracy", None)
    assert "runs/b has only 1 of 3 rounds" in caplog.text
    assert "Left out runs/c" in caplog.text


def test_runs_that_are_all_under_way_meet_at_their_last_shared_evaluation():
    write("a", [None, 0.25, None, 0.9], seed=1, rounds=9)
    with (write("b", [None, 0.75, None], seed=2, rounds=9) / "metrics.csv").open(
        "a"
    ) as f:
        f.write("4,1.")
    (row,) = rows()
    assert (row["last_round_max"], row["eval_accuracy_mean"]) == ("2", "0.5")


def test_runs_that_stopped_early_count_with_their_own_last_rounds(caplog):
    stopping = {"rounds": 9, "patience": 1, "monitor": "accuracy", "eval_every": 1}
    write("a", [0.5, 0.25], seed=1, **stopping)
    write("b", [0.1, 0.9, 0.75], seed=2, **stopping)
    write("killed", [0.1, 0.2], seed=3, **stopping)
    (each,) = compared()
    assert each.final["eval_accuracy"].mean == 0.5
    assert list(each.curve("eval_accuracy")) == [1, 2]
    assert "2 of 3  2 to 3" in table.as_text([each], "eval_accuracy", None)
    assert "runs/a in 2, runs/b in 3" in caplog.text


def test_a_search_stands_for_its_trials_and_names_their_architectures():
    for trial, width in enumerate([8, 8, 16]):
        for seed in (1, 2):
            write(f"s/trials/{trial}/seed-{seed}", seed=seed, digests={"model": width})
    ranking = [{"trial": 0, "width": 8}, {"trial": 1, "width": 8, "continues": 0}]
    ranking += [{"trial": 2, "width": 16, "rank": 1, "eval_loss_std": 0.1}]
    record = {"format_version": 3, "ranking": ranking}
    record |= {"definition": {"objective": "eval_loss"}, "digests": {}, "limit": 3}
    Path("runs/s/search.json").write_text(json.dumps(record))
    every = compared()
    assert [each.group.settings for each in every] == [{"width": 8}, {"width": 16}]
    assert [run.path.parent.name for run in every[0].counted] == ["1", "1"]


@pytest.mark.usefixtures("format_1")
def test_format_1_and_a_resaved_later_one_form_a_group():
    (old,) = Path("runs").iterdir()
    new = shutil.copytree(old, Path("runs/z"))
    record = json.loads((old / "settings.json").read_text())
    record["format_version"] = 3
    record["settings"] |= {"seed": 1, "survey_clients": 0, "extra_classes": []}
    (new / "settings.json").write_text(json.dumps(record), "utf-8-sig")
    text = (old / "metrics.csv").read_text()
    (new / "metrics.csv").write_text(text + "\n", "utf-8-sig", newline="\r\n")
    assert members("runs", "search") == [[old.name, "z"], ["0"]]


@pytest.mark.parametrize(
    ("file", "text", "arguments", "cause"),
    [
        ("settings.json", '{"format_version": 99}', {}, "runs/a is in format 99"),
        ("settings.json", "[1]", {}, "settings.json is damaged"),
        ("metrics.csv", "round,eval_loss\n1,2\n2,x\n", {}, "metrics.csv, line 3"),
        ("metrics.csv", "round;eval_loss\n1;2\n", {}, "with commas between"),
        ("metrics.csv", "", {}, "no run with a finished round"),
        ("x", "", {"runs": ["absent"]}, "Cannot read absent"),
        ("x", "", {"runs": ["runs/a/x"]}, "Not a directory"),
        ("x", "", {"runs": []}, "Name the runs"),
        ("x", "", {"metric": "auc"}, "can be: eval_loss, eval_accuracy, train_loss"),
        ("x", "", {"target": np.nan}, "finite"),
        ("x", "", {"out": "runs/a/x"}, "Cannot write to runs/a/x"),
    ],
)
def test_bad_input_is_refused_with_its_cause(file, text, arguments, cause):
    (write("a") / file).write_text(text)
    usual = {"runs": ["runs"], "metric": None, "target": None, "out": None}
    with pytest.raises(tffrun.Error, match=cause):
        tffrun.compare(**usual | arguments)


def test_the_plot_has_means_bands_and_the_settings_that_tell_groups_apart():
    for seed, scores in enumerate([[0.1, 0.6], [0.2, 0.7], [0.3, 0.8]]):
        write(f"a{seed}", scores, seed=seed)
    write("b", [0.1, 0.2], algorithm="fedprox", proximal_strength=0.01)
    (axes,) = plot.draw(compared(), "eval_accuracy", None).axes
    np.testing.assert_allclose(axes.lines[0].get_xydata(), [[1, 0.2], [2, 0.7]])
    (band,) = axes.collections
    heights = band.get_paths()[0].vertices[:, 1]
    np.testing.assert_allclose(np.unique(heights.round(6)), [0.1, 0.3, 0.6, 0.8])
    assert [text.get_text() for text in axes.get_legend().texts] == [
        "algorithm=fedavg (n=3)",
        "algorithm=fedprox (n=1)",
    ]
