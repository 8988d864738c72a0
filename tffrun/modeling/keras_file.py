"""Writes `.keras` files, and reads those of Keras 3, Keras 2 and Keras 2.14.

Keras stores a layer's weights under the first path of attributes by which it reaches
the layer. Keras 2.14, which earlier releases used, tried the attributes in another
order than today's does, so today's does not find its weights or its vocabularies.
"""

import contextlib
import json
import posixpath
import re
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import tf_keras as keras
from tf_keras.src.saving import saving_lib, serialization_lib
from tf_keras.src.utils.generic_utils import to_snake_case

from tffrun.modeling import networks

_CONFIG = "config.json"
_METADATA = "metadata.json"
_WEIGHTS = "model.weights.h5"
_LAYERS_IN_2_14 = "_layer_checkpoint_dependencies"
_SKIPPED_IN_2_14 = saving_lib.ATTR_SKIPLIST - {_LAYERS_IN_2_14}
_STORED_TYPES = (keras.layers.Layer, keras.losses.Loss, keras.optimizers.Optimizer)


def save(model: keras.Model, path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model.save(plain := Path(folder, "model.keras"))
        with zipfile.ZipFile(plain) as stored:
            _repack(stored, path, stored.read(_CONFIG))


def load(path: Path, *, compiled: bool = False) -> Any:
    """Loads a file or a SavedModel with the Keras that wrote it."""
    if (version := _version(path)) >= (3,):
        return networks.keras_api(3).saving.load_model(path, compile=compiled)
    if not zipfile.is_zipfile(path):
        return keras.models.load_model(str(path), compile=compiled)
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(path) as stored:
        config = json.loads(stored.read(_CONFIG), object_hook=_with_todays_module)
        if version <= (2, 14):
            if not compiled:
                config["compile_config"] = None
            with serialization_lib.ObjectSharingScope():
                model = keras.saving.deserialize_keras_object(config, safe_mode=True)
            stored.extractall(folder)
            _load_as_2_14(model, Path(folder, _WEIGHTS), Path(folder, "assets"))
            return model
        copy = Path(folder, "model.keras")
        _repack(stored, copy, json.dumps(config).encode())
        return keras.models.load_model(copy, compile=compiled)


def _repack(stored: zipfile.ZipFile, path: Path, config: bytes) -> None:
    """Copies an archive with another config, in a form that every Python reads right.

    Keras extracts a vocabulary while it has the weights open. Early releases of Python
    3.12 and 3.13 then seek to the wrong place, unless the weights count as compressed.
    """
    has_assets = any(name.startswith("assets/") for name in stored.namelist())
    method = zipfile.ZIP_DEFLATED if has_assets else zipfile.ZIP_STORED
    with zipfile.ZipFile(path, "w", method, compresslevel=0) as archive:
        for name in stored.namelist():
            archive.writestr(name, config if name == _CONFIG else stored.read(name))


def load_weights(network: keras.Model, path: Path) -> None:
    """Loads a `.weights.h5` file that the network's own version of Keras wrote."""
    # Such a file names no version, so its paths have to tell.
    with h5py.File(path) as file:
        has_paths_of_2_14 = networks.version_of(network) == 2 and all(
            where in file
            for where, part in _paths_in_2_14(network)
            if where and getattr(part, "weights", None)
        )
    if has_paths_of_2_14:
        _load_as_2_14(network, path, assets=None)
    else:
        network.load_weights(str(path))


def load_inner_weights(network: keras.Model, path: Path) -> None:
    """Loads the weights of the one network inside the model of a `.keras` file."""
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(path) as stored:
        weights = Path(stored.extract(_WEIGHTS, folder))
        name = to_snake_case(type(network).__name__)
        if _version(path) <= (2, 14):
            _load_as_2_14(network, weights, None, f"{_LAYERS_IN_2_14}/{name}")
            return
        with contextlib.closing(saving_lib.H5IOStore(str(weights))) as store:
            saving_lib._load_state(
                network, store, None, f"layers/{name}", visited_trackables=set()
            )


def _version(path: Path) -> tuple[int, ...]:
    """Returns that of the Keras that wrote a model. Only Keras 2 may leave it out."""
    version = keras.__version__
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as stored:
            if _METADATA in stored.namelist():
                version = json.loads(stored.read(_METADATA))["keras_version"]
    elif h5py.is_hdf5(path):
        with h5py.File(path) as file:
            version = file.attrs.get("keras_version", version)
    return tuple(map(int, re.findall(r"\d+", str(version))[:2]))


def _with_todays_module(part: dict[str, Any]) -> dict[str, Any]:
    """Keras 2 was the package `keras` before it was `tf_keras`."""
    if isinstance(part.get("module"), str):
        part["module"] = re.sub(r"^keras(?=\.src\.)", "tf_keras", part["module"])
    return part


def _load_as_2_14(
    model: keras.Model, weights: Path, assets: Path | None, root: str = ""
) -> None:
    with contextlib.closing(saving_lib.H5IOStore(str(weights), mode="r")) as store:
        for where, part in _paths_in_2_14(model, root):
            if hasattr(part, "load_own_variables"):
                part.load_own_variables(store.get(where))
            if assets and hasattr(part, "load_assets"):
                part.load_assets(str(assets / where))


def _paths_in_2_14(model: keras.Model, root: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the model and each of its parts, with the path that Keras 2.14 used."""
    seen = {}  # It holds the parts, so that no id is used twice.

    def is_new(value: Any) -> bool:
        return isinstance(value, _STORED_TYPES) and id(value) not in seen

    def visit(part: Any, where: str) -> Iterator[tuple[str, Any]]:
        seen[id(part)] = part
        yield where, part
        for name, value in _attributes_in_2_14(part):
            if is_new(value):
                yield from visit(value, posixpath.join(where, name))
            elif isinstance(value, list | tuple | set | dict):
                yield from visit_items(value, posixpath.join(where, name))

    def visit_items(items: Any, where: str) -> Iterator[tuple[str, Any]]:
        """Items are named for their classes: `dense`, `dense_1` and so on."""
        counts: dict[str, int] = {}
        for item in items.values() if isinstance(items, dict) else items:
            if is_new(item):
                kind = to_snake_case(type(item).__name__)
                earlier = counts.get(kind, 0)
                counts[kind] = earlier + 1
                name = f"{kind}_{earlier}" if earlier else kind
                yield from visit(item, posixpath.join(where, name))

    return visit(model, root)


def _attributes_in_2_14(part: Any) -> Iterator[tuple[str, Any]]:
    for name in dir(part):
        if name.startswith("__") or name in _SKIPPED_IN_2_14:
            continue
        try:
            value = getattr(part, name)
        except Exception:  # A property may raise anything, and Keras passed over it.
            continue
        yield name, value
