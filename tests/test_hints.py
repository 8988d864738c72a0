"""Code for an older TFF fails on the real 0.87, and is told what to write."""

import functools
import re
import runpy

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tffrun.commands import hints, old_names


def model():
    layers = [tf.keras.Input([2]), tf.keras.layers.Dense(1)]
    spec = tf.TensorSpec([None, 2]), tf.TensorSpec([None, 1])
    loss = tf.keras.losses.MeanSquaredError()
    return tff.learning.models.from_keras_model(tf.keras.Sequential(layers), loss, spec)


NAMES = {
    "np": np,
    "tf": tf,
    "tff": tff,
    "model": model,
    "algorithms": tff.learning.algorithms,
    "fed_avg": functools.partial(tff.learning.algorithms.build_weighted_fed_avg, model),
    "sgdm": tff.learning.optimizers.build_sgdm(0.1),
    "SGD": tf.keras.optimizers.SGD,
}


@pytest.fixture
def hint_for(tmp_path_factory):
    def hint_for(source):
        script = tmp_path_factory.mktemp("script") / "script.py"
        script.write_text(f"{source}\n")
        with pytest.raises(Exception) as failure:
            runpy.run_path(str(script), NAMES)
        return hints.for_error(failure.value)

    return hint_for


def test_every_suggested_name_exists():
    advice = " ".join([*old_names.SUCCESSORS.values(), *hints.HABITS])
    names = set(re.findall(r"\b(?:tff|tf|np)(?:\.\w+)+", advice))
    assert "tff.learning.models.from_keras_model" in names
    for name in names:
        package, *parts = name.split(".")
        functools.reduce(getattr, parts, NAMES[package])


def test_every_old_name_fails_and_gets_its_own_line(hint_for):
    for old, new in old_names.SUCCESSORS.items():
        assert hint_for(f"tff.{old}") == f"tff.{old} is from an older TFF. Use {new}."


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("tff.learning.from_keras_model", "tff.learning.models.from_keras_model"),
        ("tff.learning.build_federated_averaging_process", "build_weighted_fed_avg"),
        ("tff.learning.framework.ModelWeights.from_model", "models.ModelWeights."),
        ("tff.learning.framework.EnhancedModel", "tff.learning.templates and"),
        ("import tensorflow_federated as f; f.type_at_server", "tff.SERVER"),
        ("from tensorflow_federated import tf_computation", "tensorflow.computation"),
        ("from tensorflow_federated import learning; learning.Model", "VariableModel"),
        ("from tensorflow_federated.python.learning import Model", "VariableModel"),
        (
            "from tensorflow_federated.python.learning.framework import ServerState",
            "LearningAlgorithmState",
        ),
        (
            "@tf.function\ndef f():\n    return tff.utils.update_state()\nf()",
            "tff.structure.update_struct",
        ),
        ("fed_avg(lambda: SGD(0.1))", "build_sgdm(0.1)"),
        ("fed_avg(SGD(0.1))", "build_sgdm(0.1)"),
        ("fed_avg(SGD)", "build_sgdm(0.1)"),
        (
            "from tensorflow_federated import learning as l\n"
            "weights = l.models.weights_type_from_model(model)\n"
            "l.templates.build_apply_optimizer_finalizer(lambda: SGD(1), weights)",
            "build_sgdm(0.1)",
        ),
        ("algorithms.build_weighted_fed_prox(model, 1., lambda: SGD(1))", "sgdm(0.1)"),
        ("algorithms.build_weighted_mime_lite(model, lambda: SGD(1))", "sgdm(0.1)"),
        (
            "algorithms.build_weighted_fed_avg_with_optimizer_schedule("
            "model, lambda _: 0.1, SGD)",
            "build_sgdm(rate)",
        ),
        ("fed_avg(sgdm, use_experimental_simulation_loop=True)", "DATASET_ITERATOR"),
        ("fed_avg(sgdm, model_update_aggregation_factory=1)", "model_aggregator"),
        ("tff.TensorType(tf.string)", "np.str_"),
        ("tff.FederatedType(tf.float32, tff.CLIENTS)", "np.float32"),
        ("tff.SequenceType({'x': tf.TensorSpec([2])})", "specs with tff.types.tens"),
        ("tff.TensorType(np.int32, 3)", "as a list"),
        ("tff.TensorType(np.int32).is_tensor()", "isinstance"),
        ("tff.federated_computation(lambda x: x + x, np.int32)", "federated_map"),
        (
            "tff.learning.templates.LearningAlgorithmState(*range(5)).model",
            "global_model_weights",
        ),
        ("tff.learning.models.from_keras_model(1, dummy_batch=2)", "input_spec"),
        ("tff.program.MemoryReleaseManager().release(1, np.int32, 2)", "no type"),
    ],
)
def test_old_code_is_told_what_to_write(hint_for, source, advice):
    assert advice in hint_for(source)


@pytest.mark.parametrize(
    "source",
    [
        "tff.learning.from_kerass_model",
        "tff.aggregators.from_keras_model",
        "np.tf_computation",
        "from os import utils",
        "import tensorflow.learning",
        "optimizer = lambda: 1; optimizer.initialize()",
        "fed_avg(0.1)",
        "tff.TensorType('no dtype')",
        "tff.to_type(object())",
        "shape = tuple(3)",
        "class Value: ...\nValue() + Value()",
        "raise ValueError(\"module 'tensorflow_federated' has no attribute 'utils'\")",
        "class Odd(TypeError):\n    __str__ = None\nraise Odd",
    ],
)
def test_other_errors_get_no_hint(hint_for, source):
    assert hint_for(source) is None
