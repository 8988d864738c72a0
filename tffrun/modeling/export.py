"""Puts the encoding in front of a network as layers, for model.keras."""

import dataclasses
from typing import Any

import numpy as np

from tffrun.modeling import networks
from tffrun.modeling.encoding import Encoding
from tffrun.modeling.predictor import Predictor
from tffrun.modeling.values import Scale
from tffrun.modeling.wiring import Wired


def model_of(predictor: Predictor) -> Any:
    """Returns a model from raw records to probabilities, or to the label.

    It is of the network's version of Keras. It shares the network, and so has whatever
    weights that has.
    """
    encoding, wired = predictor.encoding, predictor.wired
    keras, target = wired.network.keras, encoding.target
    if encoding.preprocess:  # Its `predict` takes raw records already.
        return wired.network.model
    with networks.in_single_precision(keras):
        raw = {name: _raw_input(keras, encoding, name) for name in encoding.columns}
        output = _loadable(wired).outputs(wired.inputs_for(encoding, raw), None)
        if not target.heads:
            output = predictor.objective().predictions(wired.joined(output))
        scale = target.label_scale or Scale(0.0, 1.0)
        if is_scaled := scale != Scale(0.0, 1.0):
            output = keras.layers.Rescaling(scale.deviation, scale.mean)(output)
        is_one_array = len(raw) == 1 and raw.keys() <= encoding.arrays.keys()
        model = keras.Model(next(iter(raw.values())) if is_one_array else raw, output)
        if is_scaled:  # Whoever trains it on then takes steps of the size that we took.
            weight = float(np.max(scale.deviation)) ** -2
            model.compile("sgd", "mean_squared_error", loss_weights=[weight])
    return model


def network_in(saved: Any) -> Any:
    """Returns the network of a model that `model_of` made."""
    if getattr(saved, "preprocessor", None):
        return saved
    kind = networks.of(saved).keras.Model
    (network,) = (layer for layer in saved.layers if isinstance(layer, kind))
    return network


def _raw_input(keras: Any, encoding: Encoding, name: str) -> Any:
    shape, dtype = [1], "float64" if name in encoding.numbers else "string"
    if array := encoding.arrays.get(name):
        forms = [each.form for each in encoding.inputs.values() if name in each.columns]
        dtypes = {"uint8": "float32", "int64": "int64" if "raw" in forms else "float64"}
        shape, dtype = array.shape, dtypes.get(array.dtype, array.dtype)
    return networks.named_input(keras, name, shape, dtype)


def _loadable(wired: Wired) -> Wired:
    """Keras 2 could not load an adapted first layer without knowing its width."""
    keras, model = wired.network.keras, wired.network.model
    if wired.network.version == 3 or type(model) is not keras.Sequential:
        return wired
    if None not in model.input_shape[1:]:
        return wired
    first = keras.Input(wired.specs[0].shape[1:], dtype=wired.specs[0].dtype)
    whole = keras.Sequential([first, *model.layers])
    return dataclasses.replace(wired, network=networks.of(whole))
