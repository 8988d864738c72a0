import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import tffrun
from tests.workers import wait_until

COMMAND = str(Path(sys.executable).with_name("tffrun-train"))


def test_no_flags_learn_the_digits_and_print_no_noise(tmp_path):
    done = subprocess.run([COMMAND], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (out,) = (tmp_path / "runs").iterdir()
    accuracy = pd.read_csv(out / "metrics.csv").eval_accuracy.iloc[-1]
    assert accuracy > 0.9
    assert f"held-out accuracy {accuracy:.4g}" in done.stdout
    assert "50/50" in done.stderr
    for line in done.stderr.splitlines():
        assert re.match(r"tffrun-train: |Reading the data: |\d+/50 \[", line), line


def test_a_bad_file_gets_one_line_and_never_loads_tensorflow(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,a\nten,b\n")
    command = [sys.executable, "-X", "importtime", COMMAND, "--data=a.csv"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "tensorflow" not in done.stderr
    last_line = done.stderr.splitlines()[-1]
    assert last_line.startswith("tffrun-train: a.csv, line 3, column 'x'")
    assert [path.name for path in tmp_path.iterdir()] == ["a.csv"]


def test_a_killed_run_resumes_to_the_end_of_an_unbroken_one(cluster, tmp_path):
    settings = {
        "model": "cnn",
        "partition": "dirichlet:1",
        "clients_per_round": 3,
        "epochs": 2,
        "server_optimizer": "adam",
        "checkpoint_every": 3,
    }
    flags = [f"--{name}={value}" for name, value in settings.items()]
    flags += [f"--workers={','.join(cluster.addresses)}", "--rounds=100000"]
    killed = tmp_path / "killed"
    with subprocess.Popen([COMMAND, *flags, f"--out={killed}"]) as process:
        try:
            wait_until(lambda: len([*killed.glob("checkpoints/round-*.npz")]) > 1, 200)
        finally:
            process.kill()

    before = pd.read_csv(killed / "metrics.csv")
    rounds = len(before) + 3
    resumed = tffrun.train(cluster, **settings, rounds=rounds, out=killed)
    unbroken = tffrun.train(cluster, **settings, rounds=rounds, out=tmp_path / "whole")
    for weights in zip(resumed.model.weights, unbroken.model.weights, strict=True):
        np.testing.assert_array_equal(*weights)
    tables = [pd.read_csv(run.out / "metrics.csv") for run in (resumed, unbroken)]
    pd.testing.assert_frame_equal(*(table.drop(columns="seconds") for table in tables))
    assert tables[0].seconds[:3].equals(before.seconds[:3])  # Not done again.
