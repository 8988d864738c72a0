"""Writes and reads `.keras` files across the versions of Keras 2."""

import json
import re
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import h5py
from tensorflow import keras

from tffrun.apps.training import atomic

_CONFIG, _WEIGHTS = "config.json", "model.weights.h5"
# Where Keras 2.14 and later ones look for the weights of a model's layers.
_LAYERS = ("_layer_checkpoint_dependencies", "layers")
# Keras 2.14 has no such settings.
LATER_DEFAULTS = [
    ("optional", False),
    ("rng_type", "stateful"),
    ("softmax_robust_masking", False),
]


def save(model: keras.Model, path: Path) -> None:
    """A later Keras 2 can read it as it is, even from Keras 2.14."""
    with tempfile.TemporaryDirectory() as folder, atomic.replacing(path) as draft:
        model.save(draft)
        shutil.unpack_archive(draft, folder, "zip")
        with h5py.File(Path(folder, _WEIGHTS), "r+") as weights:
            _link(weights)
        with zipfile.ZipFile(draft, "w") as archive:
            for file in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
                archive.write(file, file.relative_to(folder))


def load(path: Path, *, compiled: bool = False) -> keras.Model:
    """Whichever Keras 2 wrote the file. It is left as it is."""
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(path) as stored:
        weights = stored.extract(_WEIGHTS, folder)
        with h5py.File(weights, "r+") as file:
            _link(file)
        config = json.loads(stored.read(_CONFIG), object_hook=_for_this_keras)
        copy = Path(folder, "model.keras")
        with zipfile.ZipFile(copy, "w") as archive:
            archive.write(weights, _WEIGHTS)
            archive.writestr(_CONFIG, json.dumps(config))
            for name in set(stored.namelist()) - {_CONFIG, _WEIGHTS}:
                for spelling in _spellings(name):
                    archive.writestr(spelling, stored.read(name))
        return keras.models.load_model(copy, compile=compiled)


def _link(group: h5py.Group) -> None:
    for name, child in list(group.items()):
        if isinstance(child, h5py.Group):
            _link(child)
            for other in _LAYERS if name in _LAYERS else ():
                if other not in group:
                    group[other] = child  # A link, and not a copy.


def _spellings(name: str) -> set[str]:
    """Of the path of an asset, such as a vocabulary."""
    return {re.sub(f"(?<=/)({'|'.join(_LAYERS)})(?=/)", new, name) for new in _LAYERS}


def _for_this_keras(part: dict[str, Any]) -> dict[str, Any]:
    package = keras.Model.__module__.partition(".")[0]
    if isinstance(part.get("module"), str):
        part["module"] = re.sub(r"^(tf_)?keras(?=\.src\.)", package, part["module"])
    if package == "keras":
        return {key: v for key, v in part.items() if (key, v) not in LATER_DEFAULTS}
    return part
