"""Builds a run's network again, wired as the run has stored."""

import contextlib
import dataclasses
import textwrap
import zipfile
from pathlib import Path
from typing import Any

from tffrun import errors
from tffrun.modeling import (
    digests,
    export,
    keras_file,
    loading,
    networks,
    predictor,
    user_code,
)
from tffrun.modeling.encoding import Encoding
from tffrun.modeling.options import COMPILED, DEFAULT, ModelOptions
from tffrun.modeling.outputs import Range
from tffrun.modeling.predictor import Predictor
from tffrun.records.records import digest
from tffrun.runs import code, migrations, model_file
from tffrun.runs.run_folder import Record
from tffrun.runs.seeds import Draw


def encoding_of(record: Record) -> Encoding:
    try:
        return Encoding.from_json(record.encoding or {})
    except (LookupError, TypeError, AttributeError) as error:
        raise errors.Error(
            f"The run's encoding.json is damaged. {_short(error)}"
        ) from None


def digests_of(
    built: Predictor, options: ModelOptions, stored: str = ""
) -> dict[str, str]:
    """Returns what tells a network from others. `stored` is a run's digest `model`."""
    model, network = options.model, built.wired.network
    is_ours = loading.is_built_in(model)
    is_file = not (
        is_ours or user_code.is_function(model) or isinstance(model, user_code.Given)
    )
    if options.as_in_fit:
        parts = [w.numpy() if is_file else list(w.shape) for w in network.weights]
        found = {"model": digest([model if is_ours else "", *parts])}
    else:
        found = {"model": migrations.network_digest(network.model, is_file, stored)}
    if is_ours:
        return found
    found |= {
        code.VERSIONS: digests.versions(),
        "inference": digests.of_trace(built.inference),
    }
    return (
        found if is_file else found | {code.FIRST_WEIGHTS: digests.of_weights(network)}
    )


def with_first_weights(record: Record, options: ModelOptions) -> Predictor:
    """Builds the model for the run's encoding. Its digests tell if it is the run's."""
    encoding, stored = encoding_of(record), record.digests["model"]
    # A function may have been called with fewer outputs than the run has stored.
    for outputs in migrations.other_outputs(record.encoding or {}):
        with contextlib.suppress(errors.Error):
            built = _built(
                record, dataclasses.replace(encoding, outputs=outputs), options
            )
            if digests_of(built, options, stored)["model"] == stored:
                return built
    return _built(record, encoding, options)


def trained(record: Record, path: Path, model: Any, *, wants_loss: bool) -> Predictor:
    """Loads the model at `path`. `model` stands in for --model, if code is needed.

    The file has no loss of the model's own. That comes from the code, if it is there.
    """
    options = record.choices.config(
        ModelOptions,
        record.settings,
        model=model or record.settings["model"],
        metrics=(),
    )
    if has_own_loss(record) and not (wants_loss and _can_import(options.loss)):
        options = dataclasses.replace(options, loss=DEFAULT)
    has_weights = model_file.weights_beside(path).exists()
    if has_weights or (saved := _loaded(path, options.model)) is None:
        return _with_weights(record, path, options)

    network = export.network_in(saved)
    if has_own_loss(record) and options.loss != DEFAULT:
        with contextlib.suppress(errors.Error):  # Predictions do without it.
            built = _from_code(record, path, options)
            built.wired.network.model.set_weights(network.get_weights())
            return built
        options = dataclasses.replace(options, loss=DEFAULT)
    encoding = encoding_of(record)
    if not encoding.gives:  # Trained weights would mislead `outputs.output_range`.
        are_logits = type(saved.layers[-1]).__name__ == "Activation"
        gives = Range.ANY if are_logits or not encoding.target.classes else Range.UNIT
        encoding = dataclasses.replace(encoding, gives=[gives.name] * 2)
    return _built(
        record, encoding, dataclasses.replace(options, model=user_code.Given(network))
    )


def has_own_loss(record: Record) -> bool:
    return (
        bool((record.encoding or {}).get("dtype"))
        or record.settings["loss"] == COMPILED
    )


def _built(record: Record, encoding: Encoding, options: ModelOptions) -> Predictor:
    return predictor.build(
        encoding, options, Draw.WEIGHTS.seed(record.settings["seed"])
    )


def _loaded(path: Path, model: Any) -> Any:
    """Returns None if only the code can build it, as for a Lambda layer."""
    try:
        try:
            return keras_file.load(path)
        except (TypeError, ValueError):
            if not user_code.is_function(model):
                raise
        _import(path, model)  # Its module may register layers with Keras.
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


def _from_code(record: Record, path: Path, options: ModelOptions) -> Predictor:
    _import(path, options.model)
    built, stored = with_first_weights(record, options), record.digests
    now = digests_of(built, options, stored["model"])
    now.pop(code.FIRST_WEIGHTS, None)
    if now["model"] != stored["model"] or code.changes(stored, now):
        raise errors.Error(
            f"{user_code.describe(options.model)} does not build the network that was "
            "trained: it computes something else. Name that one with --model."
        )
    return built


def _with_weights(record: Record, path: Path, options: ModelOptions) -> Predictor:
    built = _from_code(record, path, options)
    try:
        if (weights := model_file.weights_beside(path)).exists():
            keras_file.load_weights(built.wired.network.model, weights)
        else:
            keras_file.load_inner_weights(built.wired.network.model, weights := path)
    except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise errors.Error(f"Cannot load {weights}. {_short(error)}") from None
    return built


def _can_import(function: Any) -> bool:
    try:
        _import(Path(), function)
    except errors.Error:
        return False
    return True


def _import(path: Path, model: Any) -> None:
    try:
        if isinstance(model, str) and (model.startswith("__main__:") or "<" in model):
            raise errors.Error(f"{model} cannot be imported.")
        if user_code.is_function(model):
            with networks.on_tensorflow():
                user_code.load(model)
    except errors.Error as error:
        raise errors.Error(
            f"{path} needs the code that built the network. {error} Name it with "
            "--model, or give the function as model=."
        ) from None


def _short(error: Exception) -> str:
    return textwrap.shorten(errors.describe(error), 300)
