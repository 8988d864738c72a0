"""The user's own loss and metrics, which Keras computes as it does in `fit`.

They are those that the model was compiled with, or objects that were given beside it.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun import errors
from tffrun.modeling import detached, metric_names, networks, user_code
from tffrun.modeling.networks import Network
from tffrun.modeling.options import COMPILED, ModelOptions


@dataclasses.dataclass(frozen=True)
class Compiled:
    """A given loss or metric belongs to an empty model that is compiled with it.

    Attributes:
        loss_owner: The model whose loss is trained, unless that is one of tffrun's.
        metric_owners: The models whose compiled metrics each batch is added to.
    """

    network: Network
    loss_owner: Network | None = None
    metric_owners: Sequence[Network] = ()

    @classmethod
    def of(cls, network: Network, options: ModelOptions, has_label: bool) -> "Compiled":
        owner = _loss_owner(network, options, has_label)
        owners = [network] if owner else []
        if given := [each for each in options.metrics if not isinstance(each, str)]:
            owners.append(_compiled_with(network, metrics=given))
        return cls(network, owner, owners)

    def without_given_metrics(self) -> "Compiled":
        owners = [owner for owner in self.metric_owners if owner is self.network]
        return dataclasses.replace(self, metric_owners=owners)

    @property
    def loss_name(self) -> str:
        """That of its loss, such as `mean_squared_error`, if it has just one."""
        loss = self._single_loss
        name = getattr(getattr(loss, "fn", loss), "__name__", type(loss).__name__)
        return name if loss else ""

    @property
    def is_all_in_layers(self) -> bool:
        """Whether the model computes its loss without a compiled one, as a VAE does."""
        return bool(self.loss_owner and not _loss_of(self.loss_owner))

    def loss_setting(self, name: str) -> Any:
        """Returns an argument of its one loss, such as `ignore_class`."""
        with contextlib.suppress(AttributeError, NotImplementedError):
            return self._single_loss.get_config().get(name)
        return None

    def loss(self, x: Any, y: Any, outputs: Any, weights: Any, training: bool) -> Any:
        assert self.loss_owner
        try:
            loss = self.loss_owner.loss(x, y, outputs, weights, training)
        except TypeError:  # Keras 2 gives a function whole numbers as they are.
            y = tf.nest.map_structure(lambda each: tf.cast(each, tf.float32), y)
            loss = self.loss_owner.loss(x, y, outputs, weights, training)
        # The network's own loss has its layers' penalties in it already.
        terms = [loss]
        if self.loss_owner is not self.network:
            terms += self.network.model.losses
        # A loss without a reduction counts with its sum, as it does in a gradient.
        return tf.add_n([tf.reduce_sum(tf.cast(each, tf.float32)) for each in terms])

    def update_metrics(self, y: Any, outputs: Any, weights: Any) -> None:
        for owner in self.metric_owners:
            owner.update_metrics(y, outputs, weights)

    def metrics_in(self, traced: Any) -> "OwnMetrics":
        """Returns the metrics that a traced step adds to, such as each head's loss."""
        weights = map(detached.key, self.network.non_trainable)
        used = set(map(id, traced.captured_inputs)).difference(weights)
        owners = [self.network, *self.metric_owners, self.loss_owner or self.network]
        found = {
            id(metric): (owner, metric)
            for owner in owners
            for metric in owner.model.metrics
            if metric.name != "loss"
            and used.intersection(map(detached.key, metric.variables))
        }
        return OwnMetrics(
            [metric for _, metric in found.values()],
            [v for owner, m in found.values() for v in owner.variables(m.variables)],
            dir(self.network.keras.metrics),
        )

    @property
    def _single_loss(self) -> Any:
        losses = _loss_of(self.loss_owner) if self.loss_owner else []
        if len(losses) != 1:
            return None
        if not isinstance(losses[0], str):
            return losses[0]
        with contextlib.suppress(ValueError):
            return self.network.keras.losses.get(losses[0])
        return None


@dataclasses.dataclass(frozen=True)
class OwnMetrics:
    """Keras's metrics keep sums in `variables`, so the clients' can be added up."""

    metrics: Sequence[Any] = ()
    variables: Sequence[tf.Variable] = ()
    classes: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        return list(self.results([tf.zeros_like(each) for each in self.variables]))

    def results(self, totals: Sequence[Any]) -> dict[str, float]:
        """A metric with a value for each class gives their mean."""
        for variable, total in zip(self.variables, totals, strict=True):
            variable.assign(tf.cast(total, variable.dtype))
        values: dict[str, Any] = {}
        for metric in self.metrics:
            result = metric.result()
            values |= result if isinstance(result, dict) else {metric.name: result}
            metric.reset_state()
        names = metric_names.unnumbered(values, self.classes)
        means = (float(np.mean(value)) for value in values.values())
        return dict(zip(names, means, strict=True))


def _loss_owner(
    network: Network, options: ModelOptions, has_label: bool
) -> Network | None:
    loss = options.loss
    if isinstance(loss, user_code.Given):
        return _compiled_with(network, loss=loss.value)
    if user_code.is_function(loss):
        return _compiled_with(network, loss=user_code.load(loss))
    if not (options.as_in_fit and loss in (None, COMPILED)):
        return None
    if type(network.model).compute_loss is not network.keras.Model.compute_loss:
        return network
    # Without a label, what the layers add may be all of the loss.
    if network.is_compiled and (_loss_of(network) or not has_label):
        return network
    if loss == COMPILED:
        raise errors.Error(
            f"--loss={COMPILED} needs a model that was compiled with one."
        )
    return None


def _loss_of(network: Network) -> list[Any]:
    return list(filter(None, tf.nest.flatten(getattr(network.model, "loss", None))))


def _compiled_with(network: Network, **parts: Any) -> Network:
    versions = filter(None, map(networks.version_of, tf.nest.flatten(parts)))
    model = networks.keras_api(next(versions, network.version)).Model()
    model.output_names = getattr(network.model, "output_names", None)
    model.compile("sgd", **parts)
    return networks.of(model)
