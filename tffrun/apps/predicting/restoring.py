"""Makes the trainer's `Predictor` again, with the weights that a run has saved."""

import contextlib
import dataclasses
import logging
import textwrap
import zipfile
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow import keras

from tffrun import errors
from tffrun.apps.predicting.trained import Trained
from tffrun.apps.training import federation, user_code
from tffrun.apps.training.encoding.encoding import Encoding
from tffrun.apps.training.encoding.features import Fitted
from tffrun.apps.training.encoding.values import Scale
from tffrun.apps.training.models import (
    keras_file,
    losses,
    model_file,
    networks,
    predictor,
)
from tffrun.apps.training.models.predictor import Predictor
from tffrun.apps.training.models.probing import Range
from tffrun.apps.training.settings import Settings


def restore(run: Trained, encoding: Encoding, model: Any) -> Predictor:
    """`model` stands in for the run's --model, where its code is needed."""
    model = model or run.settings["model"]
    if model_file.weights_beside(run.model).exists():
        return _rebuilt(run, encoding, model)
    saved = _loaded(run, model)
    if saved is None:
        return _rebuilt(run, encoding, model)
    (network,) = (layer for layer in saved.layers if isinstance(layer, keras.Model))
    loss = run.settings.get("loss")
    if loss == losses.COMPILED:
        network.loss = _compiled_loss(run, encoding, model)
        loss = loss if network.loss else None
    built = _built(run, encoding, lambda: network, loss)
    # Trained weights can mislead the probing, and the saved model has the answer.
    are_logits = isinstance(saved.layers[-1], keras.layers.Activation)
    if encoding.target.classes and are_logits != built.objective().are_logits:
        return dataclasses.replace(built, gives=Range.ANY if are_logits else Range.UNIT)
    return built


def _loaded(run: Trained, model: Any) -> keras.Model | None:
    """None if only the code can build it, as for a Lambda layer before format 3."""
    try:
        try:
            return keras_file.load(run.model)
        except (TypeError, ValueError):
            if not user_code.is_function(model):
                raise
        _function(run, model)  # Its module may register layers with Keras.
        try:
            return keras_file.load(run.model)
        except (TypeError, ValueError):
            if run.settings["predates_format_3"]:
                return None
            raise
    except errors.Error:
        raise
    except Exception as error:  # A damaged file may raise anything.
        raise errors.Error(
            f"Cannot load {run.model}. {_short(error)}\nRepeating the training command "
            "writes it again, with no more training."
        ) from None


def _compiled_loss(run: Trained, encoding: Encoding, model: Any) -> Any:
    """The saved model lacks it. Predictions do not need it, so it may be None."""
    plain = _before_wiring(encoding)[0].encoding
    try:
        return networks.load(_function(run, model), plain, compiled=True).loss
    except errors.Error:
        return None


def _function(run: Trained, model: Any) -> Any:
    try:
        if isinstance(model, str) and (model.startswith("__main__:") or "<" in model):
            raise errors.Error(f"{model} cannot be imported.")
        return user_code.load(model) if user_code.is_function(model) else model
    except errors.Error as error:
        raise errors.Error(
            f"{run.model} needs the code that built the network. {error} Name it with "
            "--model, or give the function as model=."
        ) from None


def _rebuilt(run: Trained, encoding: Encoding, model: Any) -> Predictor:
    _function(run, model)
    built = _built(run, encoding, model, run.settings.get("loss"))
    identities = built.identity, built.identity_in_2_14
    if run.digest not in map(federation.digest, identities):
        raise errors.Error(
            f"{user_code.describe(model)} does not build the network that was trained: "
            "its layers or their settings differ. Name that one with --model."
        )
    weights = model_file.weights_beside(run.model)
    try:
        if weights.exists():
            keras_file.load_weights(built.wired.network, weights)
        else:
            weights = run.model
            keras_file.load_inner_weights(built.wired.network, weights)
    except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise errors.Error(f"Cannot load {weights}. {_short(error)}") from None
    return built


def _built(run: Trained, stored: Encoding, model: Any, loss: str | None) -> Predictor:
    settings = Settings(
        model=model,
        loss=loss,
        scaling=run.settings.get("scaling", "auto"),
        predates_format_3=run.settings["predates_format_3"],
    )
    seed = federation.Draw.WEIGHTS.seed(run.settings["seed"])
    with _unsaid():
        built = predictor.build(*_before_wiring(stored), settings, seed)
    if "inputs" not in run.encoding:
        stored = built.encoding.with_values_of(stored)
    return dataclasses.replace(built, encoding=stored)


def _before_wiring(stored: Encoding) -> tuple[Fitted, dict[str, tf.TensorSpec]]:
    """Without the nearly unique columns, which only an input of their name gets."""
    alone = [i.columns[0] for i in stored.inputs.values() if len(i.columns) == 1]
    numbers = {
        name: scale
        for name, scale in stored.numbers.items()
        if name not in alone or scale != Scale(0.0, 1.0) or name not in stored.inputs
    }
    plain = dataclasses.replace(stored, numbers=numbers).with_plain_inputs()
    left_out = dict.fromkeys(set(stored.columns) - set(plain.columns), "")
    numeric = {*stored.numbers, *stored.arrays}
    specs = {
        name: tf.TensorSpec(None, tf.float64 if name in numeric else tf.string)
        for name in [*plain.columns, *left_out]
    }
    return Fitted(plain, left_out), specs


@contextlib.contextmanager
def _unsaid() -> Iterator[None]:
    """The run has told of its choices, and they are no longer open."""
    logger = logging.getLogger("tffrun.apps.training.models")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _short(error: Exception) -> str:
    return textwrap.shorten(errors.describe(error), 300)
