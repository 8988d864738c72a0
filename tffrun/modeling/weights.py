"""The variables that make up the server's model, and how its statistics are averaged.

TFF's algorithms send back no weight that is not trained. So those that move without a
gradient, as batch normalisation's do, go with the metrics, which every algorithm sums.
"""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tffrun.modeling.detached import Detached, counter_keys, key

ModelWeights: TypeAlias = tff.learning.models.ModelWeights

# A guarded statistic leaves out a client whose change is this many times the usual one.
_TOLERANCE, _LEAST_CHANGE = 30.0, 1e-4


@dataclasses.dataclass(frozen=True)
class Weights:
    """The network's variables, and those that the trainer adds.

    Attributes:
        constraints: For each trainable variable, its constraint or None.
        moving: The places among `fixed` of the statistics.
        is_guarded: Whether the last of `fixed` holds, for each statistic, an estimate
            of the median change that a client makes to it in a round.
    """

    trainable: list[tf.Variable]
    constraints: list[Callable | None]
    fixed: list[tf.Variable]
    moving: list[int]
    is_guarded: bool = False

    @classmethod
    def of(
        cls, training: Detached, inference: Detached, *, as_in_fit: bool
    ) -> "Weights":
        """Unless `as_in_fit`, only floats that predictions use count as statistics."""
        network = training.network
        fixed = [
            v for v in network.non_trainable if training.uses(v) or inference.uses(v)
        ]
        counters = counter_keys(network)

        def is_statistic(variable: tf.Variable) -> bool:
            if not as_in_fit:
                return variable.dtype.is_floating and inference.uses(variable)
            return variable.dtype.is_numeric and key(variable) not in counters

        moving = [
            place
            for place, each in enumerate(fixed)
            if training.may_write(each) and is_statistic(each)
        ]
        constraints = [weight.constraint for weight in network.model.trainable_weights]
        return cls(network.trainable, constraints, fixed, moving)

    def adding(self, statistic: tf.Variable) -> "Weights":
        moving = [*self.moving, len(self.fixed)]
        return dataclasses.replace(self, fixed=[*self.fixed, statistic], moving=moving)

    def guarded(self) -> "Weights":
        usual = tf.Variable(tf.ones(len(self.moving)), trainable=False)
        return dataclasses.replace(self, fixed=[*self.fixed, usual], is_guarded=True)

    def values(self) -> ModelWeights:
        parts = ([v.numpy() for v in part] for part in (self.trainable, self.fixed))
        return ModelWeights(*parts)

    def assign(self, values: ModelWeights) -> None:
        variables = [*self.trainable, *self.fixed]
        for variable, value in zip(variables, tf.nest.flatten(values), strict=True):
            variable.assign(value)

    def frozen(self, values: ModelWeights) -> list[np.ndarray]:
        fixed = values.non_trainable[: -1 if self.is_guarded else None]
        return [
            np.asarray(v) for place, v in enumerate(fixed) if place not in self.moving
        ]

    def constrained(self, trainable: Any) -> Any:
        """Keras's optimisers apply a weight's constraint, and TFF's do not."""
        pairs = zip(self.constraints, tf.nest.flatten(trainable), strict=True)
        values = [constrain(v) if constrain else v for constrain, v in pairs]
        return tf.nest.pack_sequence_as(trainable, values)

    def report(
        self, fixed: Sequence[Any], before: Sequence[Any], records: tf.Tensor
    ) -> collections.OrderedDict:
        """Returns a client's part of the sums from which `averaged` takes the means.

        `before` has the statistics as the server sent them, if they are guarded.
        """
        values = [_as_floats(fixed[place]) for place in self.moving]
        counts = tf.fill([len(values)], tf.cast(records, tf.float32))
        sums = collections.OrderedDict[str, Any]()
        if self.is_guarded:
            changes = tf.stack(list(map(_largest_change, values, before)))
            is_in = changes <= _TOLERANCE * fixed[-1]
            values = [
                tf.where(is_in[at], v, tf.zeros_like(v)) for at, v in enumerate(values)
            ]
            counts *= tf.cast(is_in, tf.float32)
            sums["below_usual"] = tf.cast(changes <= fixed[-1], tf.float32)
            sums["left_out"] = tf.cast(~is_in, tf.float32)
            bounded = tf.where(changes < 1e30, changes + _LEAST_CHANGE, 1e30)
            sums["log_change"], sums["clients"] = tf.math.log(bounded), tf.constant(1.0)
        sums["totals"] = [v * tf.cast(records, v.dtype) for v in values]
        return sums | {"records": counts}

    def averaged(self, values: ModelWeights, sums: Any) -> ModelWeights:
        """Returns the weights with the clients' mean of each statistic, by records."""
        fixed = list(values.non_trainable)
        statistics = zip(self.moving, sums["totals"], sums["records"], strict=True)
        for place, total, records in statistics:
            if records and np.isfinite(total).all():
                mean, dtype = total / records, fixed[place].dtype
                mean = np.rint(mean) if dtype.kind in "iu" else mean
                fixed[place] = np.asarray(mean, dtype)
        if self.is_guarded and sums["clients"]:
            fixed[-1] = _usual_change(fixed[-1], sums)
        return values._replace(non_trainable=type(values.non_trainable)(fixed))


def _as_floats(variable: tf.Variable) -> tf.Tensor:
    value = variable.read_value()
    return value if value.dtype.is_floating else tf.cast(value, tf.float64)


def _largest_change(now: tf.Tensor, before: tf.Variable) -> tf.Tensor:
    return tf.cast(tf.reduce_max(tf.abs(now - _as_floats(before))), tf.float32)


def _usual_change(before: np.ndarray, sums: Any) -> np.ndarray:
    """Moves the estimates towards the medians, as TFF's adaptive clipping does.

    One that most clients were far above, as in round 1 on large raw values, starts anew
    from their geometric mean.
    """
    below, left_out, logarithm = (
        sums[name] / sums["clients"]
        for name in ("below_usual", "left_out", "log_change")
    )
    usual = np.where(left_out > 0.5, np.exp(logarithm), before * 10 ** (0.5 - below))
    return np.maximum(usual, _LEAST_CHANGE).astype(np.float32)
