"""One interface to a model of Keras 2 and a model of Keras 3.

Keras 2 is the package `tf_keras`, and Keras 3 is `keras`. Their layers are built and
called alike. `Network` has all else in which they differ for the trainer.
"""

import abc
import contextlib
import dataclasses
import importlib
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, ClassVar

import tensorflow as tf

from tffrun import errors
from tffrun.launch import startup

_BACKEND = "KERAS_BACKEND"


@dataclasses.dataclass(frozen=True)
class Network(abc.ABC):
    """A Keras model, whose variables it gives as TensorFlow's."""

    version: ClassVar[int]

    model: Any

    @property
    def keras(self) -> Any:
        return keras_api(self.version)

    @property
    def trainable(self) -> list[tf.Variable]:
        return self.variables(self.model.trainable_weights)

    @property
    def non_trainable(self) -> list[tf.Variable]:
        return self.variables(self.model.non_trainable_weights)

    @property
    def weights(self) -> list[tf.Variable]:
        return [*self.trainable, *self.non_trainable]

    @property
    def layers(self) -> list[Any]:
        """The model and all the layers in it, however deep."""
        return list(self.model._flatten_layers())

    @property
    def inputs(self) -> Any:
        """Its symbolic inputs as they are nested, or None if it declares none."""
        # A Sequential model of Keras 3 has them in an inner model.
        model = getattr(self.model, "_functional", None) or self.model
        return model.input if getattr(model, "inputs", None) else None

    @property
    def seeds(self) -> list[Any]:
        """The states of the generators that `drawing_from` stands in for."""
        return []

    def drawing_from(self, seeds: list[tf.Tensor]) -> contextlib.AbstractContextManager:
        """In the block, its layers draw from these states and leave their own alone."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def variables(self, weights: list[Any]) -> list[tf.Variable]:
        """Takes a list of Keras's, and leaves out what is no weight."""

    @property
    @abc.abstractmethod
    def is_compiled(self) -> bool: ...

    @abc.abstractmethod
    def loss(self, x: Any, y: Any, outputs: Any, weights: Any, training: bool) -> Any:
        """Returns the loss that `fit` would compute, with the layers' penalties."""

    @abc.abstractmethod
    def update_metrics(self, y: Any, outputs: Any, weights: Any) -> None:
        """Adds a batch to the metrics that the model was compiled with."""


class _Keras2(Network):
    version = 2

    def variables(self, weights: list[Any]) -> list[tf.Variable]:
        """Keras 2 also lists vocabularies, and the states of random generators."""
        return [w for w in weights if isinstance(w, tf.Variable) and not is_seed(w)]

    @property
    def is_compiled(self) -> bool:
        return self.model.compiled_loss is not None

    def loss(self, x: Any, y: Any, outputs: Any, weights: Any, training: bool) -> Any:
        return self.model.compute_loss(x, y, outputs, weights)

    def update_metrics(self, y: Any, outputs: Any, weights: Any) -> None:
        if self.model.compiled_metrics is not None:
            self.model.compiled_metrics.update_state(y, outputs, weights)


class _Keras3(Network):
    version = 3

    @property
    def seeds(self) -> list[Any]:
        return [
            each for each in self.model.non_trainable_variables if is_seed(each.value)
        ]

    def drawing_from(self, seeds: list[tf.Tensor]) -> contextlib.AbstractContextManager:
        if not seeds:
            return contextlib.nullcontext()
        pairs = zip(self.seeds, seeds, strict=True)
        states = [(own, tf.cast(seed, own.dtype)) for own, seed in pairs]
        return self.keras.StatelessScope(states, collect_losses=True)

    def variables(self, weights: list[Any]) -> list[tf.Variable]:
        return [weight.value for weight in weights]

    @property
    def is_compiled(self) -> bool:
        return self.model.compiled

    def loss(self, x: Any, y: Any, outputs: Any, weights: Any, training: bool) -> Any:
        return self.model._compute_loss(x, y, outputs, weights, training)

    def update_metrics(self, y: Any, outputs: Any, weights: Any) -> None:
        if self.model._compile_metrics is not None:
            self.model._compile_metrics.update_state(y, outputs, weights)


def of(model: Any) -> Network:
    return {2: _Keras2, 3: _Keras3}[version_of(model) or 2](model)


def version_of(value: Any) -> int | None:
    """Returns the version of Keras that an object's class is from, if any."""
    packages = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    return 3 if "keras" in packages else 2 if "tf_keras" in packages else None


def keras_api(version: int) -> ModuleType:
    name = "keras" if version == 3 else "tf_keras"
    if name not in sys.modules:
        with on_tensorflow(), startup.hiding("jax"):  # It is slow, and not needed.
            importlib.import_module(name)
    keras = importlib.import_module(name)
    if (backend := keras.backend.backend()) != "tensorflow":
        raise errors.Error(
            f"Keras 3 runs on {backend} here, and TFF needs it on TensorFlow. Set "
            "KERAS_BACKEND=tensorflow before Keras is imported."
        )
    return keras


@contextlib.contextmanager
def on_tensorflow() -> Iterator[None]:
    """Keras 3 takes this backend if it is first imported in the block."""
    before, os.environ[_BACKEND] = os.environ.get(_BACKEND), "tensorflow"
    try:
        yield
    finally:
        os.environ.pop(_BACKEND, None)
        os.environ.update({} if before is None else {_BACKEND: before})


@contextlib.contextmanager
def in_single_precision(keras: Any) -> Iterator[None]:
    """Keeps the user's global policy of mixed precision from layers of ours."""
    policy = keras.mixed_precision.global_policy()
    keras.mixed_precision.set_global_policy("float32")
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy(policy)


def named_input(keras: Any, name: str, shape: Any, dtype: str = "float32") -> Any:
    """Keras 3 wants an input to have the name of its key, which cannot have a slash."""
    is_named = keras.__name__ == "keras" and "/" not in name
    return keras.Input(shape, dtype=dtype, name=name if is_named else None)


def is_seed(variable: tf.Variable) -> bool:
    """Whether it is the state of a random generator of TensorFlow's or Keras 3's."""
    name = variable.name
    return variable.dtype.is_integer and (
        "StateVar" in name or "seed_generator_state" in name
    )
