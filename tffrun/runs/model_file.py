"""Saves a model whole where Keras can load that again, and otherwise its weights."""

import dataclasses
import logging
import tempfile
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

from tffrun.modeling import export, keras_file
from tffrun.modeling.networks import Network
from tffrun.records.records import listing
from tffrun.runs import atomic

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Saver:
    """Saves a model in the forms that it can be read back from.

    Attributes:
        network: The user's own part of `model`.
        is_writable: Whether Keras can write `model` to a `.keras` file.
        is_plain: Whether it also loads that without being given any code.
    """

    model: Any
    network: Network
    is_writable: bool = True
    is_plain: bool = True

    def tried(self, example: Any) -> "Saver":
        """Finds those forms out on the network's inputs, and says what fails."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.keras")
            _, unwritable = _attempt(lambda: self._write(path))
            loaded, unreadable = _attempt(lambda: keras_file.load(path))
        if not unreadable and example is not None and not self._agrees(loaded, example):
            unwritable = (
                "it would load as another model. Does a get_config omit something?"
            )
        if unwritable:
            _log.warning(
                "model.keras cannot be written, so the run saves only the network's "
                "weights, as model.weights.h5: %s",
                unwritable,
            )
        elif unreadable:
            own = sorted(self._own_classes)
            _log.warning(
                "Plain Keras cannot load model.keras, so the run also saves the "
                "network's weights, as model.weights.h5. %s",
                f"It has the layers {listing(own)}."
                if own
                else f"Keras says: {unreadable}",
            )
        is_plain = not (unwritable or unreadable)
        return Saver(self.model, self.network, not unwritable, is_plain)

    def save(self, path: Path) -> None:
        if self.is_writable:
            with atomic.replacing(path) as draft:
                self._write(draft)
        if not self.is_plain:
            with atomic.replacing(weights_beside(path)) as draft:
                self.network.model.save_weights(str(draft))

    def copy(self, path: Path, example: Any) -> Any:
        """Returns the model that `save` has just written, or None if Keras cannot."""
        load = self.network.keras.models.load_model
        loaded, failure = _attempt(
            lambda: load(path, self._own_classes, compile=False, safe_mode=False)
        )
        if failure or not self.is_writable:
            return None
        is_same = self.is_plain or (
            example is not None and self._agrees(loaded, example)
        )
        return loaded if is_same else None

    @property
    def _own_classes(self) -> dict[str, type]:
        kinds = map(type, self.network.layers)
        return {
            k.__name__: k
            for k in kinds
            if "keras" not in k.__module__.partition(".")[0]
        }

    def _agrees(self, loaded: Any, example: Any) -> bool:
        ours, theirs = self.network.model, export.network_in(loaded)
        first, again, second = (_flat(model(example)) for model in (ours, ours, theirs))
        is_random = not np.array_equal(first, again, equal_nan=True)
        return is_random or np.allclose(first, second, 1e-3, 1e-4, equal_nan=True)

    def _write(self, path: Path) -> None:
        """Leaves out what the network was compiled with, which may need its code."""
        with mock.patch.dict(vars(self.network.model), get_compile_config=lambda: None):
            keras_file.save(self.model, path)


def weights_beside(path: Path) -> Path:
    return path.with_suffix(".weights.h5")


def _attempt(step: Callable[[], Any]) -> tuple[Any, str]:
    """The result, or else what went wrong."""
    try:
        return step(), ""
    except Exception as error:  # A layer's own code may raise anything.
        return None, textwrap.shorten(f"{type(error).__name__}: {error}", 200)


def _flat(outputs: Any) -> np.ndarray:
    return np.concatenate([np.ravel(x).astype(float) for x in tf.nest.flatten(outputs)])
