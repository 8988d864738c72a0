"""The learning process that the settings describe, from TFF's own builders."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tffrun import errors
from tffrun.apps.training.private.noisy_mean import NoisyMean
from tffrun.apps.training.settings import Settings
from tffrun.modeling import user_code

Optimizer: TypeAlias = tff.learning.optimizers.Optimizer

# Reddi et al.'s adaptivity. With Adam's own, the tiniest updates become full steps.
_TAU = 1e-3


def build(
    model_fn: Callable[[], tff.learning.models.VariableModel],
    on_clients: Optimizer,
    settings: Settings,
) -> tff.learning.templates.LearningProcess:
    algorithms, server = tff.learning.algorithms, server_optimizer(settings)
    updates = aggregator(settings)
    if settings.algorithm == "fedsgd":
        return algorithms.build_fed_sgd(model_fn, server, model_aggregator=updates)
    if settings.algorithm == "mime_lite":
        return algorithms.build_weighted_mime_lite(
            model_fn,
            on_clients,
            server,
            model_aggregator=updates,
            full_gradient_aggregator=aggregator(settings),
        )
    return algorithms.build_weighted_fed_avg(
        model_fn, on_clients, server, model_aggregator=updates
    )


def with_client_rate(state: Any, rate: float, settings: Settings) -> Any:
    """A state whose next round has that learning rate on the clients."""
    change = {"learning_rate": np.float32(rate)}
    if settings.algorithm == "mime_lite":
        optimizer, *rest = state.client_work
        return state._replace(client_work=(optimizer | change, *rest))
    return state._replace(client_work=state.client_work | change)


def clip_and_decay(
    gradients: list[tf.Tensor],
    weights: Sequence[tf.Variable],
    clip_norm: float | None,
    weight_decay: float,
) -> list[tf.Tensor]:
    if clip_norm:
        gradients, _ = tf.clip_by_global_norm(gradients, clip_norm)
    if weight_decay:
        pairs = zip(gradients, weights, strict=True)
        gradients = [gradient + weight_decay * weight for gradient, weight in pairs]
    return gradients


def client_optimizer(settings: Settings, constrain: Callable[[Any], Any]) -> Optimizer:
    optimizers = tff.learning.optimizers
    if settings.client_optimizer == "adam":
        inner = optimizers.build_adam(settings.client_lr)
    else:
        inner = optimizers.build_sgdm(
            settings.client_lr, settings.client_momentum or None
        )
    if settings.algorithm == "fedprox" and settings.proximal_strength:
        return _Proximal(_Constrained(inner, constrain), settings.proximal_strength)
    return _Constrained(inner, constrain)


class _Constrained(Optimizer):
    """Another optimiser, after whose step the weights meet their constraints."""

    def __init__(self, inner: Optimizer, constrain: Callable[[Any], Any]) -> None:
        self._inner, self._constrain = inner, constrain

    def initialize(self, specs: Any) -> Any:
        return self._inner.initialize(specs)

    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        state, weights = self._inner.next(state, weights, gradients)
        return state, self._constrain(weights)

    def get_hparams(self, state: Any) -> Any:
        return self._inner.get_hparams(state)

    def set_hparams(self, state: Any, hparams: Any) -> Any:
        return self._inner.set_hparams(state, hparams)


class _Proximal(Optimizer):
    """FedProx's client step. Its state also has how far the weights have drifted.

    `build_weighted_fed_prox` in TFF 0.87 has the sign of the proximal term reversed,
    and so pushes clients away from the server's weights.
    """

    def __init__(self, inner: Optimizer, strength: float) -> None:
        self._inner, self._strength = inner, strength

    def initialize(self, specs: Any) -> Any:
        drift = tf.nest.map_structure(lambda s: tf.zeros(s.shape, s.dtype), specs)
        return self._inner.initialize(specs), drift

    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        inner, drift = state
        pulled = tf.nest.map_structure(
            lambda g, d: g + self._strength * d, gradients, drift
        )
        inner, moved = self._inner.next(inner, weights, pulled)
        drift = tf.nest.map_structure(
            lambda d, new, old: d + (new - old), drift, moved, weights
        )
        return (inner, drift), moved

    def get_hparams(self, state: Any) -> Any:
        return self._inner.get_hparams(state[0])

    def set_hparams(self, state: Any, hparams: Any) -> Any:
        return self._inner.set_hparams(state[0], hparams), state[1]


def server_optimizer(settings: Settings) -> Optimizer:
    optimizers = tff.learning.optimizers
    if settings.server_optimizer == "adam":
        return optimizers.build_adam(settings.server_lr, epsilon=_TAU)
    if settings.server_optimizer == "yogi":
        return optimizers.build_yogi(settings.server_lr, epsilon=_TAU)
    if settings.server_optimizer == "adagrad":  # Its epsilon is under the root.
        return optimizers.build_adagrad(settings.server_lr, 0.0, _TAU**2)
    return optimizers.build_sgdm(settings.server_lr, settings.server_momentum or None)


def aggregator(settings: Settings) -> tff.aggregators.WeightedAggregationFactory:
    robust = settings.robust
    if settings.aggregator:
        return _own_aggregator(settings.aggregator)
    if settings.samples_in_secret:
        clip, noise = settings.dp_clip, settings.dp_noise_multiplier
        assert clip and noise and settings.clients_per_round
        private = NoisyMean(clip, noise, settings.clients_per_round)
        return tff.aggregators.as_weighted_aggregator(private)
    if settings.compression:
        return tff.learning.compression_aggregator(zeroing=robust, clipping=robust)
    return tff.learning.robust_aggregator(zeroing=robust, clipping=robust)


def _own_aggregator(given: Any) -> tff.aggregators.WeightedAggregationFactory:
    where = f"--aggregator={user_code.describe(given)}"
    with user_code.explained(f"{where} cannot be built"):
        is_object = isinstance(given, user_code.Given)
        factory = given.value if is_object else user_code.load(given)()
    if isinstance(factory, tff.aggregators.UnweightedAggregationFactory):
        return tff.aggregators.as_weighted_aggregator(factory)
    if not isinstance(factory, tff.aggregators.WeightedAggregationFactory):
        raise errors.Error(
            f"{where} must give one of TFF's aggregation factories, not "
            f"{type(factory).__name__}."
        )
    return factory
