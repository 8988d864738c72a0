"""Loads a run's `.keras` file, whichever Keras 2 wrote it, and leaves it as it is."""

import json
import re
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import h5py
from tensorflow import keras

_CONFIG, _WEIGHTS = "config.json", "model.weights.h5"
# Where Keras 2.14 and later ones look for the weights of a model's layers.
_LAYERS = ("_layer_checkpoint_dependencies", "layers")
_UNKNOWN_TO_2_14 = [
    ("optional", False),
    ("rng_type", "stateful"),
    ("softmax_robust_masking", False),
]


def load(path: Path) -> keras.Model:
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
        return keras.models.load_model(copy, compile=False)


def _link(group: h5py.Group) -> None:
    for name, child in list(group.items()):
        if isinstance(child, h5py.Group):
            _link(child)
            for other in _LAYERS if name in _LAYERS else ():
                if other not in group:
                    group[other] = child


def _spellings(name: str) -> set[str]:
    """Of the path of an asset, such as a vocabulary."""
    return {re.sub(f"(?<=/)({'|'.join(_LAYERS)})(?=/)", new, name) for new in _LAYERS}


def _for_this_keras(part: dict[str, Any]) -> dict[str, Any]:
    package = keras.Model.__module__.partition(".")[0]
    if isinstance(part.get("module"), str):
        part["module"] = re.sub(r"^(tf_)?keras(?=\.src\.)", package, part["module"])
    if package == "keras":
        return {key: v for key, v in part.items() if (key, v) not in _UNKNOWN_TO_2_14}
    return part
