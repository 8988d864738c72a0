"""A network with its encoding: on compact batches for TFF, on raw ones for users."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from tensorflow import keras

from tffrun.apps.training import lookups, networks
from tffrun.apps.training.encoding import Encoding, Scale

_LAYERS_THAT_SCALE = (keras.layers.Normalization, keras.layers.Rescaling)


class Predictor:
    """Takes a network that was just built.

    Once TFF has traced a layer, Keras refuses to call older layers of that class, so
    what needs the network itself happens at once, and the rest works on clones.

    Attributes:
        score: The name of the metric that goes with the loss.
        lookups: Where the network looks up rows by id.
    """

    def __init__(
        self, network: keras.Model, encoding: Encoding, batch_spec: Any
    ) -> None:
        self.encoding = encoding
        self.score = "accuracy" if encoding.classes else "mae"
        self.first_weights = tff.learning.models.ModelWeights(
            [weight.numpy() for weight in network.trainable_variables],
            [weight.numpy() for weight in network.non_trainable_variables],
        )
        self._network = network
        self._batch_spec = batch_spec
        self._one_output = network.outputs[0].shape[-1] == 1
        takes = network.inputs[0].shape[1:]
        shape = tuple(takes) if takes.is_fully_defined() else encoding.input_shape
        zeros = tf.zeros([1, *shape])
        try:
            self._logits, failure = _gives_logits(network, zeros), None
        except tf.errors.InvalidArgumentError as error:
            self._logits, failure = not _ends_in_softmax(network), error
        self.lookups = lookups.find(network, shape)
        # A network whose ids do not start at 0 may refuse zeros. No other should.
        if failure and not np.any(self.lookups.strays(zeros)):
            raise failure

    def model_fn(self) -> tff.learning.models.VariableModel:
        inputs = tf.nest.map_structure(
            lambda spec: keras.Input(spec.shape[1:], dtype=spec.dtype),
            dict(self._batch_spec["x"]),
        )
        # Bare ops on Keras tensors would make Keras run a session in TFF's graph.
        features = keras.layers.Lambda(self._features)(inputs)
        network = networks.clone(self._network)
        model = keras.Model(inputs, network(self._network_input(features)))
        loss, metric = self._loss_and_metric()
        with warnings.catch_warnings():  # `networks.load` says it once.
            warnings.filterwarnings("ignore", "Batch Normalization")
            return tff.learning.models.from_keras_model(
                model, loss, self._batch_spec, metrics=[metric]
            )

    def stray_ids(self, compact: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """`Lookups.strays` for the `x` of an encoded batch."""
        return self.lookups.strays(self._network_input(self._features(dict(compact))))

    def report(self, metrics: Mapping[str, Any], prefix: str) -> dict[str, float]:
        """The loss and the score from TFF's metrics, in the label's own unit."""
        unit = self.encoding.label_scale.deviation if self.encoding.label_scale else 1
        return {
            f"{prefix}_loss": float(metrics["loss"]) * unit**2,
            f"{prefix}_{self.score}": float(metrics[self.score]) * unit,
        }

    def export(self, weights: tff.learning.models.ModelWeights) -> keras.Model:
        """A model from raw records to class probabilities, or to the label."""
        network = networks.clone(self._network)
        weights.assign_weights_to(network)
        raw, compact = self._raw_inputs()
        output = network(self._network_input(self._features(compact)))
        if scale := self.encoding.label_scale:
            output = keras.layers.Rescaling(scale.deviation, scale.mean)(output)
        elif self._logits:
            name = "sigmoid" if self._one_output else "softmax"
            output = keras.layers.Activation(name)(output)
        return keras.Model(raw, output)

    def _raw_inputs(self) -> tuple[Any, dict[str, Any]]:
        """`Encoding.encode` again, in layers that plain Keras loads."""
        encoding = self.encoding
        if encoding.array:
            array = keras.Input(encoding.array.shape)
            return array, {"array": array}
        raw = {name: keras.Input([1], dtype="float64") for name in encoding.numbers}
        compact = {}
        if raw:
            scaling = _scaling(encoding.numbers_scale, "float64")
            numbers = tf.cast(scaling(_side_by_side(list(raw.values()))), tf.float32)
            compact["numbers"] = tf.where(tf.math.is_nan(numbers), 0.0, numbers)
        places = []
        for name, values in encoding.categories.items():
            raw[name] = keras.Input([1], dtype="string")
            lookup = keras.layers.StringLookup(vocabulary=values, oov_token="\0")
            places.append(lookup(raw[name]))
        if places:
            compact["categories"] = _side_by_side(places)
        return raw, compact

    def _features(self, compact: dict[str, Any]) -> Any:
        if self.encoding.array:
            return compact["array"]
        parts = [compact["numbers"]] if self.encoding.numbers else []
        for index, values in enumerate(self.encoding.categories.values()):
            parts.append(tf.one_hot(compact["categories"][:, index] - 1, len(values)))
        return _side_by_side(parts)

    def _network_input(self, x: Any) -> Any:
        network = self._network
        scales = isinstance(networks.layers(network)[0], _LAYERS_THAT_SCALE)
        if self.encoding.array and not scales and not self.lookups.takes_integers:
            x = _scaling(self.encoding.array.scale, "float32")(x)
        takes = network.inputs[0].shape[1:]
        if not takes.is_compatible_with(x.shape[1:]):
            x = keras.layers.Reshape(takes.as_list())(x)
        return x

    def _loss_and_metric(self) -> tuple[keras.losses.Loss, keras.metrics.Metric]:
        if not self.encoding.classes:
            metric = keras.metrics.MeanAbsoluteError(self.score)
            return keras.losses.MeanSquaredError(), metric
        logits = self._logits
        if self._one_output:
            threshold = 0.0 if logits else 0.5
            metric = keras.metrics.BinaryAccuracy(self.score, threshold=threshold)
            return keras.losses.BinaryCrossentropy(from_logits=logits), metric
        metric = keras.metrics.SparseCategoricalAccuracy(self.score)
        return keras.losses.SparseCategoricalCrossentropy(from_logits=logits), metric


def _gives_logits(network: keras.Model, x: tf.Tensor) -> bool:
    """As against probabilities, from a softmax or a sigmoid."""
    if network.outputs[0].shape[-1] == 1:
        last = networks.layers(network)[-1]
        return getattr(last, "activation", None) is not keras.activations.sigmoid
    output = network(x)
    return not (np.min(output) >= 0 and np.isclose(np.sum(output), 1, atol=1e-3))


def _ends_in_softmax(network: keras.Model) -> bool:
    last = networks.layers(network)[-1]
    activation = getattr(last, "activation", None)
    return activation is keras.activations.softmax or type(last) is keras.layers.Softmax


def _side_by_side(parts: list[Any]) -> Any:
    # Keras cannot load a concatenation of one.
    return tf.concat(parts, axis=1) if len(parts) > 1 else parts[0]


def _scaling(scale: Scale, dtype: str) -> keras.layers.Layer:
    factor = np.reciprocal(scale.deviation)
    offset = -factor * scale.mean
    return keras.layers.Rescaling(factor.tolist(), offset.tolist(), dtype=dtype)
