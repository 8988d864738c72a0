"""Writes a `.keras` file that Keras 2.14 and the later Keras 2 can both read."""

import shutil
import tempfile
import zipfile
from pathlib import Path

import h5py
import tensorflow as tf

from tffrun.apps.training import atomic

_WEIGHTS = "model.weights.h5"
# Keras 2.14 looks for a model's layers under the first name, and later ones the second.
_NAMES = {"_layer_checkpoint_dependencies", "layers"}


def save(model: tf.keras.Model, path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder, atomic.replacing(path) as draft:
        model.save(draft)
        shutil.unpack_archive(draft, folder, "zip")
        with h5py.File(Path(folder, _WEIGHTS), "r+") as weights:
            _give_both_names(weights)
        with zipfile.ZipFile(draft, "w") as archive:
            for file in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
                archive.write(file, file.relative_to(folder))


def _give_both_names(group: h5py.Group) -> None:
    for name, child in list(group.items()):
        if isinstance(child, h5py.Group):
            _give_both_names(child)
            if name in _NAMES:
                for other in _NAMES - set(group):
                    group[other] = child  # A link, and not a copy.
