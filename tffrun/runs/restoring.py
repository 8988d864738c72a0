"""Builds a run's network again, wired as the run has stored."""

import dataclasses
import textwrap
import zipfile
from pathlib import Path
from typing import Any

from tensorflow import keras

from tffrun import errors
from tffrun.modeling import keras_file, losses, networks, predictor, user_code
from tffrun.modeling.encoding import Encoding
from tffrun.modeling.options import ModelOptions
from tffrun.modeling.predictor import Predictor
from tffrun.modeling.probing import Range
from tffrun.runs import migrations, model_file
from tffrun.runs.run_folder import Record
from tffrun.runs.seeds import Draw


def encoding_of(record: Record) -> Encoding:
    try:
        return Encoding.from_json(record.encoding or {})
    except (LookupError, TypeError, AttributeError) as error:
        raise errors.Error(
            f"The run's encoding.json is damaged. {_short(error)}"
        ) from None


def with_first_weights(record: Record, model: Any) -> Predictor:
    """Builds `model` for the run's encoding. Its `identity` tells if it is right."""
    encoding, refusal = encoding_of(record), None
    for outputs in [encoding.outputs, *migrations.other_outputs(record.encoding or {})]:
        try:
            built = _built(
                record, dataclasses.replace(encoding, outputs=outputs), model
            )
        except errors.Error as error:
            refusal = refusal or error
            continue
        if (built := recognised(built, record, model)).identity == record.digests[
            "model"
        ]:
            return built
        refusal = None
    if refusal:
        raise refusal
    return built


def recognised(built: Predictor, record: Record, model: Any) -> Predictor:
    """Gives a network the identity that the run knows it by, if it is the run's."""
    stored, network = record.digests["model"], built.wired.network
    if (
        built.identity
        != stored
        == networks.identity(model, network, migrations.config_in_keras_2_14)
    ):
        return dataclasses.replace(built, identity=stored)
    return built


def trained(record: Record, path: Path, model: Any) -> Predictor:
    """Loads the model at `path`. `model` stands in for --model, if code is needed."""
    model, weights = model or record.settings["model"], model_file.weights_beside(path)
    saved = None if weights.exists() else _loaded(path, model)
    if saved is None:
        return _with_weights(record, path, model)
    encoding, loss = encoding_of(record), record.settings.get("loss")
    (network,) = (layer for layer in saved.layers if isinstance(layer, keras.Model))
    if loss == losses.COMPILED:  # The file lacks it, and predictions do not need it.
        try:
            network.loss = networks.load(
                _code(path, model), encoding, compiled=True
            ).loss
        except errors.Error:
            loss = None
    if not encoding.gives:  # Trained weights would mislead the probing.
        are_logits = isinstance(saved.layers[-1], keras.layers.Activation)
        gives = Range.ANY if are_logits or not encoding.target.classes else Range.UNIT
        encoding = dataclasses.replace(encoding, gives=[gives.name] * 2)
    return _built(record, encoding, lambda: network, loss=loss)


def _built(record: Record, encoding: Encoding, model: Any, **others: Any) -> Predictor:
    options = record.choices.config(
        ModelOptions, record.settings, model=model, **others
    )
    return predictor.build(
        encoding, options, Draw.WEIGHTS.seed(record.settings["seed"])
    )


def _loaded(path: Path, model: Any) -> keras.Model | None:
    """Returns None if only the code can build it, as for a Lambda layer."""
    try:
        try:
            return keras_file.load(path)
        except (TypeError, ValueError):
            if not user_code.is_function(model):
                raise
        _code(path, model)  # Its module may register layers with Keras.
        try:
            return keras_file.load(path)
        except (TypeError, ValueError):
            return None
    except errors.Error:
        raise
    except Exception as error:  # A damaged file may raise anything.
        raise errors.Error(
            f"Cannot load {path}. {_short(error)}\nRepeating the training command "
            "writes it again, with no more training."
        ) from None


def _with_weights(record: Record, path: Path, model: Any) -> Predictor:
    _code(path, model)
    built = with_first_weights(record, model)
    if built.identity != record.digests["model"]:
        raise errors.Error(
            f"{user_code.describe(model)} does not build the network that was trained: "
            "its layers or their settings differ. Name that one with --model."
        )
    try:
        if (weights := model_file.weights_beside(path)).exists():
            keras_file.load_weights(built.wired.network, weights)
        else:
            keras_file.load_inner_weights(built.wired.network, weights := path)
    except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise errors.Error(f"Cannot load {weights}. {_short(error)}") from None
    return built


def _code(path: Path, model: Any) -> Any:
    try:
        if isinstance(model, str) and (model.startswith("__main__:") or "<" in model):
            raise errors.Error(f"{model} cannot be imported.")
        return user_code.load(model) if user_code.is_function(model) else model
    except errors.Error as error:
        raise errors.Error(
            f"{path} needs the code that built the network. {error} Name it with "
            "--model, or give the function as model=."
        ) from None


def _short(error: Exception) -> str:
    return textwrap.shorten(errors.describe(error), 300)
