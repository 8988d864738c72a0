"""Builds a network, fits it to the encoding, and runs it on encoded batches."""

import dataclasses
import logging
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun import errors
from tffrun.modeling import loading, lookups, losses, outputs, scaling, targets, wiring
from tffrun.modeling.compiled import Compiled
from tffrun.modeling.detached import Detached
from tffrun.modeling.encoding import Encoding, Target
from tffrun.modeling.feeds import Shape
from tffrun.modeling.metrics import Metrics
from tffrun.modeling.networks import Network
from tffrun.modeling.options import ModelOptions
from tffrun.modeling.outputs import Range
from tffrun.modeling.values import Scale
from tffrun.modeling.wiring import Wired
from tffrun.records.records import listing

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Predictor:
    """All that is found out about a network before it trains.

    Attributes:
        encoding: With the network's inputs, and the scaling that they get.
        inference: From the network's inputs to its outputs, side by side.
        loss: The one that --loss names, if it names one of Keras's.
        lookups: Where the network looks up rows by id.
        example: The network's inputs for made-up records, as it nests them.
    """

    wired: Wired
    encoding: Encoding
    inference: Detached
    loss: losses.Choice | None
    own: Compiled
    lookups: lookups.Lookups
    example: Any

    def objective(self, class_weight: str | None = None) -> losses.Objective:
        """That of evaluation, or with a setting of `class_weight` that of training."""
        target, shape = self.encoding.target, self.inference.output_shape
        weights = losses.balanced(target) if class_weight == "balanced" else None
        gives = Range[self.encoding.gives[1 if class_weight else 0]]
        return losses.Objective(target, gives, shape, self.loss, weights)

    def measure(
        self, metrics: Metrics, batch: Any, *, training: bool
    ) -> tuple[tf.Tensor, Any, tf.Tensor]:
        """Returns an encoded batch's mean loss, its sums and the network's output."""
        wired, own, objective = self.wired, self.own, metrics.objective
        inputs = wired.inputs(self.encoding, batch["x"])
        given = wired.outputs(inputs, training)
        output, y, label = wired.joined(given), batch["y"], batch.get("label")
        if objective.target.task == "reconstruction":
            label, shape = inputs[0], objective.target.label_shape
            y = tf.reshape(tf.cast(label, tf.float32), [-1, *shape])
        weights = batch.get("weight") if training else None
        if not own.loss_owner:
            penalties = wired.network.model.losses
            loss = objective.loss(y, output, weights, penalties)
            if own.metric_owners:
                own.update_metrics(*objective.in_labels_unit(y, output), weights)
            return loss, metrics.measure(y, output, loss), output

        if "categorical" in own.loss_name and "sparse" not in own.loss_name:
            is_place = label.shape.rank < output.shape.rank
            label = tf.one_hot(y, output.shape[-1]) if is_place else label
        label = wired.by_output(label, given, self.encoding.schema)
        weights = objective.sample_weights(y, weights)
        loss = own.loss(wired.nested(inputs), label, given, weights, training)
        own.update_metrics(label, given, weights)
        return loss, metrics.measure(y, output, loss), output


def build(encoding: Encoding, options: ModelOptions, seed: int) -> Predictor:
    """Builds the network with its first weights, and checks that it fits the data.

    What the encoding has settled stays. What it leaves open is found out, and said.
    """
    where, is_new = loading.flag(options.model), not encoding.inputs
    if loading.is_built_in(options.model):
        wiring.some_inputs(encoding.as_offered())
    with loading.building(options.model, seed):
        network = loading.load(options, encoding)
        if options.model == "logreg" and options.starts_at_zero and not encoding.texts:
            # A linear model has no symmetry to break, and would only unlearn the noise.
            kernel, _ = network.trainable
            kernel.assign(tf.zeros_like(kernel))
        encoding = wiring.with_preprocessor(network, encoding)
        if is_new:
            encoding = wiring.assign(network, encoding, where)
            wiring.refuse_client_input(encoding, options.client_column, where)
            encoding = scaling.chosen(network, encoding, options)
        wired, encoding, inference = _traced(network, encoding, where, is_new)
        if not network.trainable:
            raise errors.Error(f"{where} has no trainable weights.")
        found = lookups.find(inference)
        if is_new and options.scales_by_first_layer:
            encoding = scaling.by_first_layer(network, encoding, bool(found.found))

        own = Compiled.of(network, options, bool(encoding.target.label))
        loss = None if own.loss_owner else losses.choose(options.loss, network)
        if is_new:
            target = _target(encoding, wired, inference.output_shape, own, options)
            encoding = dataclasses.replace(encoding, target=target)
        elif not encoding.target.heads:
            targets.for_our_loss(encoding.target, inference.output_shape, where)
        example = _example(wired, encoding, inference, found)
        if not encoding.gives:
            ranges = _output_ranges(wired, encoding, inference, example)
            encoding = dataclasses.replace(encoding, gives=[r.name for r in ranges])
    example = example and wired.nested(example)
    built = Predictor(wired, encoding, inference, loss, own, found, example)
    if is_new:
        built = dataclasses.replace(built, encoding=_with_label_settled(built, options))
        scaling.say(built.encoding, options)
        _say_how_it_trains(built, where)
    return built


def _traced(
    network: Network, encoding: Encoding, where: str, is_new: bool
) -> tuple[Wired, Encoding, Detached]:
    """A model that declares no inputs gets whole numbers as floats if it needs that."""
    wired = wiring.connect(network, encoding, where)
    try:
        return wired, encoding, wired.traced(training=False)
    except (TypeError, ValueError):
        floats = wiring.in_floats(encoding)
        if network.inputs is not None or floats == encoding or not is_new:
            raise
    return _traced(network, floats, where, is_new)


def _target(
    encoding: Encoding, wired: Wired, shape: Shape, own: Compiled, options: ModelOptions
) -> Target:
    """Returns the target as it suits outputs of this shape, and the loss."""
    target, where = encoding.target, loading.flag(options.model)
    if target.task == "reconstruction":
        steps = [*wired.specs[0].shape[1:]]
        target = Target(target.label, target.task, None, Scale(0.0, 1.0), steps)
        if not (options.task or targets.fits(target, shape) or own.is_all_in_layers):
            raise errors.Error(
                f"Say with --label_column which of {listing(encoding.schema)} to "
                f"predict. {where} is no autoencoder, as it takes shape {tuple(steps)} "
                f"and gives {shape}."
            )
    if not own.loss_owner:
        return targets.for_our_loss(target, shape, where)
    column = encoding.schema.get(target.label)
    is_whole = target.task == "classification" and not target.label_shape
    is_whole &= all(isinstance(label, int) for label in target.classes or ())
    is_whole |= bool(column and "int" in str(column.dtype))
    target = targets.for_own_loss(target, shape, wired.heads, own, where)
    return dataclasses.replace(target, dtype="int64" if is_whole else "float32")


def _with_label_settled(built: Predictor, options: ModelOptions) -> Encoding:
    """Makes the choices about the label that depend on the range of the output."""
    encoding, own = built.encoding, built.own
    if own.loss_owner and not loading.is_built_in(options.model):
        gives = Range[encoding.gives[0]]
        target = targets.unless_scores(encoding.target, gives, built.wired.heads, own)
        encoding = dataclasses.replace(encoding, target=target)
    return scaling.of_label(encoding, built.loss, options)


def _output_ranges(
    wired: Wired, encoding: Encoding, inference: Detached, inputs: list | None
) -> tuple[Range, Range]:
    """Returns the range when the network predicts, and when it trains."""
    if not inputs or encoding.target.heads:
        return Range.ANY, Range.ANY
    predicting = outputs.output_range(inference, inputs)
    if not encoding.target.classes or predicting > Range.UNIT:
        return predicting, predicting
    # It may skip its last activation in training.
    return predicting, outputs.output_range(wired.traced(training=True), inputs)


def _example(
    wired: Wired, encoding: Encoding, inference: Detached, found: lookups.Lookups
) -> list[tf.Tensor] | None:
    """Returns inputs for made-up records, or None if even the mean id has no row."""
    for varied in (True, False):
        inputs = wired.inputs_for(encoding, outputs.made_up(encoding, varied=varied))
        if varied and found.found and np.any(found.strays(inputs)):
            continue
        try:
            inference.traced(inputs)
            return inputs
        except tf.errors.InvalidArgumentError:
            if not varied and not (found.found and np.any(found.strays(inputs))):
                raise
    return None  # Real records have such ids too, and will be refused.


def _say_how_it_trains(built: Predictor, where: str) -> None:
    network, own, target = built.wired.network, built.own, built.encoding.target
    if type(network.model).train_step is not network.keras.Model.train_step:
        _log.warning("The model's own train_step is not used. See --loss.")
    if own.loss_owner is network:
        _log.info(
            "The model trains with the loss that it was compiled with. Its optimizer "
            "is not used: see --client_optimizer and --client_lr."
        )
    elif network.is_compiled and not own.loss_owner:
        _log.info(
            "The loss and the metrics that the model was compiled with are not used."
        )
    if target.heads:
        return
    objective = built.objective("none")
    is_entropy = "crossentropy" in own.loss_name
    if is_entropy and not own.loss_setting("from_logits") and objective.are_logits:
        fault = f"{where} gives logits, and its loss takes them for probabilities."
        if own.loss_owner is not network:
            raise errors.Error(f"{fault} Make the loss with from_logits=True.")
        _log.warning("%s See the loss's from_logits.", fault)
    if target.task == "classification" and objective.is_binary:
        _log.info("The model's one output stands for %r.", (target.classes or [])[1])
