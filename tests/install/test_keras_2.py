"""A TFF script gets Keras 2, and Keras 3 gets one message that says what to do."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tests import models
from tffrun.commands import hints


def run(script, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "TF_USE_LEGACY_KERAS"}
    command = [sys.executable, "-c", script]
    done = subprocess.run(
        command, env=environment | variables, capture_output=True, text=True
    )
    return (done.stdout or done.stderr).splitlines()[-1]


@pytest.mark.parametrize("first", ["tensorflow", "tensorflow_federated", "tffrun"])
def test_tf_keras_is_keras_2_whatever_is_imported_first(first):
    script = "from tensorflow.keras.layers import Dense; print(Dense.__module__)"

    assert run(f"import {first}; {script}").startswith("tf_keras.")


def test_keras_3_that_the_user_asked_for_is_named_with_its_variable():
    last = run("import tffrun; tffrun.local()", TF_USE_LEGACY_KERAS="0")

    assert last.endswith("needs Keras 2. Set TF_USE_LEGACY_KERAS=1, or leave it unset.")


@pytest.mark.parametrize(
    "earlier_cell, expected",
    [
        ("pass", "tf_keras."),
        ("import tensorflow as tf; tf.keras.Model", "Restart Python"),
    ],
)
def test_notebook_that_was_running_during_the_install(tmp_path, earlier_cell, expected):
    installed = Path(sysconfig.get_path("purelib"))
    for name in "_tffrun.pth", "_tffrun_bundled":
        (tmp_path / name).symlink_to(installed / name)
    (tmp_path / "tffrun").symlink_to(Path(tffrun.__file__).parent)

    last = run(f"""
import os, sys
del os.environ["TF_USE_LEGACY_KERAS"]
sys.path.remove({str(installed / "_tffrun_bundled")!r})
{earlier_cell}
sys.path.insert(0, {str(tmp_path)!r})
import tffrun.launch.startup
tffrun.launch.startup.load_driver()
import tensorflow as tf
print(tf.keras.Model.__module__)
""")

    assert expected in last


def keras_3_model():
    import keras

    return keras.Sequential([keras.Input((6, 6)), keras.layers.Dense(3)])


@pytest.mark.parametrize(
    "use",
    [
        lambda: tff.learning.models.from_keras_model(
            keras_3_model(), models.loss(), models.BATCH
        ),
        lambda: tff.learning.models.functional_model_from_keras(
            keras_3_model(), models.loss(), models.BATCH
        ),
        lambda: tff.learning.models.functional_model_from_keras(
            keras_3_model, models.loss(), models.BATCH
        ),
        lambda: tffrun.train(model=keras_3_model),
    ],
)
def test_keras_3_model_is_refused_with_the_way_out(cluster, use):
    with pytest.raises(
        tffrun.Error, match=r"Keras 3 model.*from tensorflow import keras"
    ):
        use()


@pytest.mark.parametrize("kind", ["loss", "metric"])
def test_keras_3_loss_or_metric_is_named(kind):
    import keras

    model = tf.keras.Sequential([tf.keras.Input((6, 6)), tf.keras.layers.Dense(3)])
    loss = keras.losses.MeanSquaredError() if kind == "loss" else models.loss()
    metrics = [keras.metrics.MeanAbsoluteError()] if kind == "metric" else None

    with pytest.raises(tffrun.Error, match=f"Keras 3 {kind}.*from tensorflow import"):
        tff.learning.models.from_keras_model(model, loss, models.BATCH, metrics=metrics)


def test_script_that_fails_on_a_keras_3_layer_gets_a_hint():
    import keras

    with pytest.raises(TypeError) as mixed:
        tf.keras.Sequential([keras.layers.Dense(3)])
    with pytest.raises(TypeError) as other:
        tf.keras.Sequential([tf.keras.losses.MeanSquaredError()])

    assert "from tensorflow import keras" in hints.for_error(mixed.value)
    assert hints.for_error(other.value) is None
