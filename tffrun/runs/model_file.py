"""Saves a model whole where Keras can load that again, and otherwise its weights."""

import dataclasses
import logging
import tempfile
import textwrap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun.modeling import keras_file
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

    model: tf.keras.Model
    network: tf.keras.Model
    is_writable: bool = True
    is_plain: bool = True

    def tried(self, example: Mapping[str, tf.Tensor] | None) -> "Saver":
        """Finds those forms out on raw records, and says so unless all is well."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.keras")
            _, unwritable = _attempt(lambda: keras_file.save(self.model, path))
            loaded, unreadable = _attempt(lambda: tf.keras.models.load_model(path))
        if not unreadable and example and not _agree(self.model, loaded, example):
            unwritable = (
                "it would load as another model. Does a get_config omit something?"
            )
        kinds = {type(each) for each in [self.network, *self.network.submodules]}
        own = sorted(
            k.__name__ for k in kinds if "keras" not in k.__module__.partition(".")[0]
        )
        cause = f"It has the layers {listing(own)}." if own and not unwritable else ""
        if unwritable:
            _log.warning(
                "model.keras cannot be written, so the run saves only the network's "
                "weights, as model.weights.h5: %s",
                unwritable,
            )
        elif unreadable:
            _log.warning(
                "Plain Keras cannot load model.keras, so the run also saves the "
                "network's weights, as model.weights.h5. %s",
                cause or f"Keras says: {unreadable}",
            )
        return Saver(
            self.model, self.network, not unwritable, not (unwritable or unreadable)
        )

    def save(self, path: Path) -> None:
        if self.is_writable:
            with atomic.replacing(path) as draft:
                keras_file.save(self.model, draft)
        if not self.is_plain:
            with atomic.replacing(weights_beside(path)) as draft:
                self.network.save_weights(str(draft))


def weights_beside(path: Path) -> Path:
    return path.with_suffix(".weights.h5")


def _attempt(step: Callable[[], Any]) -> tuple[Any, str]:
    """The result, or else what went wrong."""
    try:
        return step(), ""
    except Exception as error:  # A layer's own code may raise anything.
        return None, textwrap.shorten(f"{type(error).__name__}: {error}", 200)


def _agree(
    one: tf.keras.Model, other: tf.keras.Model, example: Mapping[str, tf.Tensor]
) -> bool:
    is_named = isinstance(one.input, dict)
    raw = (
        {n: example[n] for n in one.input} if is_named else next(iter(example.values()))
    )
    first, again, second = (np.asarray(model(raw)) for model in (one, one, other))
    is_random = not np.array_equal(first, again, equal_nan=True)
    return is_random or np.allclose(first, second, 1e-3, 1e-5, equal_nan=True)
