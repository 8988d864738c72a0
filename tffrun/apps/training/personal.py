"""Computations in which each client trains or is scored on its own."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tffrun.apps.training.client_work import ClientWork, ModelFn


class Personal:
    """Each is built on first use. Its lists have an entry for each client."""

    def __init__(self, work: ClientWork) -> None:
        self._work = work
        values = work.weights.values()
        specs = tf.nest.map_structure(lambda w: tf.TensorSpec(w.shape, w.dtype), values)
        self._weights = tff.types.tensorflow_to_type(specs)
        self._dataset = tff.SequenceType(
            tff.types.tensorflow_to_type(work.data.encoding.batch_spec)
        )

    @functools.cached_property
    def train(self) -> tff.Computation:
        """From their weights, a rate and their datasets to weights and total sums."""
        fit = self._fit()

        @tff.federated_computation(
            _each(self._weights), _once(np.float32), _each(self._dataset)
        )
        def train(weights: Any, rate: Any, datasets: Any) -> Any:
            results = tff.federated_map(
                fit, (weights, tff.federated_broadcast(rate), datasets)
            )
            return results[0], tff.federated_sum(results[1])

        return train

    @functools.cached_property
    def evaluate_all(self) -> tff.Computation:
        """From their weights and datasets to the sums over all of them."""
        score = self._score(self._work.scoring_model_fn())
        return tff.federated_computation(
            lambda weights, datasets: tff.federated_sum(
                tff.federated_map(score, (weights, datasets))
            ),
            _each(self._weights),
            _each(self._dataset),
        )

    @functools.cached_property
    def score_own(self) -> tff.Computation:
        """From their weights and datasets to each one's sums."""
        score = self._brief
        return tff.federated_computation(
            lambda weights, datasets: tff.federated_map(score, (weights, datasets)),
            _each(self._weights),
            _each(self._dataset),
        )

    @functools.cached_property
    def score_shared(self) -> tff.Computation:
        """From one model's weights and their datasets to each one's sums."""
        score = self._brief

        @tff.federated_computation(_once(self._weights), _each(self._dataset))
        def score_shared(weights: Any, datasets: Any) -> Any:
            return tff.federated_map(
                score, (tff.federated_broadcast(weights), datasets)
            )

        return score_shared

    @functools.cached_property
    def score_tuned(self) -> tff.Computation:
        """The same after training at a rate. The new weights stay at the clients."""
        fit, score, datasets = self._fit(), self._brief, _each(self._dataset)

        @tff.federated_computation(
            _once(self._weights), _once(np.float32), datasets, datasets
        )
        def score_tuned(weights: Any, rate: Any, training: Any, held_out: Any) -> Any:
            start = tff.federated_broadcast(weights), tff.federated_broadcast(rate)
            tuned = tff.federated_map(fit, (*start, training))[0]
            return tff.federated_map(score, (tuned, held_out))

        return score_tuned

    @functools.cached_property
    def _brief(self) -> tff.Computation:
        return self._score(self._work.scoring_model_fn(is_full=False))

    def _score(self, model_fn: ModelFn) -> tff.Computation:
        @tff.tensorflow.computation(self._weights, self._dataset)
        def score(weights: Any, dataset: tf.data.Dataset) -> Any:
            model = model_fn()

            def step(count: tf.Tensor, batch: Any) -> tf.Tensor:
                model.run(batch)
                return count + 1

            @tf.function(autograph=False)
            def measure(weights: Any, dataset: tf.data.Dataset) -> Any:
                weights.assign_weights_to(model)
                dataset.reduce(0, step)
                return model.report_local_unfinalized_metrics()

            return measure(weights, dataset)

        return score

    def _fit(self) -> tff.Computation:
        optimizer, model_fn = self._work.optimizer, self._work.training_model_fn()

        @tff.tensorflow.computation(self._weights, np.float32, self._dataset)
        def fit(weights: Any, rate: tf.Tensor, dataset: tf.data.Dataset) -> Any:
            model = model_fn()
            variables = tuple(model.trainable_variables)

            def step(state: Any, batch: Any) -> Any:
                *_, gradients = model.run(batch)
                state, values = optimizer.next(state, variables, tuple(gradients))
                tf.nest.map_structure(
                    lambda v, value: v.assign(value), variables, values
                )
                return state

            @tf.function(autograph=False)
            def learn(weights: Any, rate: tf.Tensor, dataset: tf.data.Dataset) -> Any:
                weights.assign_weights_to(model)
                state = optimizer.initialize(
                    tuple(tf.TensorSpec(v.shape, v.dtype) for v in variables)
                )
                hparams = optimizer.get_hparams(state) | {"learning_rate": rate}
                dataset.reduce(optimizer.set_hparams(state, hparams), step)
                learned = tff.learning.models.ModelWeights.from_model(model)
                learned = tf.nest.map_structure(tf.identity, learned)
                return learned, model.report_local_unfinalized_metrics()

            return learn(weights, rate, dataset)

        return fit


def _each(member: Any) -> tff.FederatedType:
    return tff.FederatedType(member, tff.CLIENTS)


def _once(member: Any) -> tff.FederatedType:
    return tff.FederatedType(member, tff.SERVER)
