"""What is found out about a network before it trains."""

import importlib
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from tensorflow import keras

import tffrun
from tffrun.apps.training import results
from tffrun.modeling import export
from tffrun.modeling.outputs import Range

layers = keras.layers
rng = np.random.default_rng(0)
PIXELS = rng.integers(256, size=(60, 8, 8, 3), dtype="u1")
AMOUNTS = rng.normal(500, 40, (60, 4)).astype("f4")
IDS = rng.integers(12, size=(60, 1))
LABELS = np.arange(60) % 3


@pytest.fixture
def on(prepare, tmp_path):
    def on(x, model, y=LABELS, **settings):
        np.savez(tmp_path / "data.npz", x=x, y=y)
        return prepare(data=tmp_path / "data.npz", model=model, **settings)

    return on


def stack(*parts, head=None):
    return lambda: keras.Sequential([*parts, layers.Flatten(), head or layers.Dense(3)])


def adapted():
    layer = layers.Normalization()
    layer.adapt(AMOUNTS)
    return layer


def test_the_2nn_has_the_papers_size_and_its_first_weights_follow_the_seed(on):
    x, y = np.zeros((60, 28, 28), "u1"), np.arange(60) % 10
    first, again, other = (on(x, "2nn", y, seed=seed) for seed in (1, 1, 2))
    assert first.predictor.wired.network.model.count_params() == 199_210
    kernels = [each.weights.values().trainable[0] for each in (first, again, other)]
    assert np.array_equal(*kernels[:2]) and not np.array_equal(*kernels[1:])


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_first_weights_follow_the_seed_after_keras_was_seeded(on, package):
    api = importlib.import_module(package)

    def first_kernel():
        work = on(AMOUNTS, lambda: api.Sequential([api.layers.Dense(3)]), seed=1)
        return work.weights.values().trainable[0]

    expected = first_kernel()
    api.utils.set_random_seed(7)
    tf.random.set_seed(None)
    np.testing.assert_array_equal(first_kernel(), expected)
    np.testing.assert_array_equal(first_kernel(), expected)


def test_the_first_network_of_a_process_has_the_weights_of_any_later_one(tmp_path):
    (tmp_path / "shifty.py").write_text(
        "import random\n"
        "random.seed(3)\n"
        "def build():\n"
        "    import keras\n"
        "    return keras.Sequential([keras.Input([4]), keras.layers.Dense(3)])\n"
    )
    script = (
        "import tffrun\n"
        "from tffrun.modeling import loading, user_code\n"
        "for seed in 1, 1, 2:\n"
        "    with loading.building('shifty:build', seed):\n"
        "        print(user_code.load('shifty:build')().get_weights()[0].tolist())\n"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)

    first, again, other = output.splitlines()
    assert first == again != other


def test_a_function_is_found_in_the_working_folder(on, tmp_path, monkeypatch):
    (tmp_path / "my_network.py").write_text(
        "from tensorflow import keras\n"
        "def build(input_shape, outputs):\n"
        "    return keras.Sequential([keras.layers.Dense(outputs + input_shape[0])])\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [])
    target = on(AMOUNTS, "my_network:build").data.encoding.target
    assert target.classes == list(range(7))  # Whole labels may leave outputs unused.


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("vgg", "is not logreg, 2nn, cnn, resnet, lstm"),
        ("absent.keras", "no such file"),
        ("cnn", "needs images"),
        (lambda: 3, "must return a Keras model, not int"),
        (lambda a, b, c: 3, "must take no arguments"),
        (stack(keras.Input([5])), r"takes shape \(5,\).*\(4,\)"),
        (stack(head=layers.Dense(2)), r"gives shape \(2,\).*\(3,\)"),
        (stack(layers.GRU(1, stateful=True)), "without stateful=True"),
        (lambda: 1 / 0, r"ZeroDivisionError(.|\n)*test_networks.py, line"),
        (stack(layers.Conv2D(1, 3)), "cannot be built.*ndim"),
        (
            stack(layers.Dense(3), head=layers.Lambda(tf.stop_gradient)),
            "No trainable weight has a gradient",
        ),
        (
            stack(layers.Dense(3), layers.Dense(10**12)),
            "would take .* GB.* Use a smaller model",
        ),
    ],
)
def test_a_model_that_does_not_fit_is_refused(on, model, message):
    with pytest.raises(tffrun.Error, match=message):
        on(AMOUNTS, model)


@pytest.mark.parametrize(
    ("x", "model", "scaling", "form"),
    [
        (PIXELS, "2nn", "auto", "standard"),
        (PIXELS, "2nn", "raw", "raw"),
        (IDS.repeat(3, 1), "lstm", "standard", "raw"),
        (PIXELS, stack(), "auto", "raw"),
        (AMOUNTS, stack(), "auto", "raw"),
        (AMOUNTS, stack(adapted()), "standard", "standard"),
        (
            IDS,
            stack(keras.Input([1], dtype="int32"), layers.Embedding(12, 2)),
            "standard",
            "raw",
        ),
    ],
)
def test_only_a_built_in_model_is_scaled_unasked_and_ids_never(
    on, x, model, scaling, form
):
    (input_,) = on(x, model, scaling=scaling).data.encoding.inputs.values()

    assert input_.form == form


def test_raw_columns_on_very_different_scales_are_pointed_out(on, caplog):
    on(AMOUNTS, stack())
    assert "--scaling=standard" not in caplog.text

    on(AMOUNTS * [1, 1, 1e-4, 1], stack())
    assert "'x'[2] around 0.05" in caplog.text and "--scaling=standard" in caplog.text


@pytest.mark.parametrize(
    ("scaling", "scale"), [("raw", 1 / 255), ("standard", 255**-2)]
)
def test_the_scaling_can_be_chosen(on, scaling, scale):
    head = layers.Dense(1, kernel_initializer="ones")
    recipe = on(
        PIXELS,
        stack(layers.Rescaling(1 / 255), head=head),
        AMOUNTS[:, 0],
        scaling=scaling,
    )
    label = recipe.data.encoding.target.label_scale
    sums = (export.model_of(recipe.predictor)(PIXELS) - label.mean) / label.deviation
    np.testing.assert_allclose(sums[:, 0], PIXELS.sum((1, 2, 3)) * scale, rtol=1e-3)


@pytest.mark.parametrize(
    ("width", "activation", "gives"),
    [
        (1, None, Range.ANY),
        (1, tf.nn.sigmoid, Range.UNIT),
        (1, lambda x: 1 / (1 + tf.exp(-x)), Range.UNIT),
        (1, "hard_sigmoid", Range.UNIT),
        (1, "tanh", Range.LIMITED),
        (2, tf.nn.log_softmax, Range.ANY),
        (2, lambda x: tf.exp(tf.nn.log_softmax(x)), Range.PROBABILITIES),
        (2, "sigmoid", Range.UNIT),
    ],
)
def test_probabilities_are_told_from_logits_by_their_values(
    on, width, activation, gives
):
    head = layers.Dense(width, activation, kernel_initializer="zeros")
    predictor = on(AMOUNTS, stack(head=head), LABELS % 2).predictor
    assert predictor.objective().gives == gives
    np.testing.assert_allclose(export.model_of(predictor)(AMOUNTS), 0.5, atol=1e-6)


def test_logits_without_a_bias_or_in_training_alone_are_logits(on):
    class Softened(layers.Dense):
        def call(self, x, training=None):
            return super().call(x) if training else tf.nn.softmax(super().call(x))

    assert (
        on(AMOUNTS, stack(head=layers.Dense(3, use_bias=False)))
        .predictor.objective()
        .gives
        == Range.ANY
    )
    recipe = on(AMOUNTS, stack(head=Softened(3)))
    assert (
        recipe.training.objective.are_logits and not recipe.scoring.objective.are_logits
    )


@pytest.mark.parametrize("scaling", ["auto", "standard"])
def test_the_label_of_ones_own_model_is_standardised_only_on_request(on, scaling):
    work = on(AMOUNTS, stack(head=layers.Dense(1)), AMOUNTS[:, 0], scaling=scaling)

    assert (work.data.encoding.target.label_scale.deviation == 1) == (scaling == "auto")


def test_outputs_are_matched_with_label_columns_by_name(prepare, on_visits):
    class Two(keras.Model):
        def __init__(self):
            super().__init__()
            self.zero = layers.Dense(1, kernel_initializer="zeros")

        def call(self, x):
            return {"age": self.zero(x) + 1, "cost": self.zero(x) + 2}

    settings = {"label_columns": "cost,age", "ignore_columns": [], "scaling": "raw"}
    saved = export.model_of(prepare(**on_visits | settings | {"model": Two}).predictor)
    assert saved(
        {"ward": tf.constant(["a"]), "label": tf.constant(["b"])}
    ).numpy().tolist() == [[2, 1]]


@pytest.mark.parametrize("name", ["site", "wards"])
def test_an_input_does_not_get_a_column_of_another_name(prepare, on_visits, name):
    def build():
        inputs = [keras.Input([1], name="age"), keras.Input([2], name=name)]
        return keras.Model(inputs, layers.Dense(2)(tf.concat(inputs, 1)))

    with pytest.raises(tffrun.Error, match="--client_column"):
        prepare(**on_visits | {"model": build})


@pytest.mark.parametrize("name", ["start.keras", "start.h5", "saved_model"])
def test_training_starts_from_a_saved_model(on, tmp_path, name):
    own = stack(keras.Input([4]), adapted(), head=layers.Dense(3, "softmax"))()
    own.save(tmp_path / name)
    saved = export.model_of(on(AMOUNTS, tmp_path / name).predictor)
    np.testing.assert_allclose(saved(AMOUNTS), own(AMOUNTS), atol=1e-6)


def test_named_inputs_get_their_columns(prepare, on_visits, visits, caplog):
    visits = visits.assign(
        bed=range(200), note=[f"Note {n}" for n in range(200)], unused=1
    )
    visits.to_csv(on_visits["data"], index=False)

    def build():
        inputs = {
            "Age": keras.Input([1]),
            "bed": keras.Input([], dtype="int64"),
            "note": keras.Input([1], dtype="string"),
            "ward": keras.Input([1]),
        }
        parts = [
            inputs["Age"],
            layers.Embedding(200, 1)(inputs["bed"]),
            layers.TextVectorization(vocabulary=["7"], output_mode="count")(
                inputs["note"]
            ),
            layers.Embedding(3, 1)(inputs["ward"])[:, 0],
        ]
        return keras.Model(inputs, layers.Dense(2, "softmax")(tf.concat(parts, 1)))

    predictor = prepare(**on_visits | {"model": build, "eval_fraction": 0}).predictor
    given = {
        "Age": visits.age.to_numpy(),
        "bed": visits.bed.to_numpy(),
        "note": visits.note.to_numpy(object),
        "ward": pd.factorize(visits.ward, sort=True)[0] + 1,
    }
    raw = {name: visits[name].to_numpy() for name in ("age", "bed", "note", "ward")}
    expected = predictor.wired.network.model(given)
    np.testing.assert_allclose(export.model_of(predictor)(raw), expected, atol=1e-5)
    assert "Left out 'unused'" in caplog.text and "nearly unique" not in caplog.text


def test_privacy_is_refused_for_statistics_that_move_and_not_for_frozen_ones(on):
    private = {"dp_noise_multiplier": 1, "public_data": (AMOUNTS, LABELS)}
    on(AMOUNTS, stack(layers.BatchNormalization(trainable=False)), **private)
    with pytest.raises(tffrun.Error, match=r"moving_mean.*would not cover"):
        on(AMOUNTS, stack(layers.BatchNormalization()), **private)


def test_a_model_that_cannot_be_saved_is_known_of_before_training(on, caplog):
    class Opaque(layers.Dense):
        def get_config(self):
            raise NotImplementedError("Opaque has none")

    results.Results(on(AMOUNTS, stack(head=Opaque(3))))
    assert "model.keras cannot be written" in caplog.text
    assert "Opaque has none" in caplog.text


def test_a_model_that_would_load_as_another_is_not_written(on, caplog):
    @keras.utils.register_keras_serializable()
    class Forgetful(layers.Layer):
        def __init__(self, factor=1.0, **options):
            super().__init__(**options)
            self.factor = factor

        def call(self, x):
            return x * self.factor

        def get_config(self):
            return {}

    results.Results(on(AMOUNTS, stack(layers.Dense(2), Forgetful(5.0))))
    assert "would load as another model" in caplog.text
