"""Files that today's Keras wrote. `tests/stored` has those of Keras 2.14."""

import shutil
import zipfile

import h5py
import numpy as np
import pytest
from tensorflow import keras

from tffrun.modeling import keras_file


def network():
    x = keras.Input([2])
    return keras.Model(x, keras.layers.Dense(1)(keras.layers.Dense(3)(x)))


@pytest.fixture
def saved(tmp_path):
    """The network inside the model that is saved as model.keras."""
    inner, x = network(), keras.Input([2])
    keras_file.save(keras.Model(x, inner(x)), tmp_path / "model.keras")
    shutil.unpack_archive(tmp_path / "model.keras", tmp_path / "parts", "zip")
    return inner


def pack(folder):
    with zipfile.ZipFile(folder / "edited.keras", "w") as archive:
        for part in (folder / "parts").iterdir():
            archive.write(part, part.name)
    return folder / "edited.keras"


def test_the_inner_networks_weights_load_into_a_new_one(saved, tmp_path):
    rebuilt = network()

    keras_file.load_inner_weights(rebuilt, tmp_path / "model.keras")

    np.testing.assert_equal(rebuilt.get_weights(), saved.get_weights())


@pytest.mark.usefixtures("saved")
def test_weights_that_link_to_another_file_are_refused(tmp_path):
    weights = tmp_path / "parts/model.weights.h5"
    other = shutil.copy(weights, tmp_path / "other.h5")
    with h5py.File(weights, "r+") as file:
        del file["layers/functional"]
        file["layers/functional"] = h5py.ExternalLink(other, "layers/functional")

    with pytest.raises(ValueError, match="ExternalLink"):
        keras_file.load_inner_weights(network(), pack(tmp_path))


def test_a_file_without_metadata_loads_as_in_plain_keras(saved, tmp_path):
    (tmp_path / "parts/metadata.json").unlink()

    loaded = keras_file.load(pack(tmp_path))

    np.testing.assert_equal(loaded.get_weights(), saved.get_weights())
