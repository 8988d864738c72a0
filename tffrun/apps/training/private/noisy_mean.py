"""The aggregator of DP-FedAvg, from McMahan et al. (2018).

TFF's own draws its noise from TensorFlow's generator, which `tf.random.set_seed` fixes.
This one is handed noise from the system's randomness, as its state.
"""

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tffrun.privacy import randomness


class NoisyMean(tff.aggregators.UnweightedAggregationFactory):
    """Clips each update, adds noise to their sum, and divides that by `expected`."""

    def __init__(self, clip: float, noise_multiplier: float, expected: int) -> None:
        self._clip, self._expected = clip, expected
        self._deviation = clip * noise_multiplier

    def create(self, value_type: Any) -> tff.templates.AggregationProcess:
        specs = tff.types.type_to_tf_tensor_specs(value_type)

        @tff.tensorflow.computation
        def no_noise() -> Any:
            """A round that was given none fails, as its mean is NaN."""
            return tf.nest.map_structure(
                lambda spec: tf.fill(spec.shape, tf.constant(np.nan, spec.dtype)), specs
            )

        @tff.tensorflow.computation(value_type)
        def clipped(update: Any) -> Any:
            leaves = tf.nest.flatten(update)
            norm = tf.linalg.global_norm([tf.cast(leaf, tf.float64) for leaf in leaves])
            factor = self._clip / tf.maximum(norm, self._clip)
            return tf.nest.map_structure(
                lambda leaf: tf.where(
                    tf.math.is_finite(norm),
                    leaf * tf.cast(factor, leaf.dtype),
                    tf.zeros_like(leaf),
                ),
                update,
            )

        @tff.tensorflow.computation(value_type, value_type)
        def mean(total: Any, noise: Any) -> Any:
            return tf.nest.map_structure(
                lambda a, b: (a + self._deviation * b) / self._expected, total, noise
            )

        initialize = tff.federated_computation(
            lambda: tff.federated_eval(no_noise, tff.SERVER)
        )

        @tff.federated_computation(
            initialize.type_signature.result, tff.FederatedType(value_type, tff.CLIENTS)
        )
        def next_round(noise: Any, updates: Any) -> Any:
            total = tff.federated_sum(tff.federated_map(clipped, updates))
            result = tff.federated_map(mean, (total, noise))
            nothing = tff.federated_value((), tff.SERVER)
            return tff.templates.MeasuredProcessOutput(noise, result, nothing)

        return tff.templates.AggregationProcess(initialize, next_round)


def noise_like(weights: Any) -> Any:
    """Returns a state for one round."""
    return tf.nest.map_structure(
        lambda leaf: randomness.normal(*leaf.shape).astype(leaf.dtype), weights
    )
