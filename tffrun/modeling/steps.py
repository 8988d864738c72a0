"""A client's step on one batch: its loss, the sums of its metrics, and its gradients.

It is traced here, once. In a graph of TFF's, Keras would act as in TensorFlow 1.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tffrun import errors
from tffrun.modeling import poisson, record_gradients
from tffrun.modeling.detached import Detached
from tffrun.modeling.metrics import Metrics
from tffrun.modeling.networks import Network
from tffrun.modeling.predictor import Predictor

RECORDS = "num_examples"

# At the default rate of 0.05, a linear model's SGD diverges from 20 up.
_STEEPEST = 10.0
# Those of Keras's `LossScaleOptimizer`.
_FIRST_EXPONENT, _STEPS_TO_DOUBLE = 15.0, 2000.0

Gradients = list[tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Descent:
    """What is done to the gradients of a training step.

    Attributes:
        adjust: Takes them and the weights, and has the last word.
        is_damped: Whether they are first scaled by `_damping`.
        loss_scale: See `loss_scale_for`.
        record_clip: The norm to which each record's gradient is clipped, for DP-SGD.
    """

    adjust: Callable[[Gradients, Sequence[tf.Variable]], Gradients]
    is_damped: bool = False
    loss_scale: tf.Variable | None = None
    record_clip: float | None = None


def trace(predictor: Predictor, metrics: Metrics, descent: Descent | None) -> Detached:
    """Traces a function from an encoded batch to its loss, sums, output and gradients.

    Without `descent`, the step only evaluates, and has no gradients.
    """
    if descent and descent.record_clip:
        return _trace_private(predictor, metrics, descent, descent.record_clip)
    wired, encoding = predictor.wired, predictor.encoding
    training = descent is not None

    def step(batch: Any) -> tuple[tf.Tensor, Any, tf.Tensor, Gradients]:
        weights = wired.network.trainable if training else []
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights)
            loss, sums, output = predictor.measure(metrics, batch, training=training)
        sums[RECORDS] = tf.cast(tf.shape(batch["y"])[0], tf.int64)
        if descent is None:
            return loss, sums, output, []
        gradients = _gradients(tape, loss, weights, descent.loss_scale)
        if descent.is_damped:
            share = _damping(wired.inputs(encoding, batch["x"]))
            gradients = [share * gradient for gradient in gradients]
        return loss, sums, output, descent.adjust(gradients, weights)

    return Detached.of(wired.network, step, encoding.batch_spec)


def _trace_private(
    predictor: Predictor, metrics: Metrics, descent: Descent, clip: float
) -> Detached:
    """Traces a step of DP-SGD, from Abadi et al. (2016), on a batch of `poisson`'s.

    Only the noisy gradients depend on the records. The loss and the sums are 0, and the
    number of records is the one that was expected.
    """
    network, spec = predictor.wired.network, predictor.encoding.batch_spec
    own = dataclasses.replace(predictor.own, metric_owners=())
    predictor = dataclasses.replace(predictor, own=own)

    def loss_of(record: Any) -> tf.Tensor:
        return predictor.measure(Metrics(metrics.objective), record, training=True)[0]

    def step(batch: Any) -> tuple[tf.Tensor, Any, tf.Tensor, Gradients]:
        records = collections.OrderedDict((name, batch[name]) for name in spec)
        totals = record_gradients.clipped_sum(
            network, loss_of, records, batch[poisson.DRAWN] > 0, clip
        )
        expected = tf.reduce_max(batch[poisson.EXPECTED])
        deviation = clip * tf.reduce_max(batch[poisson.NOISE])
        gradients = [
            (total + tf.cast(deviation * _normal(total.shape), total.dtype))
            / tf.cast(expected, total.dtype)
            for total in totals
        ]
        zero = tf.zeros([])
        sums = collections.OrderedDict(loss=zero, labels=zero)
        sums[RECORDS] = tf.cast(expected, tf.int64)
        return zero, sums, zero, descent.adjust(gradients, network.trainable)

    return Detached.of(network, step, poisson.spec(spec))


def _normal(shape: tf.TensorShape) -> tf.Tensor:
    """Draws standard normal numbers by Box and Muller's transform.

    `tf.random.normal` takes twice as long on a CPU, and ends at 5.7 deviations where
    this ends at 6.5.
    """
    size = math.prod(shape)
    half = [(size + 1) // 2]
    whole = tf.random.uniform(half, 0, 2**30, tf.int32)
    uniform = (tf.cast(whole, tf.float32) + 0.5) / 2**30
    radius = tf.sqrt(-2 * tf.math.log(uniform))
    angle = 2 * math.pi * tf.random.uniform(half)
    both = tf.concat([radius * tf.sin(angle), radius * tf.cos(angle)], 0)
    return tf.reshape(both[:size], shape)


def loss_scale_for(network: Network) -> tf.Variable | None:
    """Returns the state of loss scaling, if a layer computes in float16.

    It holds the scale's logarithm to base 2, and the steps since that changed.
    """
    if all(layer.compute_dtype != "float16" for layer in network.layers):
        return None
    return tf.Variable([_FIRST_EXPONENT, 0.0], trainable=False, name="loss_scale")


def _gradients(
    tape: tf.GradientTape,
    loss: tf.Tensor,
    weights: list[tf.Variable],
    loss_scale: tf.Variable | None,
) -> Gradients:
    scale = None if loss_scale is None else 2.0 ** tf.floor(loss_scale[0])
    found = tape.gradient(loss, weights, scale)
    if all(gradient is None for gradient in found):
        raise errors.Error(
            "No trainable weight has a gradient. Between the weights and the loss, "
            "look for an op that has none, such as argmax, round or a cast to integers."
        )
    gradients = [
        tf.zeros_like(weight) if gradient is None else tf.convert_to_tensor(gradient)
        for gradient, weight in zip(found, weights, strict=True)
    ]
    if loss_scale is None:
        return gradients

    # After an overflow the step does nothing, and the scale is halved, down to 1.
    exponent, steps = loss_scale[0], loss_scale[1] + 1
    is_finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(g)) for g in gradients])
    is_kept = is_finite | (exponent < 1)
    kept = tf.where(steps < _STEPS_TO_DOUBLE, [exponent, steps], [exponent + 1, 0.0])
    loss_scale.assign(tf.where(is_kept, kept, [exponent - 1, 0.0]))
    return [
        tf.where(is_kept, each / tf.cast(scale, each.dtype), tf.zeros_like(each))
        for each in gradients
    ]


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
