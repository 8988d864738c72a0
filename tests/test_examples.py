import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import keras_hub
import keras_tuner
import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tffrun
from examples import custom_algorithm, two_hosts_cnn
from tffrun.apps.tuning import grid, roles
from tffrun.commands import entry, tune
from tffrun.modeling import keras_file

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example as a script, here, where TensorFlow is loaded already."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def accuracy_in(output):
    return float(re.search(r"(?i)accuracy.*: ([\d.]+)", output)[1])


def test_fed_avg_learns_digits_that_no_client_has(run, addresses):
    output = run("fed_avg.py", f"--workers={','.join(addresses)}")
    assert accuracy_in(output) > 0.85


def test_flax_learns_the_same_on_both_engines(run, addresses):
    workers = f"--workers={','.join(addresses)}"
    plain, compiled = (
        run("flax_fed_avg.py", workers, f"--engine={engine}")
        for engine in ("tensorflow", "compiled")
    )

    assert float(re.search(r"accuracy ([\d.]+)", compiled)[1]) > 0.85
    assert compiled == plain.replace("tensorflow", "compiled") != plain


def test_the_cnn_learns_on_the_workers_in_tf_config(run, addresses, monkeypatch):
    config = {
        "cluster": {"chief": ["127.0.0.1:7000"], "worker": addresses},
        "task": {"type": "chief", "index": 0},
    }
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    output = run("two_hosts_cnn.py")
    assert all(address in output for address in addresses)
    assert accuracy_in(output) > 0.8


def test_fed_sgd_takes_the_step_that_one_machine_takes_on_the_whole_batch(cluster):
    # An odd size makes the parts unequal, so their weights matter.
    images, labels = (column[:7] for column in two_hosts_cnn.load_digits())
    process, model = two_hosts_cnn.build_fed_sgd(), two_hosts_cnn.build_cnn()
    state = process.initialize()
    process.get_model_weights(state).assign_weights_to(model)

    state = process.next(state, two_hosts_cnn.split(images, labels, hosts=2)).state

    optimizer = tf.keras.optimizers.SGD(two_hosts_cnn.LEARNING_RATE)
    model.compile(optimizer, "sparse_categorical_crossentropy")
    model.train_on_batch(images, labels)
    federated = process.get_model_weights(state).trainable
    for ours, keras in zip(federated, model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, keras, atol=1e-6)


def test_the_custom_algorithm_agrees_with_numpy_on_pooled_readings(run, addresses):
    stations = custom_algorithm.make_readings()
    mean, deviation = np.concatenate(stations).mean(), np.concatenate(stations).std()
    counts = [np.sum(abs(readings - mean) > 3 * deviation) for readings in stations]
    assert np.argmax(counts) == 2

    output = run("custom_algorithm.py", f"--workers={','.join(addresses)}")

    assert output.splitlines() == [
        f"Mean {mean:.3f}, standard deviation {deviation:.3f}",
        *(f"Station {i}: {count} outliers" for i, count in enumerate(counts)),
    ]


def test_the_manuals_comparison_is_of_fedavg_fedadam_and_fedprox(monkeypatch):
    def parse(body, values, _):
        assert (
            values(shlex.split(commands.replace("\\\n", "").split("\n")[0]))[1:] == []
        )
        body([])

    def play(search, *_):
        raise InterruptedError(search)

    script = (EXAMPLES / "skewed_fashion.sh").read_text()
    commands = script.partition("set -e\n\n")[2].replace(' "$@"', "")
    assert commands in (EXAMPLES.parent / "docs/comparing.md").read_text()
    monkeypatch.setattr(entry, "run", parse)
    monkeypatch.setattr(roles, "play", play)

    with pytest.raises(InterruptedError) as stop:
        tune.main()

    (search,), space = stop.value.args, keras_tuner.HyperParameters()
    for dimension in search.dimensions:
        dimension.declare(space)
    trials = map(search.settings, list(grid.untried(space, []))[: search.trials])
    assert [(each.algorithm, each.server_optimizer) for each in trials] == [
        ("fedavg", "sgd"),
        ("fedavg", "adam"),
        ("fedprox", "sgd"),
    ]
    assert search.seeds == (1, 2, 3)


def test_the_notebook_is_stored_without_outputs():
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)


def test_the_notebook_trains_and_plots_in_a_real_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", as_version=4)

    nbclient.execute(notebook, cwd=tmp_path)

    outputs = {cell.id: cell.get("outputs") for cell in notebook.cells}
    assert "<td>unix:" in outputs["setup"][-1].data["text/html"]
    assert accuracy_in(outputs["train"][-1].text) > 0.8
    assert "image/png" in outputs["plot"][-1].data


def test_lora_sends_only_the_adapters_and_its_model_predicts(run, addresses, tmp_path):

    letters = [*"abcdefghijklmnopqrstuvwxyz"]
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    vocabulary += [f"##{letter}" for letter in letters]
    backbone = keras_hub.models.BertBackbone(
        20_000, 1, 2, 32, 32, max_sequence_length=16
    )
    backbone.save_to_preset(preset := str(tmp_path / "preset"))
    keras_hub.models.BertTokenizer(vocabulary, lowercase=True).save_to_preset(preset)
    flags = f"--preset={preset}", f"--workers={addresses[0]}", f"--out={tmp_path}/run"

    output = run("lora_text.py", *flags, "--rounds=4")

    size, sent = map(float, re.findall(r"([\d.]+) MB", output))
    assert size > 2.5 and sent < 0.05
    notes = pd.DataFrame({"note": ["Worried about the knee.", "Cough"]})
    tffrun.predict(tmp_path / "run", notes, tmp_path / "notes.csv")
    saved = keras_file.load(tmp_path / "run/model.keras")
    assert np.array_equal(saved.backbone.get_weights()[0], backbone.get_weights()[0])
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "notes.csv").filter(like="probability"),
        tf.nn.softmax(saved.predict(notes.note.tolist(), verbose=0)),
        atol=1e-5,
    )
