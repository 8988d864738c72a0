import gzip

import numpy as np
import pytest

import tffrun
from tffrun.apps.data import files
from tffrun.apps.data.records import ReadOptions


def test_idx_files_are_read_packed_or_not(tmp_path, write_idx, digits, assert_holds):
    write_idx(tmp_path)
    packed = tmp_path / "train-images-idx3-ubyte.gz"
    plain = tmp_path / "train-images.idx3-ubyte"
    plain.write_bytes(gzip.decompress(packed.read_bytes()))
    packed.unlink()
    assert_holds(files.read(tmp_path, ReadOptions()), digits)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda packed: packed[:-9], "is damaged"),
        (lambda packed: gzip.decompress(packed)[:-1], "holds 2 bytes .* needs 3"),
        (lambda packed: b"<h\0\0ml>", "does not start as an IDX file"),
    ],
)
def test_a_damaged_idx_file_is_named(tmp_path, write_idx, damage, message):
    write_idx(tmp_path)
    path = tmp_path / "t10k-labels-idx1-ubyte.gz"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(tffrun.Error, match=f"{path.name} {message}"):
        files.read(tmp_path, ReadOptions())


def test_idx_images_need_their_labels(tmp_path, write_idx):
    write_idx(tmp_path)
    (tmp_path / "train-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(tffrun.Error, match=r"train-images.* has no labels file"):
        files.read(tmp_path, ReadOptions())


def test_an_npz_keeps_its_own_split(tmp_path, digits, assert_holds):
    (x, y), (test_x, test_y) = digits
    path = tmp_path / "digits.npz"
    np.savez(path, X_test=test_x, test_label=test_y, X_train=x, train_label=y[:, None])
    assert_holds(files.read(path, ReadOptions()), digits, "x")


def test_an_npz_can_have_clients_and_text(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.eye(2), y=["é", "b"], site=[7, 10])
    records = files.read(tmp_path / "a.npz", ReadOptions(client_column="site")).train
    assert records.owners.tolist() == ["7", "10"]
    assert records.columns["y"].tolist() == ["é".encode(), b"b"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.eye(2), "y": [1, 2, 3]}, "differ in length"),
        ({"x": np.array([{}, {}]), "y": [1, 2]}, "cannot read 'x'.*pickle"),
        ({"x": [[1, 2], [np.nan, 1]], "y": [1, 2]}, "'x' is not finite at index 1"),
        ({"x_train": [1], "y_train": [1], "x_val": [1]}, "Expected names like"),
        ({"x": np.array([1 << 24], "u4").view("U1")}, "'x' holds damaged text"),
        ({}, "Expected names like"),
    ],
)
def test_an_unusable_npz_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(tffrun.Error, match=message):
        files.read(tmp_path / "a.npz", ReadOptions())
