"""Writes a `.keras` file that a later Keras 2 can read, even from Keras 2.14."""

import shutil
import tempfile
import zipfile
from pathlib import Path

import h5py
import tensorflow as tf

from tffrun.apps.training import atomic

_WEIGHTS = "model.weights.h5"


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
