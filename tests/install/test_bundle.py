"""The copy of TFF that the build bundles."""

import os
import runpy
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
import tensorflow_federated as tff

import tffrun
from tffrun.launch import startup

BUNDLE = Path(sysconfig.get_path("purelib"), "_tffrun_bundled")

PACKAGING = Path(__file__).parents[2] / "packaging"

PROGRAM = """
import numpy as np, tensorflow_federated as tff
numbers = tff.FederatedType(np.int32, tff.CLIENTS)
add_up = tff.federated_computation(lambda values: tff.federated_sum(values), numbers)
print(tff.__file__, add_up([1, 2, 3]))
"""


def test_bundled_tff_runs_a_program_that_sets_no_context():
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        env={**os.environ, "TFFRUN_TOKEN": "ignored"},
        capture_output=True,
        text=True,
    )

    assert result.stdout.split()[-2:] == [
        f"{BUNDLE}/tensorflow_federated/__init__.py",
        "6",
    ], result.stderr
    assert "Apache License" in (BUNDLE / "tensorflow_federated/LICENSE").read_text()


def test_tffs_own_models_build_without_a_seed():
    client = tff.simulation.baselines.ClientSpec(num_epochs=1, batch_size=2)
    emnist = tff.simulation.baselines.emnist
    task = emnist.create_character_recognition_task(
        client, model_id="2nn", use_synthetic_data=True
    )

    assert task.model_fn().trainable_variables
    assert tff.simulation.models.mnist.create_keras_model().trainable_variables


def test_driver_does_without_the_slow_imports():
    script = (
        "import sys, tffrun.launch.startup as startup; startup.load_driver(); "
        "from tffrun.modeling import networks; networks.keras_api(3); "
        "print(*sys.modules)"
    )
    slow = {"jax", "tensorflow_probability", "vizier"}

    imported = subprocess.check_output([sys.executable, "-c", script], text=True)

    assert "tensorflow_federated" in imported.split()
    assert not slow & set(imported.split())


def test_an_installed_package_that_hides_the_bundled_one_is_named(tmp_path):
    (tmp_path / "tensorflow_privacy.py").write_text("import tensorflow_estimator")
    (record := tmp_path / "tensorflow_privacy-0.9.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: tensorflow-privacy\nVersion: 0.9.0\n")
    script = "import tffrun.launch.startup as startup; startup.load_driver()"

    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )

    assert "No module named 'tensorflow_estimator'" in result.stderr
    assert result.stderr.endswith("Run: pip uninstall tensorflow-privacy\n")


def test_change_that_no_longer_applies_fails_the_build(tmp_path):
    apply = runpy.run_path(str(PACKAGING / "bundle.py"))["apply"]

    for change in tomllib.loads((PACKAGING / "bundle.toml").read_text())["change"]:
        assert change["why"] in (BUNDLE / change["file"]).read_text()
        (tmp_path / "module.py").write_text("import other\n")
        with pytest.raises(RuntimeError, match=r"module\.py no longer applies"):
            apply(change | {"file": "module.py"}, tmp_path)


def test_windows_is_refused_with_the_way_out(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")

    with pytest.raises(tffrun.Error, match="WSL 2"):
        startup.load_driver()
