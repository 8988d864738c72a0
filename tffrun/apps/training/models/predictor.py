"""A network with its encoding: on compact batches for TFF, on raw ones for users."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import keras

from tffrun import errors
from tffrun.apps.data.records import listing
from tffrun.apps.training.encoding import feeds
from tffrun.apps.training.encoding.encoding import Encoding
from tffrun.apps.training.encoding.features import Fitted
from tffrun.apps.training.encoding.survey import Batch
from tffrun.apps.training.encoding.values import Scale
from tffrun.apps.training.models import lookups, losses, networks, probing, wiring
from tffrun.apps.training.models.dataflow import Dataflow
from tffrun.apps.training.models.detached import Detached
from tffrun.apps.training.models.probing import Range
from tffrun.apps.training.settings import Settings

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Predictor:
    """All that is found out about a network before it trains.

    Attributes:
        encoding: With the network's inputs, and the scaling that they need.
        inference: From the network's inputs to its output.
        gives: The range of that output.
        lookups: Where the network looks up rows by id.
        identity: What tells it from another network, when a run is resumed.
        identity_in_2_14: The same, as a run that began on TensorFlow 2.14 had it.
        example: Made-up raw records.
    """

    wired: wiring.Wired
    encoding: Encoding
    inference: Detached
    gives: Range
    loss: losses.Choice | None
    lookups: lookups.Lookups
    identity: list[Any]
    identity_in_2_14: list[Any]
    gives_in_training: Range = Range.ANY
    example: Batch | None = None

    def objective(self, class_weight: str | None = None) -> losses.Objective:
        """That of evaluation, or with a setting of `class_weight` that of training."""
        target = self.encoding.target
        shape = tuple(self.inference.traced.structured_outputs.shape[1:])
        weights = losses.balanced(target) if class_weight == "balanced" else None
        gives = self.gives_in_training if class_weight else self.gives
        return losses.Objective(target, gives, shape, self.loss, weights)

    def stray_ids(self, compact: Sequence[Any]) -> tf.Tensor:
        """`Lookups.strays` for the `x` of an encoded batch."""
        return self.lookups.strays(self.wired.inputs(self.encoding, compact))

    def export(self) -> keras.Model:
        """A model from raw records to probabilities, or to the label.

        It shares the network, and so has whatever weights that has.
        """
        encoding = self.encoding
        raw = {name: self._raw_input(name) for name in encoding.columns}
        compact = [feed.in_layers(raw) for feed in encoding.feeds]
        wired, network = self.wired, self.wired.network
        if type(network) is keras.Sequential and None in network.input_shape[1:]:
            # Keras could not load an adapted first layer without knowing its width.
            first = keras.Input(wired.specs[0].shape[1:], dtype=wired.specs[0].dtype)
            wired = dataclasses.replace(
                wired, network=keras.Sequential([first, *network.layers])
            )
        output = wired(wired.inputs(encoding, compact))
        output = self.objective().predictions(output)
        if scale := encoding.target.label_scale:
            output = keras.layers.Rescaling(scale.deviation, scale.mean)(output)
        is_one_array = len(raw) == 1 and raw.keys() <= encoding.arrays.keys()
        return keras.Model(next(iter(raw.values())) if is_one_array else raw, output)

    def _raw_input(self, name: str) -> Any:
        encoding = self.encoding
        if array := encoding.arrays.get(name):
            are_ids = (
                feeds.Whole(array, True) in encoding.feeds and array.dtype == "int64"
            )
            return keras.Input(array.shape, dtype="int64" if are_ids else "float32")
        return keras.Input(
            [1], dtype="float64" if name in encoding.numbers else "string"
        )


def build(
    fitted: Fitted, specs: Mapping[str, tf.TensorSpec], settings: Settings, seed: int
) -> Predictor:
    """Builds the network with its first weights, and checks that it fits the data."""
    where = networks.flag(settings.model)
    if networks.is_built_in(settings.model):
        wiring.some_inputs(fitted)
    with networks.seeded_layers(seed):
        is_compiled = settings.loss == losses.COMPILED
        network = networks.load(settings.model, fitted.encoding, compiled=is_compiled)
        wired, encoding = wiring.wire(network, fitted, specs, where)
        wiring.refuse_client_input(encoding, settings.client_column, where)
        if isinstance(network, keras.Sequential) and not network.built:
            network.build(wired.specs[0].shape)
        inference = Detached.of(network, lambda x: wired(x, False), wired.specs)
    if not network.trainable_weights:
        raise errors.Error(f"{where} has no trainable weights.")
    if type(network).train_step is not keras.Model.train_step:
        _log.warning("The model's own train_step is not used. See --loss.")
    gives = inference.traced.structured_outputs.shape
    target = wiring.fit_target(encoding.target, gives, where)

    flow = Dataflow(inference, wired.specs)
    encoding = _scaled(wired, flow, encoding, settings)
    found = lookups.find(flow)
    example = _example(wired, encoding, inference, found)
    range_ = in_training = Range.ANY
    if example:
        inputs = probing.inputs_for(wired, encoding, example)
        range_ = in_training = probing.output_range(inference, inputs)
        if target.classes and range_ <= Range.UNIT:  # It may skip its last activation.
            training = Detached.of(network, lambda x: wired(x, True), wired.specs)
            in_training = probing.output_range(training, inputs)
    loss = losses.choose(settings.loss, network)
    if (scale := target.label_scale) and not settings.predates_format_3:
        is_raw = settings.scaling == "raw" or not losses.standardises_label(
            loss, range_
        )
        if (
            example
            and settings.scaling == "auto"
            and not networks.is_built_in(settings.model)
        ):
            is_raw |= probing.predicts_in_own_unit(
                inference.traced(inputs).numpy(), scale
            )
        if is_raw:
            _log.info("The model predicts the label as it is, and not standardised.")
            target = dataclasses.replace(target, label_scale=Scale(0.0, 1.0))
    encoding = dataclasses.replace(encoding, target=target)
    built = Predictor(
        wired,
        encoding,
        inference,
        range_,
        loss,
        found,
        identity=networks.identity(settings.model, network),
        identity_in_2_14=networks.identity(settings.model, network, as_in_2_14=True),
        gives_in_training=in_training,
        example=example,
    )
    if target.task == "classification" and built.objective().is_binary:
        _log.info("The model's one output stands for %r.", (target.classes or [])[1])
    return built


def _example(
    wired: wiring.Wired, encoding: Encoding, inference: Detached, found: lookups.Lookups
) -> Batch | None:
    """Made-up records that the network takes. None if even the mean id has no row."""
    for varied in (True, False):
        batch = probing.made_up(encoding, varied)
        inputs = probing.inputs_for(wired, encoding, batch)
        try:
            inference.traced(inputs)
            return batch
        except tf.errors.InvalidArgumentError:
            if not varied and not (found.found and np.any(found.strays(inputs))):
                raise
    return None  # Real records have such ids too, and will be refused.


def _scaled(
    wired: wiring.Wired, flow: Dataflow, encoding: Encoding, settings: Settings
) -> Encoding:
    """Chooses the form of each input that has numbers, and says which."""
    numeric = {*encoding.numbers, *encoding.arrays}
    decide = (
        probing.was_raw_before_format_3
        if settings.predates_format_3
        else probing.wants_raw
    )
    for name, input_ in encoding.inputs.items():
        if not (columns := [c for c in input_.columns if c in numeric]):
            continue
        form, reason = settings.scaling, f"as --scaling={settings.scaling} asks"
        if form == "auto":
            is_raw = input_.form == "raw" or decide(name, wired, flow, encoding)
            form = "raw" if is_raw else "standard"
            reason = (
                "since it scales them itself or takes them as ids" if is_raw else ""
            )
        are_pixels = any(
            a.dtype == "uint8" and n in columns for n, a in encoding.arrays.items()
        )
        scaled = "divided by 255" if are_pixels else "standardised"
        _log.info(
            "The model gets the values of %s %s%s.%s",
            listing(columns, 3),
            "raw" if form == "raw" else scaled,
            f", {reason}" * bool(reason),
            " --scaling overrides that." * (settings.scaling == "auto"),
        )
        if form == "raw" and len(input_.columns) > 1:  # It may expect the file's order.
            _log.warning(
                "The model gets its columns in the order of their names, whatever the "
                "file's is: %s. Give it an input for each column to be sure of that.",
                listing(input_.columns),
            )
        encoding = probing.with_form(encoding, [name], form)
    return encoding
