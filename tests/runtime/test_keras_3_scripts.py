"""`from_keras_model` with Keras 3, against the same script with Keras 2."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
import tf_keras

import tffrun
from tests import models

algorithms, sgd = tff.learning.algorithms, tff.learning.optimizers.build_sgdm


def network(api):
    layers = api.layers
    hidden = [layers.GRU(4), layers.Dense(4, "tanh", kernel_regularizer="l2")]
    return api.Sequential([api.Input((6, 6)), *hidden, layers.Dense(3)])


def model_fn(api):
    return lambda: tff.learning.models.from_keras_model(
        network(api),
        api.losses.SparseCategoricalCrossentropy(from_logits=True),
        models.BATCH,
        metrics=[
            api.metrics.SparseCategoricalAccuracy(),
            api.metrics.SparseTopKCategoricalAccuracy(2, name="top_2"),
        ],
    )


@pytest.mark.parametrize("engine", ["tensorflow", "compiled"])
def test_keras_3_trains_and_evaluates_as_keras_2_does_on_stock_tff(
    addresses, stock, engine
):
    first = tff.learning.models.ModelWeights.from_model(network(keras))
    first = first.convert_variables_to_arrays()

    def script(api):
        process = algorithms.build_weighted_fed_avg(model_fn(api), sgd(0.1))
        state = process.set_model_weights(process.initialize(), first)
        state, metrics = process.next(state, models.clients())
        process.get_model_weights(state).assign_weights_to(trained := network(api))
        weights = trained.get_weights()
        scoring = algorithms.build_fed_eval(model_fn(api))
        start = scoring.initialize()._replace(
            global_model_weights=process.get_model_weights(state)
        )
        scores = scoring.next(start, models.clients()).metrics["client_work"]
        return weights, metrics["client_work"], scores

    with tffrun.connect(addresses, engine=engine):
        found = script(keras)

    models.assert_close(found, stock(script, tf_keras))


@pytest.mark.usefixtures("cluster")
def test_seeded_dropout_moves_on_between_rounds():
    data = tf.data.Dataset.from_tensors((tf.ones([1, 100]), tf.ones([1, 1])))

    def dropping():
        line = keras.layers.Dense(1, kernel_initializer="zeros")
        parts = [keras.Input([100]), keras.layers.Dropout(0.5, seed=1), line]
        return tff.learning.models.from_keras_model(
            keras.Sequential(parts),
            keras.losses.MeanSquaredError(),
            data.element_spec,
            metrics=[keras.metrics.R2Score],  # Its variables wait for the first batch.
        )

    process = algorithms.build_weighted_fed_avg(dropping, sgd(1e-4))
    state = process.initialize()
    once, many = (models.train(process, state, [data], n)[0][0] for n in (1, 25))

    assert 20 < np.count_nonzero(once) < 80
    assert np.count_nonzero(many) == 100


def test_what_needs_keras_2_says_so():
    with pytest.raises(tffrun.Error, match="Keras 2 model with a Keras 3 loss"):
        tff.learning.models.from_keras_model(
            network(tf_keras), keras.losses.MeanSquaredError(), models.BATCH
        )
    for given in network(keras), lambda: network(keras):
        with pytest.raises(tffrun.Error, match=r"Use tff.*from_keras_model"):
            tff.learning.models.functional_model_from_keras(
                given, models.loss(), models.BATCH
            )
