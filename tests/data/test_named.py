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
from tffrun.apps.data import named
from tffrun.apps.data.records import ReadOptions
from tffrun.apps.training import sources
from tffrun.apps.training.settings import Settings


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
    assert_holds(named.read("mnist", ReadOptions()), digits)


def test_fashion_mnist(tmp_path, write_idx, digits, assert_holds):
    write_idx(tmp_path / ".keras/datasets/fashion-mnist")
    assert_holds(named.read("fashion_mnist", ReadOptions()), digits)


def test_cifar10(tmp_path):
    folder = tmp_path / ".keras/datasets/cifar-10-batches-py"
    folder.mkdir()
    folder.with_suffix(".tar.gz").touch()
    planes = np.repeat(np.array([[1, 2, 3]], "u1"), 1024, axis=1)
    for label, name in enumerate(["test_batch", *(f"data_batch_{n}" for n in "12345")]):
        (folder / name).write_bytes(pickle.dumps({b"data": planes, b"labels": [label]}))
    source = named.read("cifar10", ReadOptions())
    assert source.train.columns["label"][::10_000].tolist() == [1, 2, 3, 4, 5]
    assert source.test.columns["image"][0, 31, 31].tolist() == [1, 2, 3]


def test_emnist_has_its_writers_as_clients(tmp_path, digits, assert_holds):
    splits = dict(zip(("digits_only_train", "digits_only_test"), digits, strict=True))
    with contextlib.closing(sqlite3.connect(tmp_path / ".tff/emnist_all.sqlite")) as db:
        db.execute("CREATE TABLE client_metadata (split_name, client_id)")
        db.execute(
            "CREATE TABLE examples (split_name, client_id, serialized_example_proto)"
        )
        for split, (images, labels) in splits.items():
            for image, label in zip(images, labels, strict=True):
                example = tf.train.Example()
                example.features.feature["pixels"].float_list.value.extend(image.flat)
                example.features.feature["label"].int64_list.value.append(label)
                row = split, f"f{label // 2}", example.SerializeToString()
                db.execute("INSERT INTO examples VALUES (?, ?, ?)", row)
                db.execute("INSERT INTO client_metadata VALUES (?, ?)", row[:2])
        db.commit()
    source = sources.read(Settings(data="emnist"))
    assert_holds(source, digits, "pixels")
    assert source.train.owners.tolist() == ["f0", "f0", "f1", "f1", "f2"]


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist", "cifar10", "emnist"])
def test_offline_the_message_says_what_to_do(name):
    with pytest.raises(
        tffrun.Error, match=f"(?s)Cannot load {name}.*no route.*offline"
    ):
        sources.read(Settings(data=name))
