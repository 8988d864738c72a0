"""The standard loaders run on small copies in their caches, and never download."""

import contextlib
import pickle
import sqlite3
import urllib.error
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import tffrun
from tests import reading
from tffrun.apps import well_known


@pytest.fixture(autouse=True)
def offline_home(tmp_path, monkeypatch):
    loaders = tf.keras.utils.get_file.__module__
    offline = mock.Mock(side_effect=urllib.error.URLError("no route"))
    monkeypatch.setattr(f"{loaders}.urlretrieve", offline)
    monkeypatch.setattr("urllib.request.urlopen", offline)
    monkeypatch.setattr(f"{loaders}.validate_file", lambda *a, **k: True)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("KERAS_HOME", raising=False)
    (tmp_path / ".keras/datasets").mkdir(parents=True)
    (tmp_path / ".tff").mkdir()


def test_mnist(tmp_path, digits, assert_holds):
    (x, y), (test_x, test_y) = digits
    path = tmp_path / ".keras/datasets/mnist.npz"
    np.savez(path, x_train=x, y_train=y, x_test=test_x, y_test=test_y)
    assert_holds(reading.read("mnist"), digits)


def test_fashion_mnist(tmp_path, write_idx, digits, assert_holds):
    write_idx(tmp_path / ".keras/datasets/fashion-mnist")
    assert_holds(reading.read("fashion_mnist"), digits)


def test_cifar10(tmp_path):
    folder = tmp_path / ".keras/datasets/cifar-10-batches-py"
    folder.mkdir()
    folder.with_suffix(".tar.gz").touch()
    planes = np.repeat(np.array([[1, 2, 3]], "u1"), 1024, axis=1)
    for label, name in enumerate(["test_batch", *(f"data_batch_{n}" for n in "12345")]):
        (folder / name).write_bytes(pickle.dumps({b"data": planes, b"labels": [label]}))
    source = reading.read("cifar10")
    assert source.train.columns["label"][::10_000].tolist() == [1, 2, 3, 4, 5]
    assert source.test.columns["image"][0, 31, 31].tolist() == [1, 2, 3]


def write_sqlite(path, rows):
    """Takes a split, a client and the features for each record."""
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE client_metadata (split_name, client_id)")
        db.execute(
            "CREATE TABLE examples (split_name, client_id, serialized_example_proto)"
        )
        for split, client, features in rows:
            example = tf.train.Example()
            for name, values in features.items():
                values = np.ravel(values)
                kind = {"f": "float", "S": "bytes"}.get(values.dtype.kind, "int64")
                feature = getattr(example.features.feature[name], f"{kind}_list")
                feature.value.extend(values.tolist())
            row = split, client, example.SerializeToString()
            db.execute("INSERT INTO examples VALUES (?, ?, ?)", row)
            db.execute("INSERT INTO client_metadata VALUES (?, ?)", row[:2])
        db.commit()
    return path


def test_emnist_has_its_writers_as_clients(tmp_path, digits, assert_holds):
    splits = dict(zip(("digits_only_train", "digits_only_test"), digits, strict=True))
    splits["all_train"] = digits[1]
    path = write_sqlite(
        tmp_path / ".tff/emnist_all.sqlite",
        [
            (split, f"f{label // 2}", {"pixels": image.astype("f4"), "label": label})
            for split, (images, labels) in splits.items()
            for image, label in zip(images, labels, strict=True)
        ],
    )
    for source in (
        reading.read("emnist"),
        reading.read(path),
    ):
        assert_holds(source, digits, "pixels")
        assert source.train.owners.tolist() == ["f0", "f0", "f1", "f1", "f2"]


def test_cifar100_has_one_of_its_labels(tmp_path):
    image = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype="u1")
    record = {"image": image, "label": 51, "coarse_label": 4}
    rows = [("train", "0", record), ("test", "1", record)]
    path = write_sqlite(tmp_path / ".tff/cifar100.sqlite", rows)
    for label, other in ("label", "coarse_label"), ("coarse_label", "label"):
        loaded = reading.read("cifar100", label_column=label)
        from_file = reading.read(path, ignore_columns=(other,))
        for columns in loaded.test.columns, from_file.test.columns:
            assert columns.keys() == {"image", label}
            assert columns[label].tolist() == [record[label]]
            np.testing.assert_array_equal(columns["image"][0], image, strict=True)


def test_shakespeare_has_its_roles_as_clients(tmp_path):
    lines = [("train", "LEAR", b"Blow,\n"), ("train", "PUCK", b"I go"),
             ("train", "LEAR", b" winds"), ("test", "LEAR", b"Never")]  # fmt: skip
    rows = [(split, role, {"snippets": text}) for split, role, text in lines]
    path = write_sqlite(tmp_path / ".tff/shakespeare.sqlite", rows)
    loaded = reading.read("shakespeare")
    for source in loaded, reading.read(path):
        assert source.train.owners.tolist() == ["LEAR", "LEAR", "PUCK"]
        assert source.train.columns["snippets"].tolist() == [
            b"Blow,\n",
            b" winds",
            b"I go",
        ]
    stored = reading.opened(path, most_bytes=0)
    assert stored.train.ids == ["LEAR", "PUCK"]
    assert stored.test.read(["LEAR"])[0]["snippets"].tolist() == [b"Never"]


def test_a_feature_of_many_lengths_can_only_be_left_out(tmp_path):
    rows = [("all", "a", {"x": [0.5] * n, "y": n}) for n in (1, 2)]
    path = write_sqlite(tmp_path / "a.sqlite", rows)
    with pytest.raises(tffrun.Error, match=r"client 'a': 'x' is not.*module:function"):
        reading.read(path)
    records = reading.read(path, ignore_columns=("x",)).train
    assert records.columns["y"].tolist() == [1, 2]


@pytest.mark.parametrize("name", well_known.NAMES[1:])
def test_offline_the_message_says_what_to_do(name):
    with pytest.raises(
        tffrun.Error, match=f"(?s)Cannot load {name}.*no route.*offline"
    ):
        reading.read(name)
