import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import keras
import pandas as pd
import pytest

import tffrun
from tffrun.apps.training.flags import FIELDS

COMMAND = str(Path(sys.executable).with_name("tffrun-tune"))
EXAMPLE = Path(__file__).parents[2] / "examples/search.py"


@pytest.mark.parametrize(
    ("flags", "code", "text"),
    [
        (["--help"], 0, "--parallel_trials"),
        (["--search=client_lr"], 1, "must be NAME=RANGE"),
        (["--search=epochs=choice:1,2", "--search=epochs=choice:3"], 1, "two ranges"),
    ],
)
def test_help_and_bad_flags_load_no_tensorflow(tmp_path, flags, code, text):
    command = [sys.executable, "-X", "importtime", COMMAND, *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == code
    assert text in done.stdout + done.stderr
    assert "tensorflow" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_without_keras_tuner_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "keras_tuner", None)
    with pytest.raises(tffrun.Error, match=r"tffrun\[tune\]"):
        tffrun.Tuner(search={"epochs": [1, 2]}).search(tffrun.connect)


def test_a_chief_two_tuners_and_two_workers_run_four_trials(
    addresses, free_port, tmp_path
):
    jobs = {
        "master": [f"localhost:{free_port}"],
        "tuner": ["localhost:1", "localhost:2"],
        "worker": addresses,
    }
    command = [COMMAND, "--search=client_lr=log:0.001:1", "--trials=4", "--rounds=2"]
    command += ["--model=logreg", "--timeout=200", f"--out={tmp_path}"]

    with contextlib.ExitStack() as started:

        def start(job, index):
            config = {"cluster": jobs, "task": {"type": job, "index": index}}
            process = subprocess.Popen(
                command,
                env=os.environ | {"TF_CONFIG": json.dumps(config)},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            started.enter_context(process)
            started.callback(process.kill)
            return process

        def expect_success(process):
            output, _ = process.communicate()
            assert process.returncode == 0, output
            assert "The best of 4 trials (0 failed)" in output
            for line in output.splitlines():
                ours = "tffrun-tune: ", "Reading the data: ", "The best"
                assert line.startswith(ours), output

        for process in [start("tuner", 0), start("tuner", 1), start("master", 0)]:
            expect_success(process)
        expect_success(start("tuner", 1))  # One that comes after the end.

    table = pd.read_csv(tmp_path / "trials.csv")
    assert table.eval_loss.nunique() == table.client_lr.nunique() == 4
    assert table.eval_loss.is_monotonic_increasing
    for row in table.itertuples():
        run = tmp_path / f"trials/{row.trial}"
        assert pd.read_csv(run / "metrics.csv").eval_loss.iloc[-1] == row.eval_loss
        settings = json.loads((run / "settings.json").read_text())["settings"]
        assert settings["client_lr"] == pytest.approx(row.client_lr)


def test_the_example_searches_an_architecture_on_local_workers(tmp_path):
    command = [sys.executable, EXAMPLE, "--trials=2", "--rounds=2", f"--out={tmp_path}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    best, other = pd.read_csv(tmp_path / "trials.csv").itertuples()
    assert best.eval_accuracy > other.eval_accuracy
    assert f"scores {best.eval_accuracy:.4g}" in done.stdout
    model = keras.models.load_model(tmp_path / "model.keras")
    widths = [weights.shape[1] for weights in model.weights if "kernel" in weights.name]
    assert widths == [best.width] * best.depth + [10]


def test_help_lists_each_flag_once_under_its_subject():
    text = subprocess.check_output([COMMAND, "--help"], text=True)
    _, *parts = re.split(r"^(\w.*):\n", text, flags=re.MULTILINE)
    listed = [
        (name, heading)
        for heading, body in zip(parts[::2], parts[1::2], strict=True)
        for name in re.findall(r"^  --(\w+)", body, re.MULTILINE)
    ]
    headings = dict(listed)
    assert len(headings) == len(listed)
    assert (headings["seeds"], headings["workers"]) == ("The search", "Workers")
    for field in FIELDS:
        assert headings[field.name] == field.metadata.get("subject", "Training")
