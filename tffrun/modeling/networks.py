"""The network that --model names: a built-in, a saved model or a function."""

import contextlib
import inspect
import random
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tensorflow import keras

from tffrun import errors
from tffrun.launch import keras_2
from tffrun.modeling import built_in, keras_file, user_code
from tffrun.modeling.encoding import Encoding
from tffrun.records.records import digest

_SUFFIXES = (".keras", ".h5", ".hdf5")
_UNREADABLE = (OSError, ValueError, TypeError, KeyError, zipfile.BadZipFile)
# Keras 2.14 had no such settings, so the digests that runs have stored leave them out.
_LATER_DEFAULTS = [
    ("optional", False),
    ("rng_type", "stateful"),
    ("softmax_robust_masking", False),
]


def load(model: Any, encoding: Encoding, *, compiled: bool = False) -> keras.Model:
    """`compiled` also reads what a saved model was compiled with."""
    network = _create(model, encoding.as_offered(), compiled)
    keras_2.check(network)
    if not isinstance(network, keras.Model):
        kind = type(network).__name__
        raise errors.Error(f"{flag(model)} must return a tf.keras.Model, not {kind}.")
    if network.stateful:
        raise errors.Error(
            f"{flag(model)} carries state from one batch to the next, but records are "
            "shuffled. Build it without stateful=True."
        )
    return network


def flag(model: Any) -> str:
    return f"--model={user_code.describe(model)}"


def is_built_in(model: Any) -> bool:
    return isinstance(model, str) and model in built_in.NAMES


@contextlib.contextmanager
def seeded_layers(seed: int) -> Iterator[None]:
    """Keras draws the seeds of initialisers and of augmenting layers from `random`.

    TensorFlow's global seed stays unset: it would fix DP noise, and give every client
    and round the same dropout masks.
    """
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)


def layers(network: keras.Model) -> list[keras.layers.Layer]:
    """From first to last, with nested models opened up."""
    return [
        leaf
        for layer in network.layers
        if not isinstance(layer, keras.layers.InputLayer)
        for leaf in (layers(layer) if isinstance(layer, keras.Model) else [layer])
    ]


def identity(
    model: Any,
    network: keras.Model,
    config_of: Callable[[Any, dict], dict] | None = None,
) -> str:
    """Hashes the architecture without Keras's numbered names, and a file's weights.

    `config_of` takes a layer and its config, and gives the config to use in its place.
    """
    from_file = not user_code.is_function(model) and not is_built_in(model)
    leaves = layers(network)
    adapted = {id(w) for layer in leaves if _is_adapted(layer) for w in layer.weights}
    values = zip(network.weights, network.get_weights(), strict=False)
    parts = [value for w, value in values if id(w) not in adapted] if from_file else []
    parts += [_described(layer, config_of) for layer in leaves]
    in_layers = {id(weight) for layer in leaves for weight in layer.weights}
    parts += [list(w.shape) for w in network.weights if id(w) not in in_layers]
    return digest(parts)


def _is_adapted(layer: keras.layers.Layer) -> bool:
    return isinstance(layer, keras.layers.Normalization) and bool(layer.weights)


def _described(layer: keras.layers.Layer, config_of: Any) -> list[Any]:
    weights, config = layer.weights, {}
    with contextlib.suppress(NotImplementedError):
        config = layer.get_config()
    if config_of:
        config = config_of(layer, config)
    if _is_adapted(layer):  # It computes with constants, as if it had been given them.
        mean, variance = (np.asarray(w).tolist() for w in layer.get_weights()[:2])
        weights, config = [], config | {"mean": mean, "variance": variance}
    settings = [
        (key, value)
        for key, value in config.items()
        if isinstance(value, str | int | float)
        and key != "name"
        and (key, value) not in _LATER_DEFAULTS
    ]
    shapes = [list(getattr(weight, "shape", ())) for weight in weights]
    return [type(layer).__name__, shapes, sorted(settings)]


def _create(model: Any, encoding: Encoding, compiled: bool) -> Any:
    if isinstance(model, keras.Model):
        raise errors.Error("model takes a function that builds a model, or its file.")
    if user_code.is_function(model):
        return _call(user_code.load(model), encoding, flag(model))
    if is_built_in(model):
        return built_in.build(model, encoding)
    path = Path(model).expanduser()
    if path.suffix.lower() not in _SUFFIXES and not (path / "saved_model.pb").exists():
        raise errors.Error(
            f"{flag(model)} is not {', '.join(built_in.NAMES)}, a .keras or .h5 file, "
            "a SavedModel's folder or module:function."
        )
    if not path.exists():
        raise errors.Error(f"{flag(model)}: there is no such file.")
    try:
        if path.suffix.lower() == ".keras" and zipfile.is_zipfile(path):
            return keras_file.load(path, compiled=compiled)
        return keras.models.load_model(str(path), compile=compiled)
    except _UNREADABLE as error:
        raise errors.Error(
            f"{flag(model)}: Keras 2 cannot load it: {str(error)[:300]}\nFor weights "
            "alone, a model from Keras 3 or one with layers of your own, give "
            "module:function, and load it there."
        ) from None


def _call(function: Callable[..., Any], encoding: Encoding, where: str) -> Any:
    signature = inspect.signature(function)
    sizes = [len(text.vocabulary) for text in encoding.texts.values()]
    wants_size = sizes and "vocabulary_size" in signature.parameters
    keywords = {"vocabulary_size": max(sizes)} if wants_size else {}
    for arguments in [(), (encoding.input_shape, encoding.outputs)]:
        try:
            signature.bind(*arguments, **keywords)
        except TypeError:
            continue
        return function(*arguments, **keywords)
    raise errors.Error(
        f"{where} must take no arguments, or (input_shape, outputs). With --tokenize "
        "it may also take vocabulary_size."
    )
