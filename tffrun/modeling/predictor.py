"""A network with its encoding: on compact batches for TFF, on raw ones for users."""

import dataclasses
import logging
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import keras

from tffrun import errors
from tffrun.modeling import feeds, lookups, losses, networks, probing, wiring
from tffrun.modeling.dataflow import Dataflow
from tffrun.modeling.detached import Detached
from tffrun.modeling.encoding import Encoding, Target
from tffrun.modeling.options import ModelOptions
from tffrun.modeling.probing import Range
from tffrun.modeling.values import Batch, Scale
from tffrun.records.records import listing

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Predictor:
    """All that is found out about a network before it trains.

    Attributes:
        encoding: With the network's inputs, and the scaling that they need.
        inference: From the network's inputs to its output.
        lookups: Where the network looks up rows by id.
        identity: What tells it from another network, when a run is resumed.
        example: Made-up raw records.
    """

    wired: wiring.Wired
    encoding: Encoding
    inference: Detached
    loss: losses.Choice | None
    lookups: lookups.Lookups
    identity: str
    example: Batch | None

    def objective(self, class_weight: str | None = None) -> losses.Objective:
        """That of evaluation, or with a setting of `class_weight` that of training."""
        target = self.encoding.target
        shape = tuple(self.inference.traced.structured_outputs.shape[1:])
        weights = losses.balanced(target) if class_weight == "balanced" else None
        gives = Range[self.encoding.gives[1 if class_weight else 0]]
        return losses.Objective(target, gives, shape, self.loss, weights)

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
            dtype = {"uint8": "float32", "int64": "float64"}.get(
                array.dtype, array.dtype
            )
            if array.dtype == "int64" and feeds.Whole(array, True) in encoding.feeds:
                dtype = "int64"
            return keras.Input(array.shape, dtype=dtype)
        return keras.Input(
            [1], dtype="float64" if name in encoding.numbers else "string"
        )


def build(encoding: Encoding, options: ModelOptions, seed: int) -> Predictor:
    """Builds the network with its first weights, and checks that it fits the data.

    What the encoding has settled stays. What it leaves open is found out, and said.
    """
    where, is_new = networks.flag(options.model), not encoding.inputs
    if networks.is_built_in(options.model):
        wiring.some_inputs(encoding.as_offered())
    with networks.seeded_layers(seed):
        is_compiled = options.loss == losses.COMPILED
        network = networks.load(options.model, encoding, compiled=is_compiled)
        if options.model == "logreg" and options.starts_at_zero and not encoding.texts:
            # A linear model has no symmetry to break, and would only unlearn the noise.
            kernel, _ = network.trainable_weights
            kernel.assign(tf.zeros_like(kernel))
        if is_new:
            encoding = wiring.assign(network, encoding, where)
            wiring.refuse_client_input(encoding, options.client_column, where)
        wired = wiring.connect(network, encoding, where)
        if isinstance(network, keras.Sequential) and not network.built:
            network.build(wired.specs[0].shape)
        inference = Detached.of(network, lambda x: wired(x, False), wired.specs)
    if not network.trainable_weights:
        raise errors.Error(f"{where} has no trainable weights.")
    shape = inference.traced.structured_outputs.shape
    target = wiring.fit_target(encoding.target, shape, where)
    encoding = dataclasses.replace(encoding, target=target)
    flow = Dataflow(inference, wired.specs)
    if is_new:
        encoding = _scaled(wired, flow, encoding, options)
    found = lookups.find(flow)
    example = _example(wired, encoding, inference, found)
    inputs = example and probing.inputs_for(wired, encoding, example)
    if not encoding.gives:
        gives = _output_ranges(wired, inference, inputs, target)
        encoding = dataclasses.replace(encoding, gives=[each.name for each in gives])
    loss = losses.choose(options.loss, network)
    if is_new and _keeps_label_raw(inference, inputs, encoding, loss, options):
        _log.info("The model predicts the label as it is, and not standardised.")
        target = dataclasses.replace(target, label_scale=Scale(0.0, 1.0))
        encoding = dataclasses.replace(encoding, target=target)
    identity = networks.identity(options.model, network)
    built = Predictor(wired, encoding, inference, loss, found, identity, example)
    if is_new and type(network).train_step is not keras.Model.train_step:
        _log.warning("The model's own train_step is not used. See --loss.")
    if is_new and target.task == "classification" and built.objective().is_binary:
        _log.info("The model's one output stands for %r.", (target.classes or [])[1])
    return built


def _output_ranges(
    wired: wiring.Wired, inference: Detached, inputs: Any, target: Target
) -> tuple[Range, Range]:
    """Returns the range when the network predicts, and when it trains."""
    if not inputs:
        return Range.ANY, Range.ANY
    predicting = probing.output_range(inference, inputs)
    if not target.classes or predicting > Range.UNIT:
        return predicting, predicting
    # It may skip its last activation in training.
    training = Detached.of(wired.network, lambda x: wired(x, True), wired.specs)
    return predicting, probing.output_range(training, inputs)


def _keeps_label_raw(
    inference: Detached,
    inputs: Any,
    encoding: Encoding,
    loss: losses.Choice | None,
    options: ModelOptions,
) -> bool:
    scale = encoding.target.label_scale
    if not (scale and options.probes_scaling):
        return False
    if options.scaling == "raw" or not losses.standardises_label(
        loss, Range[encoding.gives[0]]
    ):
        return True
    if not inputs or options.scaling != "auto" or networks.is_built_in(options.model):
        return False
    return probing.predicts_in_own_unit(inference.traced(inputs).numpy(), scale)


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
    wired: wiring.Wired, flow: Dataflow, encoding: Encoding, options: ModelOptions
) -> Encoding:
    """Chooses the form of each input that has numbers, and says which."""
    numeric = {*encoding.numbers, *encoding.arrays}
    decide = probing.wants_raw if options.probes_scaling else probing.scales_first
    for name, input_ in encoding.inputs.items():
        if not (columns := [c for c in input_.columns if c in numeric]):
            continue
        form, reason = options.scaling, f"as --scaling={options.scaling} asks"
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
        array = encoding.arrays.get(columns[0])
        if array and array.shape[1:] and np.ndim(array.scale.mean):
            end = "last" if np.ndim(array.scale.mean) == 1 else "first"
            scaled += f" for each channel, along the {end} axis"
        _log.info(
            "The model gets the values of %s %s%s.%s",
            listing(columns, 3),
            "raw" if form == "raw" else scaled,
            f", {reason}" * bool(reason),
            " --scaling overrides that." * (options.scaling == "auto"),
        )
        if form == "raw" and len(input_.columns) > 1:  # It may expect the file's order.
            _log.warning(
                "The model gets its columns in this order, which --feature_columns "
                "sets: %s.",
                listing(input_.columns),
            )
        encoding = probing.with_form(encoding, [name], form)
    return encoding
