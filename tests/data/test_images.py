import numpy as np
import pytest
from PIL import Image

import tffrun
from tffrun.apps.data import files
from tffrun.apps.data.records import ReadOptions


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def test_folders_are_classes_and_splits(tmp_path, digits, assert_holds):
    splits = [(x, [str(label).encode() for label in y]) for x, y in digits]
    for split, (images, labels) in zip(("train", "test"), splits, strict=True):
        for image, label in zip(images, labels, strict=True):
            save(tmp_path / split / label.decode() / "scan.PNG", image)
    assert_holds(files.read(tmp_path, ReadOptions()), splits)


def test_images_of_many_forms_become_one_and_it_is_said(tmp_path, caplog):
    turned = Image.Exif()
    turned[274] = 6
    save(tmp_path / "car/1.png", np.full((4, 6, 3), (1, 2, 3), "u1"))
    save(tmp_path / "car/2.png", np.full((6, 4), 9, "u1"), exif=turned)
    save(tmp_path / "train/3.png", np.full((9, 9), 128 * 256, "u2"))
    (tmp_path / "car/Thumbs.db").touch()
    columns = files.read(tmp_path, ReadOptions()).train.columns
    assert columns["image"].shape == (3, 4, 6, 3)
    assert columns["image"][:, 0, 0].tolist() == [[1, 2, 3], [9] * 3, [128] * 3]
    assert columns["label"].tolist() == [b"car", b"car", b"train"]
    assert "Resized 1 of 3 images to 6x4" in caplog.text
    assert "Thumbs.db" in caplog.text
    small = files.read(tmp_path, ReadOptions(image_size=2)).train
    assert small.columns["image"].shape == (3, 2, 2, 3)


def test_a_broken_image_is_named(tmp_path, digits):
    path = tmp_path / "cat/1.png"
    save(path, digits[0][0][0])
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(tffrun.Error, match=r"1\.png is not a readable image"):
        files.read(tmp_path, ReadOptions())


def test_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(tffrun.Error, match="holds no tables"):
        files.read(tmp_path, ReadOptions())
