"""After an edit to the user's code, a run is refused. After none, it goes on."""

import itertools
import json
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
import tf_keras

import tffrun
from tffrun.modeling import digests

X = np.random.default_rng(0).normal(size=(20, 3)).astype("f4")
DATA = X, X.sum(1)


def network(squash=tf.nn.relu, rate=0.1, power=2.0, first="glorot_uniform", limit=None):
    class Network(keras.Model):
        def __init__(self):
            super().__init__()
            self.a, self.b = (
                keras.layers.Dense(
                    3, kernel_initializer=first, kernel_constraint=limit
                ),
                keras.layers.Dense(1),
            )

        def call(self, x, training=False):
            x = squash(self.a(x))
            return self.b(tf.nn.dropout(x, rate) if training else x)

    def build():
        (model := Network()).compile(loss=lambda y, p: tf.abs(y - p) ** power)
        return model

    return build


def algorithm(rate=0.1):
    sgd = tff.learning.optimizers.build_sgdm(rate)
    return lambda model_fn: tff.learning.algorithms.build_weighted_fed_avg(
        model_fn, sgd
    )


@pytest.fixture
def train(cluster, tmp_path):
    return lambda **settings: tffrun.train(
        cluster, data=DATA, out=tmp_path, **{"rounds": 1} | settings
    )


def test_each_edit_to_a_model_is_noticed(train):
    train(model=network())

    for edit, message in [
        ({"squash": tf.sin}, "content of --model has changed"),
        ({"rate": 0.2}, "computes something else in training"),
        ({"power": 1.0}, "computes something else in training"),
        ({"limit": "non_neg"}, "computes something else in training"),
        ({"first": "he_normal"}, "starts from other weights"),
    ]:
        with pytest.raises(tffrun.Error, match=message):
            train(model=network(**edit))
    assert len(train(model=network(), rounds=2, metrics=["r2"]).history) == 2


def test_an_edit_to_an_algorithm_or_an_aggregator_is_noticed(train, tmp_path):
    def clipping(norm):
        return tff.aggregators.clipping_factory(norm, tff.aggregators.MeanFactory())

    train(algorithm=algorithm())
    with pytest.raises(tffrun.Error, match="--algorithm or --aggregator computes"):
        train(algorithm=algorithm(0.2))
    assert len(train(algorithm=algorithm(), rounds=2, metrics=["r2"]).history) == 2

    settings = {"data": DATA, "rounds": 1, "out": tmp_path / "other"}
    tffrun.train(**settings, aggregator=clipping(1.0))
    with pytest.raises(tffrun.Error, match="--algorithm or --aggregator computes"):
        tffrun.train(**settings, aggregator=clipping(2.0))


def test_a_function_whose_weights_never_repeat_goes_on(train):
    calls = itertools.count()

    def build():
        return network(first=keras.initializers.Constant(next(calls) / 10))()

    train(model=build)

    assert len(train(model=build, rounds=2).history) == 2


def test_other_versions_of_the_libraries_go_on_with_a_warning(
    train, monkeypatch, caplog
):
    train(model=network())
    monkeypatch.setattr(digests, "versions", lambda: "keras 9")
    monkeypatch.setattr(digests, "of_trace", lambda *_: "other ops")

    assert len(train(model=network(), rounds=2).history) == 2
    assert "may be due to keras 9" in caplog.text


def test_edited_code_is_kept_apart_in_a_comparison_and_seeds_are_not(cluster, tmp_path):
    for seed, rate in [(1, 0.1), (2, 0.1), (3, 0.2)]:
        settings = {"model": network(rate=rate), "algorithm": algorithm(), "seed": seed}
        tffrun.train(data=DATA, rounds=1, out=tmp_path / str(seed), **settings)

    assert [row["runs"] for row in tffrun.compare(tmp_path).rows] == [2, 1]


def intricate(api):
    layers, words = api.layers, api.Input([1], dtype="string", name="word")
    ids = layers.TextVectorization(vocabulary=["a", "b"], output_sequence_length=3)(
        words
    )
    x = layers.Embedding(4, 4)(ids)
    x = layers.Add()([x, layers.MultiHeadAttention(1, 2, dropout=0.1)(x, x)])
    x = layers.BatchNormalization()(
        layers.Bidirectional(layers.LSTM(2, dropout=0.1))(x)
    )
    model = api.Model(words, [layers.Dense(1)(x), layers.Dense(1, "sigmoid")(x)])
    model.compile(
        loss=["mse", "binary_crossentropy"], metrics=[["mae"], [api.metrics.AUC()]]
    )
    return model


def digests_of(api):
    from tests import trainer
    from tffrun.apps.training import preparing

    data = {"word": np.array(["a b", "b"] * 10), "y": np.arange(20) % 2}
    settings = {"data": data, "model": lambda: intricate(api), "algorithm": algorithm()}
    return preparing.prepare(*trainer.surveyed(**settings))[1].digests


def test_the_digests_are_the_same_in_a_new_process():
    script = (
        "import json, tffrun, tests.runs.test_changed_code as t;"
        "print(json.dumps([t.digests_of(t.keras), t.digests_of(t.tf_keras)]))"
    )
    intricate(keras), intricate(tf_keras)  # Their layers' names are now taken.

    theirs = json.loads(subprocess.check_output([sys.executable, "-c", script]))

    for ours, other in zip(map(digests_of, (keras, tf_keras)), theirs, strict=True):
        assert ours.pop("first_weights") and other.pop("first_weights")
        assert ours == other
