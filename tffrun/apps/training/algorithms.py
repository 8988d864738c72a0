"""The learning process that the settings describe, from TFF's own builders."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tffrun.apps.training.settings import Settings


def build(
    model_fn: Callable[[], tff.learning.models.VariableModel], settings: Settings
) -> tff.learning.templates.LearningProcess:
    algorithms = tff.learning.algorithms
    shared = {
        "server_optimizer_fn": _server_optimizer(settings),
        "model_aggregator": _aggregator(settings),
    }
    if settings.algorithm == "fedsgd":
        return algorithms.build_fed_sgd(model_fn, **shared)
    if settings.proximal_strength:
        client_optimizer = _ProximalSgd(settings.client_lr, settings.proximal_strength)
    else:
        client_optimizer = tff.learning.optimizers.build_sgdm(settings.client_lr)
    return algorithms.build_weighted_fed_avg(model_fn, client_optimizer, **shared)


class _ProximalSgd(tff.learning.optimizers.Optimizer):
    """FedProx's client step. Its state is how far the weights have drifted.

    `build_weighted_fed_prox` in TFF 0.87 has the sign of the proximal term reversed,
    and so pushes clients away from the server's weights.
    """

    def __init__(self, learning_rate: float, strength: float) -> None:
        self._learning_rate = learning_rate
        self._strength = strength

    def initialize(self, specs: Any) -> Any:
        return tf.nest.map_structure(lambda s: tf.zeros(s.shape, s.dtype), specs)

    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        def step(drift: tf.Tensor, gradient: Any) -> tf.Tensor:
            pull = self._strength * drift
            return self._learning_rate * (pull if gradient is None else pull + gradient)

        steps = tf.nest.map_structure(step, state, gradients)
        return tf.nest.map_structure(tf.subtract, (state, weights), (steps, steps))


def _server_optimizer(settings: Settings) -> tff.learning.optimizers.Optimizer:
    optimizers = tff.learning.optimizers
    if settings.server_optimizer == "adam":
        # Yogi's default. With Adam's own, the tiniest updates become full steps.
        return optimizers.build_adam(settings.server_lr, epsilon=1e-3)
    if settings.server_optimizer == "yogi":
        return optimizers.build_yogi(settings.server_lr)
    return optimizers.build_sgdm(settings.server_lr, settings.server_momentum or None)


def _aggregator(settings: Settings) -> tff.aggregators.WeightedAggregationFactory:
    if settings.dp_noise_multiplier:
        private = tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(
            settings.dp_noise_multiplier, settings.clients_per_round, settings.dp_clip
        )
        return tff.aggregators.as_weighted_aggregator(private)
    if settings.compression:
        return tff.learning.compression_aggregator(zeroing=False, clipping=False)
    return tff.aggregators.MeanFactory()
