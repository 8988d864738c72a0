"""What one version of Python and TensorFlow has made works on the other."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tests.computations import on_each_client
from tffrun.graphs import versions
from tffrun.graphs.ir import nodes

ROOT = Path(__file__).parents[2]
ATTRIBUTES = """
import json, tensorflow as tf
from tensorflow.python.framework.op_def_registry import get
ops = filter(None, map(get, dir(tf.raw_ops)))
print(json.dumps({op.name: [each.name for each in op.attr] for op in ops}))
"""
MODEL = """
from tensorflow import keras

def attending(shape, outputs):
    x = keras.Input(shape)
    image = keras.layers.RandomFlip()(keras.layers.Reshape((-1, 1, 1))(x))
    items = keras.layers.Reshape((shape[0], 1))(image)
    attended = keras.layers.MultiHeadAttention(1, 2)(items, items) + items
    return keras.Model(x, keras.layers.Dense(outputs)(keras.layers.Flatten()(attended)))

def dense(shape, outputs):
    hidden = keras.layers.Dense(3, "relu", input_shape=shape)
    return keras.Sequential([hidden, keras.layers.Dense(outputs)])
"""
needs_the_newer = pytest.mark.skipif(
    sys.version_info < (3, 12), reason="This is the older stack."
)


@needs_the_newer
def test_every_later_attribute_of_a_clients_op_is_shed(other_python):
    older = json.loads(subprocess.check_output([other_python, "-c", ATTRIBUTES]))

    later = {
        attribute.name
        for op, known in older.items()
        if not op.startswith(("BatchFunction", "Collective", "TPU"))
        for attribute in nodes.op_def(op).attr
        if attribute.name not in known
    }

    assert later <= versions.HINTS | versions.UNLESS_SET


@needs_the_newer
@pytest.mark.parametrize(
    "newer, missing",
    [
        (
            lambda x: tf.math.real(tf.signal.fftnd(tf.complex(x, x), [2], [0])),
            "op named 'FFTND'",
        ),
        (lambda x: tf.gather_nd(x, [[5]], bad_indices_policy="IGNORE"), "option 'bad_"),
    ],
)
def test_graph_that_an_older_worker_cannot_run_names_both_versions(
    other_tensorflow_address, newer, missing
):
    vector = tff.TensorType(np.float32, [2])
    computation = tff.tensorflow.computation(newer, vector)
    both = f"This driver has TensorFlow {tf.__version__}, and that worker 2.14"

    with (
        tffrun.connect(other_tensorflow_address),
        pytest.raises(tffrun.Error, match=f"(?s){missing}.*{both}"),
    ):
        on_each_client(computation)([np.ones(2, np.float32)])


@needs_the_newer
@pytest.mark.parametrize(
    "data, model", [("visits.csv", "dense"), ("workers", "attending")]
)
@pytest.mark.slow
def test_run_from_the_older_stack_loads_by_the_manuals_recipe_and_resumes(
    other_python, start_worker, tmp_path, monkeypatch, capsys, data, model
):
    monkeypatch.chdir(tmp_path)
    ages = np.random.default_rng(0).normal(50, 15, 80).round(1)
    table = pd.DataFrame(
        {
            "site": list("ab") * 40,
            "age": ages,
            "smoker": ["no", "no", "yes", "yes"] * 20,
        }
    )
    table.assign(label=np.where(ages > 50, "ill", "well")).to_csv(
        "visits.csv", index=False
    )
    Path("older_model.py").write_text(MODEL)
    address = start_worker("--data=visits.csv", "--client_column=site").address
    settings = {"data": data, "model": f"older_model:{model}", "out": "runs/visits"}
    if data != "workers":
        settings["client_column"] = "site"
    flags = [f"--{name}={value}" for name, value in settings.items()]
    command = Path(other_python).with_name("tffrun-train")
    subprocess.run([command, *flags, "--rounds=2", f"--workers={address}"], check=True)
    before = pd.read_csv("runs/visits/metrics.csv")

    manual = (ROOT / "docs/training.md").read_text()
    (recipe,) = re.findall(r"```python\n([^`]*load_model[^`]*)```", manual)
    exec(recipe, {})
    with tffrun.connect(address) as cluster:
        resumed = tffrun.train(cluster, **settings, rounds=3)
    exec(recipe, {})

    assert re.fullmatch(
        r"\['(ill|well)', '(ill|well)'\]", capsys.readouterr().out.splitlines()[-1]
    )
    assert [row["seconds"] for row in resumed.history[:2]] == before.seconds.tolist()
    assert len(resumed.history) == 3
