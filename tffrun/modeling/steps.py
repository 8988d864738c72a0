"""A client's step on one batch, as a model that TFF's algorithms take."""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tffrun.modeling import detached
from tffrun.modeling.detached import Detached
from tffrun.modeling.encoding import Encoding
from tffrun.modeling.metrics import Metrics
from tffrun.modeling.wiring import Wired

STATISTICS = "statistics"
RECORDS = "num_examples"

# At the default rate of 0.05, a linear model's SGD diverges from 20 up.
_STEEPEST = 10.0


def trace(
    wired: Wired,
    encoding: Encoding,
    metrics: Metrics,
    adjust: Callable[[list[tf.Tensor], Sequence[tf.Variable]], list[tf.Tensor]] | None,
    is_damped: bool = False,
) -> Detached:
    """Traces a function from an encoded batch to its loss, sums and gradients.

    It is traced here because in a graph of TFF's, Keras would act as in TensorFlow 1.

    Args:
        adjust: What is done to the gradients. Without it, the step only evaluates.
        is_damped: Whether the gradients are first scaled by `_damping`.
    """
    network, training = wired.network, adjust is not None

    def measure(batch: Any) -> tuple[tf.Tensor, Any]:
        output = wired(wired.inputs(encoding, batch["x"]), training)
        weights = batch.get("weight") if training else None
        loss, sums = metrics.measure(batch["y"], output, network.losses, weights)
        return loss, sums | {RECORDS: tf.cast(tf.shape(batch["y"])[0], tf.int64)}

    def step(batch: Any) -> tuple[tf.Tensor, Any, list[tf.Tensor]]:
        if adjust is None:
            return *measure(batch), []
        with tf.GradientTape() as tape:
            loss, sums = measure(batch)
        weights = network.trainable_variables
        gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
        gradients = list(map(tf.convert_to_tensor, gradients))
        if is_damped:
            share = _damping(tf.nest.flatten(wired.inputs(encoding, batch["x"])))
            gradients = [share * gradient for gradient in gradients]
        return loss, sums, adjust(gradients, weights)

    return Detached.of(network, step, encoding.batch_spec)


def _damping(inputs: list[tf.Tensor]) -> tf.Tensor:
    """Returns the share of a step that a squared error can take on these inputs.

    The error curves with the inputs' mean square along their main direction, which is
    large if many columns move together or a record is extreme. Three steps of the power
    method find it. For ordinary batches the share is 1.
    """
    flat = [tf.reshape(x, [-1, math.prod(x.shape[1:])]) for x in inputs]
    rows = tf.cast(tf.concat(flat, 1), tf.float32)
    along = tf.reduce_sum(tf.square(rows), 1, keepdims=True)
    for _ in range(3):
        along = rows @ tf.math.l2_normalize(tf.matmul(rows, along, transpose_a=True))
    return _STEEPEST / tf.maximum(tf.reduce_mean(tf.square(along)), _STEEPEST)


@dataclasses.dataclass(frozen=True)
class Weights:
    """The network's variables that are part of the server's model.

    Attributes:
        moving: The places among `fixed` of those that a step changes by other means
            than a gradient, as batch normalisation does its statistics.
    """

    trainable: list[tf.Variable]
    fixed: list[tf.Variable]
    moving: list[int]

    @classmethod
    def of(cls, training: Detached, inference: Detached) -> "Weights":
        network = training.network
        fixed = [
            each
            for each in network.non_trainable_variables
            if training.uses(each) or inference.uses(each)
        ]
        moving = [
            place
            for place, each in enumerate(fixed)
            if each.dtype.is_floating
            and training.may_write(each)
            and inference.uses(each)
        ]
        return cls(network.trainable_variables, fixed, moving)

    def values(self) -> tff.learning.models.ModelWeights:
        parts = ([v.numpy() for v in part] for part in (self.trainable, self.fixed))
        return tff.learning.models.ModelWeights(*parts)

    def assign(self, values: tff.learning.models.ModelWeights) -> None:
        variables = [*self.trainable, *self.fixed]
        for variable, value in zip(variables, tf.nest.flatten(values), strict=True):
            variable.assign(value)

    def frozen(self, values: tff.learning.models.ModelWeights) -> list[np.ndarray]:
        fixed = enumerate(values.non_trainable)
        return [np.asarray(value) for place, value in fixed if place not in self.moving]

    def constrained(self, trainable: Any) -> Any:
        """Keras's optimisers apply a weight's constraint, and TFF's do not."""
        pairs = zip(self.trainable, tf.nest.flatten(trainable), strict=True)
        values = [v.constraint(value) if v.constraint else value for v, value in pairs]
        return tf.nest.pack_sequence_as(trainable, values)

    def with_statistics(self, values: Any, sums: Any) -> Any:
        """With the clients' mean of each moving weight, from a round's sums."""
        fixed = list(values.non_trainable)
        for place, total in zip(self.moving, sums.get(STATISTICS, ()), strict=True):
            mean = np.asarray(total / sums[RECORDS], fixed[place].dtype)
            fixed[place] = mean if np.isfinite(mean).all() else fixed[place]
        return values._replace(non_trainable=fixed)


class Model(tff.learning.models.VariableModel):
    """Makes its variables in the current graph.

    TFF's algorithms send back no weight that is not trained, so the moving ones go with
    the metrics, which every algorithm sums.
    """

    def __init__(self, step: Detached, weights: Weights, batch_spec: Any) -> None:
        self._batch_spec = batch_spec
        self._trainable = list(map(detached.blank, weights.trainable))
        self._fixed = list(map(detached.blank, weights.fixed))
        keys = map(detached.key, [*weights.trainable, *weights.fixed])
        self._step = step.bind(
            dict(zip(keys, self._trainable + self._fixed, strict=True))
        )
        _, sums, gradients = step.traced.structured_outputs
        self._moving = [self._fixed[at] for at in weights.moving] if gradients else []
        self._sums = collections.OrderedDict(
            (name, tf.Variable(tf.zeros(each.shape, each.dtype), trainable=False))
            for name, each in sums.items()
        )

    @property
    def trainable_variables(self) -> list[tf.Variable]:
        return self._trainable

    @property
    def non_trainable_variables(self) -> list[tf.Variable]:
        return self._fixed

    @property
    def local_variables(self) -> list[tf.Variable]:
        return list(self._sums.values())

    @property
    def input_spec(self) -> Any:
        return self._batch_spec

    def forward_pass(self, batch_input: Any, training: bool = True) -> Any:
        """The step has its gradients already. A tape is handed them for the loss."""
        loss, sums, gradients = self.run(batch_input)

        @tf.custom_gradient
        def with_gradients(*_: tf.Tensor) -> tuple[tf.Tensor, Callable]:
            return tf.zeros([]), lambda _: gradients

        if gradients:
            read = [variable.read_value() for variable in self._trainable]
            loss = tf.stop_gradient(loss) + with_gradients(*read)
        return tff.learning.models.BatchOutput(loss, None, sums[RECORDS])

    def run(self, batch: Any) -> tuple[tf.Tensor, Any, list[tf.Tensor]]:
        """The step, with its sums added to the metrics."""
        loss, sums, gradients = self._step(batch)
        for name, total in self._sums.items():
            total.assign_add(sums[name])
        return loss, sums, gradients

    def predict_on_batch(self, batch_input: Any, training: bool = True) -> Any:
        raise NotImplementedError("The saved model makes predictions.")

    def report_local_unfinalized_metrics(self) -> collections.OrderedDict:
        sums = collections.OrderedDict(
            (n, v.read_value()) for n, v in self._sums.items()
        )
        if self._moving:
            sums[STATISTICS] = [
                v * tf.cast(sums[RECORDS], v.dtype) for v in self._moving
            ]
        return sums

    def metric_finalizers(self) -> collections.OrderedDict:
        names = [*self._sums, *[STATISTICS] * bool(self._moving)]
        return collections.OrderedDict((name, lambda sums: sums) for name in names)

    def reset_metrics(self) -> None:
        for total in self._sums.values():
            total.assign(tf.zeros_like(total))
