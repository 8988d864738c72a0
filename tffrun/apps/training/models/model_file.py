"""Writes a `.keras` file that a later Keras 2 can read, even from Keras 2.14."""

import dataclasses
import logging
import shutil
import tempfile
import textwrap
import zipfile
from collections.abc import Callable
from pathlib import Path

import h5py
import tensorflow as tf

from tffrun.apps.training import atomic

_log = logging.getLogger(__name__)

_WEIGHTS = "model.weights.h5"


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

    def tried(self) -> "Saver":
        """Finds out which forms those are, and says so unless all is well."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.keras")
            unwritable = _failure(lambda: self.model.save(path))
            unreadable = unwritable or _failure(
                lambda: tf.keras.models.load_model(path)
            )
        if unwritable:
            _log.warning(
                "model.keras cannot be written, so the run saves only the network's "
                "weights, as model.weights.h5. Keras says: %s",
                unwritable,
            )
        elif unreadable:
            _log.warning(
                "Keras will load model.keras only with your own code, if at all, so "
                "the run also saves the network's weights, as model.weights.h5. Keras "
                "says: %s",
                unreadable,
            )
        return Saver(self.model, self.network, not unwritable, not unreadable)

    def save(self, path: Path) -> None:
        if self.is_writable:
            save(self.model, path)
        if not self.is_plain:
            with atomic.replacing(weights_beside(path)) as draft:
                self.network.save_weights(str(draft))


def weights_beside(path: Path) -> Path:
    return path.with_suffix(".weights.h5")


def _failure(attempt: Callable[[], object]) -> str:
    try:
        attempt()
    except Exception as error:  # A layer's own code may raise anything.
        return textwrap.shorten(f"{type(error).__name__}: {error}", 200)
    return ""


def save(model: tf.keras.Model, path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder, atomic.replacing(path) as draft:
        model.save(draft)
        shutil.unpack_archive(draft, folder, "zip")
        with h5py.File(Path(folder, _WEIGHTS), "r+") as weights:
            _link_layers(weights)
        with zipfile.ZipFile(draft, "w") as archive:
            for file in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
                archive.write(file, file.relative_to(folder))


def _link_layers(group: h5py.Group) -> None:
    """Gives a model's layers the name under which Keras looks for them after 2.14."""
    for name, child in list(group.items()):
        if isinstance(child, h5py.Group):
            _link_layers(child)
            if name == "_layer_checkpoint_dependencies" and "layers" not in group:
                group["layers"] = child  # A link, and not a copy.
