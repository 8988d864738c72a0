import numpy as np
import pytest
import tensorflow as tf
from tensorflow import keras

import tffrun
from tffrun.apps.training import networks
from tffrun.apps.training.encoding import Array, Encoding, Scale
from tffrun.apps.training.predictor import Predictor

layers = keras.layers
IMAGES = np.random.default_rng(0).integers(256, size=(6, 4, 4), dtype="u1")
LABELS = np.arange(6, dtype="i4") % 2


def stack(*parts, shape=(4, 4)):
    return keras.Sequential([keras.Input(shape), *parts])


def test_the_2nn_has_the_papers_size_and_its_first_weights_follow_the_seed():
    first, again, other = (networks.load("2nn", (28, 28), 10, s) for s in (1, 1, 2))
    assert first.count_params() == 199_210
    np.testing.assert_array_equal(first.weights[0], again.weights[0])
    assert not np.array_equal(first.weights[0], other.weights[0])
    assert networks.identity("2nn", first) == networks.identity("2nn", other)


def test_a_function_is_found_in_the_working_folder(tmp_path, monkeypatch, caplog):
    (tmp_path / "my_network.py").write_text(
        "from tensorflow import keras\n"
        "def build(input_shape, outputs):\n"
        "    norm = keras.layers.BatchNormalization()\n"
        "    return keras.Sequential([norm, keras.layers.Dense(outputs)])\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [])
    assert networks.load("my_network:build", (3,), 5, 0).output_shape == (None, 5)
    assert "moving statistics are not federated" in caplog.text


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("resnet", "is not logreg, 2nn, cnn"),
        ("absent.keras", "no such file"),
        ("cnn", "needs images"),
        (lambda: 3, "must return a tf.keras.Model, not int"),
        (lambda a, b, c: 3, "must take no arguments"),
        (lambda: stack(layers.Dense(3), shape=[5]), r"takes shape \(5,\).*\(4,\)"),
        (lambda: stack(layers.Dense(2), shape=[4]), r"gives shape \(2,\).*\(3,\)"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(model, message):
    with pytest.raises(tffrun.Error, match=message):
        networks.load(model, (4,), 3, 0)


def adapted():
    layer = layers.Normalization(axis=None)
    layer.adapt(IMAGES.astype("f4"))
    return stack(layer, layers.Flatten(), layers.Dense(2, "softmax"))


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


@pytest.mark.parametrize(
    ("build", "inputs", "to_probabilities"),
    [
        (lambda: stack(layers.Dense(2), shape=[16]), IMAGES / 255, softmax),
        (lambda: stack(layers.Dense(1), shape=[16]), IMAGES / 255, sigmoid),
        (lambda: stack(layers.Dense(1, "sigmoid"), shape=[16]), IMAGES / 255, np.array),
        (adapted, IMAGES, np.array),
    ],
)
def test_training_and_the_saved_model_both_compute_what_the_users_file_does(
    tmp_path, build, inputs, to_probabilities
):
    own = build()
    own.compile("adam", "mse")
    own.save(tmp_path / "own.keras")
    inputs = inputs.astype("f4").reshape(-1, *own.input_shape[1:])
    expected = to_probabilities(own(inputs).numpy())
    of_label = expected[range(6), LABELS % expected.shape[1]]
    if expected.shape[1] == 1:
        of_label = np.where(LABELS, of_label, 1 - of_label)

    pixels = Array("image", [4, 4], Scale(0, 255.0))
    encoding = Encoding("label", [0, 1], None, pixels, {}, {})
    batch = encoding.encode(
        {"image": tf.constant(IMAGES), "label": tf.constant(LABELS)}
    )
    spec = tf.nest.map_structure(tf.TensorSpec.from_tensor, batch)
    network = networks.load(tmp_path / "own.keras", (4, 4), 2, 0)
    predictor = Predictor(network, encoding, spec)
    in_training = predictor.model_fn()
    predictor.first_weights.assign_weights_to(in_training)
    loss = in_training.forward_pass(batch).loss
    assert float(loss) == pytest.approx(-np.log(of_label).mean(), rel=1e-4)
    predictor.export(predictor.first_weights).save(tmp_path / "model.keras")
    saved = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(saved(IMAGES), expected, atol=1e-5)
