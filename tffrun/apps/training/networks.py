"""The network that --model names: a built-in, a .keras file or a function."""

import contextlib
import inspect
import logging
import math
import random
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import keras

from tffrun import errors
from tffrun.apps.training import user_code
from tffrun.launch import keras_2

_log = logging.getLogger(__name__)

Shape = tuple[int, ...]

# Keras 2.14 has no such settings, and a run that it began must still be recognised.
_LATER_DEFAULTS = {("rng_type", "stateful"), ("softmax_robust_masking", False)}


def _logreg(shape: Shape, outputs: int) -> keras.Model:
    return keras.Sequential(
        [keras.Input(shape), keras.layers.Flatten(), keras.layers.Dense(outputs)]
    )


def _2nn(shape: Shape, outputs: int) -> keras.Model:
    hidden = [keras.layers.Dense(200, "relu") for _ in range(2)]
    return keras.Sequential(
        [
            keras.Input(shape),
            keras.layers.Flatten(),
            *hidden,
            keras.layers.Dense(outputs),
        ]
    )


def _cnn(shape: Shape, outputs: int) -> keras.Model:
    if len(shape) not in (2, 3) or min(shape[:2]) < 4:
        raise errors.Error(
            f"--model=cnn needs images of at least 4x4, but a record has shape {shape}."
        )
    return keras.Sequential(
        [
            keras.Input((*shape, 1)[:3]),
            keras.layers.Conv2D(32, 3, activation="relu"),
            keras.layers.MaxPool2D(),
            keras.layers.Flatten(),
            keras.layers.Dense(64, "relu"),
            keras.layers.Dense(outputs),
        ]
    )


_BUILT_INS = {"logreg": _logreg, "2nn": _2nn, "cnn": _cnn}


def load(model: Any, shape: Shape, outputs: int, seed: int) -> keras.Model:
    """Builds the network with its first weights, and checks that it fits the data."""
    where = f"--model={user_code.describe(model)}"
    with seeded_layers(seed):
        network = _create(model, shape, outputs, where)
        keras_2.check(network)
        if not isinstance(network, keras.Model):
            kind = type(network).__name__
            raise errors.Error(f"{where} must return a tf.keras.Model, not {kind}.")
        if isinstance(network, keras.Sequential) and not network.built:
            network.build((None, *shape))
    _check_fit(network, shape, outputs, where)
    if any(
        isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
        for layer in network.submodules
    ):
        _log.warning(
            "Batch normalisation's moving statistics are not federated: they keep "
            "their first values, which evaluation uses. GroupNormalization needs none."
        )
    return _with_constant_statistics(network)


def clone(network: keras.Model) -> keras.Model:
    """The same layers with new variables, as TFF needs in each graph that it traces."""
    classes = {type(layer).__name__: type(layer) for layer in network.submodules}
    with keras.utils.custom_object_scope(classes):
        return keras.models.clone_model(network)


def layers(network: keras.Model) -> list[keras.layers.Layer]:
    """From first to last, with nested models opened up."""
    return [
        leaf
        for layer in network.layers
        if not isinstance(layer, keras.layers.InputLayer)
        for leaf in (layers(layer) if isinstance(layer, keras.Model) else [layer])
    ]


def identity(model: Any, network: keras.Model) -> list[Any]:
    """The architecture without the names that Keras numbers, and a file's weights."""
    from_file = not user_code.is_function(model) and model not in _BUILT_INS
    return (network.get_weights() if from_file else []) + [
        [
            type(layer).__name__,
            [weight.shape.as_list() for weight in layer.weights],
            sorted(
                (key, value)
                for key, value in layer.get_config().items()
                if isinstance(value, str | int | float)
                and key != "name"
                and (key, value) not in _LATER_DEFAULTS
            ),
        ]
        for layer in layers(network)
    ]


def _create(model: Any, shape: Shape, outputs: int, where: str) -> Any:
    if isinstance(model, keras.Model):
        raise errors.Error("model takes a function that builds a model, or its file.")
    if user_code.is_function(model):
        return _call(user_code.load(model), shape, outputs, where)
    if model in _BUILT_INS:
        return _BUILT_INS[model](shape, outputs)
    path = Path(model).expanduser()
    if path.suffix != ".keras":
        raise errors.Error(
            f"{where} is not {', '.join(_BUILT_INS)}, a .keras file or module:function."
        )
    if not path.is_file():
        raise errors.Error(f"{where}: there is no such file.")
    try:
        return keras.models.load_model(path, compile=False)
    except (OSError, ValueError, TypeError, KeyError, zipfile.BadZipFile) as error:
        raise errors.Error(
            f"{where}: Keras 2 cannot load it: {str(error)[:300]}\nFor a model "
            "from Keras 3 or with layers of your own, use module:function."
        ) from None


def _call(function: Callable[..., Any], shape: Shape, outputs: int, where: str) -> Any:
    for arguments in [(), (shape, outputs)]:
        try:
            inspect.signature(function).bind(*arguments)
        except TypeError:
            continue
        return function(*arguments)
    raise errors.Error(f"{where} must take no arguments, or (input_shape, outputs).")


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


def _check_fit(network: keras.Model, shape: Shape, outputs: int, where: str) -> None:
    if len(network.inputs or ()) != 1 or len(network.outputs) != 1:
        raise errors.Error(
            f"{where} must be a Sequential or functional model with one input, of "
            f"shape {shape}, and one output."
        )
    takes = tuple(network.inputs[0].shape[1:])
    if not _can_reshape(shape, takes):
        raise errors.Error(
            f"{where} takes shape {takes}, but an encoded record has shape {shape}."
        )
    gives = tuple(network.outputs[0].shape[1:])
    if gives != (outputs,) and (gives, outputs) != ((1,), 2):
        raise errors.Error(
            f"{where} gives shape {gives}, but the labels need ({outputs},): an output "
            "for each class in the training and held-out records, or one for a number. "
            "Change the last layer's size, or check --label_column and --task."
        )
    if not network.trainable_weights:
        raise errors.Error(f"{where} has no trainable weights.")


def _can_reshape(shape: Shape, takes: Shape) -> bool:
    """Flattening and unit axes are safe. Other reshapes would scramble an image."""
    if None in takes:
        return tf.TensorShape(takes).is_compatible_with(shape)
    ours, theirs = ([n for n in each if n != 1] for each in (shape, takes))
    flat = len(ours) == 1 or len(theirs) == 1
    return ours == theirs or (flat and math.prod(ours) == math.prod(theirs))


def _with_constant_statistics(network: keras.Model) -> keras.Model:
    """An adapted `Normalization` reads its variables once, before TFF assigns them."""

    def is_adapted(layer: keras.layers.Layer) -> bool:
        return isinstance(layer, keras.layers.Normalization) and bool(layer.weights)

    def replace(layer: keras.layers.Layer) -> keras.layers.Layer:
        if isinstance(layer, keras.Model):
            return _with_constant_statistics(layer)
        if not is_adapted(layer):
            return layer
        mean, variance = (np.asarray(w).tolist() for w in layer.get_weights()[:2])
        return layer.from_config(
            layer.get_config() | {"mean": mean, "variance": variance}
        )

    if not any(map(is_adapted, layers(network))):
        return network
    return keras.models.clone_model(network, clone_function=replace)
