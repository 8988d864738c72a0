import gzip

import numpy as np
import pytest

import tffrun
from tests import reading


def test_idx_files_are_read_packed_or_not(tmp_path, write_idx, digits, assert_holds):
    write_idx(tmp_path)
    packed = tmp_path / "train-images-idx3-ubyte.gz"
    plain = tmp_path / "train-images.idx3-ubyte"
    plain.write_bytes(gzip.decompress(packed.read_bytes()))
    packed.unlink()
    assert_holds(reading.read(tmp_path), digits)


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
        reading.read(tmp_path)


def test_idx_images_need_their_labels(tmp_path, write_idx):
    write_idx(tmp_path)
    (tmp_path / "train-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(tffrun.Error, match=r"train-images.* has no labels file"):
        reading.read(tmp_path)


def test_an_npz_keeps_its_own_split(tmp_path, digits, assert_holds):
    (x, y), (test_x, test_y) = digits
    path = tmp_path / "digits.npz"
    np.savez(path, X_test=test_x, test_label=test_y, X_train=x, train_label=y[:, None])
    assert_holds(reading.read(path), digits, "x")


def test_an_npz_of_medmnist_holds_its_test_split_out(tmp_path, digits, caplog):
    (x, y), (test_x, test_y) = digits
    splits = {"train": (x, y), "val": (x[:1], y[:1]), "test": (test_x, test_y)}
    arrays = {f"{split}_images": x for split, (x, _) in splits.items()}
    arrays |= {f"{split}_labels": y[:, None] for split, (_, y) in splits.items()}
    np.savez_compressed(tmp_path / "a.npz", **arrays)

    found = reading.read(tmp_path / "a.npz")

    np.testing.assert_equal(found.train.columns, {"images": x, "labels": y})
    np.testing.assert_equal(found.test.columns, {"images": test_x, "labels": test_y})
    assert "'validation' is not used" in caplog.text


def test_a_name_that_only_resembles_a_split_is_a_column(tmp_path):
    np.savez(tmp_path / "a.npz", test_score=[1.0], y=[1])

    assert reading.read(tmp_path / "a.npz").train.lists == {"test_score": [1], "y": [1]}


def test_codes_and_infinity_in_an_array_are_missing_values(tmp_path, caplog):
    np.savez(tmp_path / "a.npz", x=[[1, -9], [np.inf, 2]], n=[-9, 0], y=[0, 1])

    found = reading.read(tmp_path / "a.npz", missing_values=["-9", "N:0"]).train

    expected = {"x": [[1, np.nan], [np.nan, 2]], "n": [np.nan] * 2, "y": [0, 1]}
    np.testing.assert_equal(found.lists, expected)
    assert "row 1, column 'x': no finite value (2 in" in caplog.text


def test_an_npz_can_have_clients_and_text(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.eye(2), y=["é", "b"], site=[7, 10])
    records = reading.read(tmp_path / "a.npz", client_column="site").train
    assert records.owners.tolist() == ["7", "10"]
    assert records.columns["y"].tolist() == ["é".encode(), b"b"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.eye(2), "y": [1, 2, 3]}, "differ in length"),
        ({"x": np.array([{}, {}]), "y": [1, 2]}, "cannot read 'x'.*pickle"),
        ({"x_train": [1], "x_test": [1], "y": [1]}, "Expected names like"),
        ({"x": np.array([1 << 24], "u4").view("U1")}, "'x' holds damaged text"),
        ({"x": [1], "y": [1], "x_test": [1]}, "Expected names like"),
        ({}, "Expected names like"),
    ],
)
def test_an_unusable_npz_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(tffrun.Error, match=message):
        reading.read(tmp_path / "a.npz")
