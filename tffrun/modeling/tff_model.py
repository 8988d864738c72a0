"""A traced step as a model that TFF's algorithms take."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tffrun import errors
from tffrun.modeling.detached import Detached, blank, key
from tffrun.modeling.scores import OWN
from tffrun.modeling.steps import RECORDS
from tffrun.modeling.values import given
from tffrun.modeling.weights import Weights

STATISTICS = "statistics"


@dataclasses.dataclass(frozen=True)
class Extras:
    """What the user's own algorithm may ask of a model, and TFF's builders do not.

    Attributes:
        first: The first values of the trainable weights.
        evaluation: A step that does not train.
        predictions: From a batch's `x` to the network's outputs, by `training`.
    """

    first: Sequence[np.ndarray]
    evaluation: Detached
    predictions: Mapping[bool, Detached]


class Model(tff.learning.models.VariableModel):
    """Makes its variables in the current graph. Its metrics are the step's sums.

    Args:
        counters: The variables of the Keras metrics that the step adds to.
        reports_counters: Whether those are among its metrics.
    """

    def __init__(
        self,
        step: Detached,
        weights: Weights,
        counters: Sequence[tf.Variable],
        batch_spec: Any,
        extras: Extras | None = None,
        *,
        reports_counters: bool = True,
    ) -> None:
        self._reports_counters = bool(counters) and reports_counters
        self._weights, self._batch_spec = weights, batch_spec
        self._has_extras = extras is not None
        if extras:
            self._trainable = [tf.Variable(given(v, v.dtype)) for v in extras.first]
            self._fixed = list(map(_unset, weights.fixed))
        else:  # TFF assigns them before any use.
            self._trainable = [blank(v, trainable=True) for v in weights.trainable]
            self._fixed = list(map(blank, weights.fixed))
        self._counters = list(map(blank, counters))
        keys = map(key, [*weights.trainable, *weights.fixed, *counters])
        variables = [*self._trainable, *self._fixed, *self._counters]
        own = dict(zip(keys, variables, strict=True))
        self._step, self._evaluation, self._predictions = step.bind(own), None, {}
        if extras:
            self._evaluation = extras.evaluation.bind(own)
            self._predictions = {
                training: each.bind(own, is_differentiable=True)
                for training, each in extras.predictions.items()
            }

        _, sums, _, gradients = step.traced.structured_outputs
        self._sums = {name: blank(each) for name, each in sums.items()}
        self._reports_statistics = bool(gradients and weights.moving)
        self._before = []
        if self._reports_statistics and weights.is_guarded:
            self._before = [blank(self._fixed[at]) for at in weights.moving]

    @property
    def trainable_variables(self) -> list[tf.Variable]:
        return self._trainable

    @property
    def non_trainable_variables(self) -> list[tf.Variable]:
        return self._fixed

    @property
    def local_variables(self) -> list[tf.Variable]:
        return [*self._sums.values(), *self._counters]

    @property
    def input_spec(self) -> Any:
        return self._batch_spec

    def forward_pass(self, batch_input: Any, training: bool = True) -> Any:
        """Takes the step, whose gradients a tape then gets as those of the loss."""
        if training or not self._evaluation:
            loss, sums, output, gradients = self.run(batch_input)
        else:
            loss, sums, output, gradients = self._evaluation(batch_input)
            self._add(sums)
            loss = self._without_gradient(loss, "forward_pass with training=True")

        def backward(upstream: tf.Tensor) -> list[tf.Tensor]:
            if not self._has_extras:  # TFF's builders differentiate the loss itself.
                return gradients
            return [tf.cast(upstream, each.dtype) * each for each in gradients]

        if gradients:
            read = [variable.read_value() for variable in self._trainable]
            zero = tf.custom_gradient(lambda *_: (tf.zeros([]), backward))
            loss = tf.stop_gradient(loss) + zero(*read)
        predictions = None
        if self._has_extras:
            predictions = self._without_gradient(output, "predict_on_batch")
        return tff.learning.models.BatchOutput(loss, predictions, sums[RECORDS])

    def run(self, batch: Any) -> tuple[tf.Tensor, Any, tf.Tensor, list[tf.Tensor]]:
        """Takes the step, and adds its sums to the metrics."""
        for before, place in zip(self._before, self._weights.moving, strict=False):
            is_first = self._sums[RECORDS] == 0
            before.assign(tf.where(is_first, self._fixed[place], before))
        loss, sums, output, gradients = self._step(batch)
        self._add(sums)
        return loss, sums, output, gradients

    def predict_on_batch(self, batch_input: Any, training: bool = True) -> Any:
        """Takes a batch's `x`."""
        return self._predictions[training](batch_input)

    def report_local_unfinalized_metrics(self) -> collections.OrderedDict:
        sums = collections.OrderedDict[str, Any](
            (name, total.read_value()) for name, total in self._sums.items()
        )
        if self._reports_counters:
            sums[OWN] = [counter.read_value() for counter in self._counters]
        if self._reports_statistics:
            sums[STATISTICS] = self._weights.report(
                self._fixed, self._before, sums[RECORDS]
            )
        return sums

    def metric_finalizers(self) -> collections.OrderedDict:
        names = list(self._sums)
        if self._reports_counters:
            names.append(OWN)
        if self._reports_statistics:
            names.append(STATISTICS)
        return collections.OrderedDict((name, lambda sums: sums) for name in names)

    def reset_metrics(self) -> None:
        for total in self.local_variables:
            total.assign(tf.zeros_like(total))

    def _add(self, sums: Mapping[str, tf.Tensor]) -> None:
        for name, total in self._sums.items():
            total.assign_add(sums[name])

    def _without_gradient(self, value: tf.Tensor, way: str) -> tf.Tensor:
        """A tape that asks for its gradient gets an error, and not a silent zero."""

        def refuse(_: tf.Tensor) -> NoReturn:
            raise errors.Error(f"For this gradient, use the model's {way}.")

        tied = tf.custom_gradient(lambda _: (tf.identity(value), refuse))
        return tied(self._trainable[-1].read_value())


def _unset(like: tf.Variable) -> tf.Variable:
    """Starts floats at NaN. With zeros, an algorithm could forget to assign them."""
    value = math.nan if like.dtype.is_floating else 0
    values = tf.fill(like.shape, tf.constant(value, like.dtype))
    return tf.Variable(values, trainable=False)
