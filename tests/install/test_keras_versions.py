"""Only a process that uses TFF or tffrun gets Keras 2 as `tf.keras`."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import tensorflow as tf

import tffrun
from tffrun.commands import hints

SHOW = "from tensorflow.keras.layers import Dense; print(Dense.__module__)"


def run(script):
    environment = {k: v for k, v in os.environ.items() if k != "TF_USE_LEGACY_KERAS"}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    return (done.stdout or done.stderr).splitlines()[-1]


def test_a_program_without_tff_keeps_keras_3_even_if_tffrun_starts_it():
    command = f"[sys.executable, '-c', {SHOW!r}]"
    start = f"import subprocess, sys; sys.stdout.flush(); subprocess.run({command})"

    dry_run = "tffrun.train(dry_run=True)"

    assert run(f"import tffrun; {dry_run}; {start}").startswith("keras.")


@pytest.mark.parametrize(
    "imports", ["tffrun", "tensorflow, tffrun", "tensorflow, tensorflow_federated"]
)
def test_a_program_with_tff_gets_keras_2(imports):
    assert run(f"import {imports}; {SHOW}").startswith("tf_keras.")


def test_a_script_that_took_keras_3_before_importing_tff_trains_with_it():
    last = run("""
from tensorflow.keras import layers
import tensorflow as tf, tensorflow_federated as tff

data = tf.data.Dataset.from_tensors(([[1.0]], [[2.0]]))

def model_fn():
    line = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = tf.keras.Sequential([tf.keras.Input([1]), line])
    loss = tf.keras.losses.MeanSquaredError()
    return tff.learning.models.from_keras_model(model, loss, data.element_spec)

sgd = tff.learning.optimizers.build_sgdm(0.25)
process = tff.learning.algorithms.build_weighted_fed_avg(model_fn, sgd)
state = process.next(process.initialize(), [data]).state
print(tf.keras.Model.__module__[:6], state.global_model_weights.trainable[0].item())
""")

    assert last == "keras. 1.0"


def test_notebook_that_was_running_during_the_install(tmp_path):
    installed = Path(sysconfig.get_path("purelib"))
    for name in "_tffrun.pth", "_tffrun_bundled":
        (tmp_path / name).symlink_to(installed / name)
    (tmp_path / "tffrun").symlink_to(Path(tffrun.__file__).parent)

    last = run(f"""
import sys
sys.path.remove({str(installed / "_tffrun_bundled")!r})
sys.path.insert(0, {str(tmp_path)!r})
import tffrun, tensorflow_federated as tff
print(tff.__file__)
""")

    assert last.startswith(str(tmp_path))


def test_script_that_mixes_the_two_versions_gets_a_hint():
    import keras

    with pytest.raises(TypeError) as mixed:
        tf.keras.Sequential([keras.layers.Dense(3)])
    with pytest.raises(TypeError) as other:
        tf.keras.Sequential([tf.keras.losses.MeanSquaredError()])

    assert "Build a model from one" in hints.for_error(mixed.value)
    assert hints.for_error(other.value) is None
