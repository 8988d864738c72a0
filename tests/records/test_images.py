import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import tffrun
from tests import reading
from tffrun.records.options import Column


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def test_folders_are_classes_and_splits(tmp_path, digits, assert_holds):
    splits = [(x, [str(label).encode() for label in y]) for x, y in digits]
    for split, (images, labels) in zip(("train", "test"), splits, strict=True):
        for image, label in zip(images, labels, strict=True):
            save(tmp_path / split / label.decode() / "scan.PNG", image)
    assert_holds(reading.read(tmp_path), splits)


def test_images_of_many_forms_become_one_and_it_is_said(tmp_path, caplog):
    turned = Image.Exif()
    turned[274] = 6
    save(tmp_path / "car/1.png", np.full((4, 6, 3), (1, 2, 3), "u1"))
    save(tmp_path / "car/2.png", np.full((6, 4), 9, "u1"), exif=turned)
    save(tmp_path / "train/3.png", np.full((9, 9), 128, "u1"))
    (tmp_path / "car/Thumbs.db").touch()
    columns = reading.read(tmp_path).train.columns
    assert columns["image"].shape == (3, 4, 6, 3)
    assert columns["image"][:, 0, 0].tolist() == [[1, 2, 3], [9] * 3, [128] * 3]
    assert columns["label"].tolist() == [b"car", b"car", b"train"]
    assert "3.png, have another size, and are resized to 6x4" in caplog.text
    assert "Thumbs.db" in caplog.text
    small = reading.read(tmp_path, image_size=2).train
    assert small.columns["image"].shape == (3, 2, 2, 3)


def test_a_broken_image_is_named(tmp_path, digits):
    path = tmp_path / "cat/1.png"
    save(path, digits[0][0][0])
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(tffrun.Error, match=r"1\.png is not a readable image"):
        reading.read(tmp_path)


def test_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(tffrun.Error, match="holds no tables"):
        reading.read(tmp_path)


def images(folder, **options):
    return reading.read(folder, **options).train.columns["image"]


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [("a.png", (3, 4), "u2"), ("a.tif", (3, 4), "f4"), ("a.png", (3, 4, 4), "u1"),
     ("a.png", (3, 4, 2), "u1")],
)  # fmt: skip
def test_low_bits_floats_and_alpha_are_kept(tmp_path, name, shape, dtype):
    pixels = (np.random.default_rng(0).random(shape) * 4000).astype(dtype)
    save(tmp_path / "cat" / name, pixels)

    np.testing.assert_array_equal(images(tmp_path)[0], pixels, strict=True)


def test_colour_of_16_bits_is_kept(tmp_path):
    def chunk(kind, content):
        check = struct.pack(">I", zlib.crc32(kind + content))
        return struct.pack(">I", len(content)) + kind + content + check

    pixels = np.random.default_rng(0).integers(4096, size=(2, 3, 3))
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 3, 2, 16, 2, 0, 0, 0))
    content = header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    reading.put(tmp_path / "cat/a.png", b"\x89PNG\r\n\x1a\n" + content)

    np.testing.assert_array_equal(images(tmp_path)[0], pixels)


def test_the_pages_of_a_tiff_are_channels(tmp_path):
    pages = np.arange(60, dtype="u2").reshape(5, 3, 4) * 99
    others = list(map(Image.fromarray, pages[1:]))
    save(tmp_path / "cat/a.tif", pages[0], save_all=True, append_images=others)

    np.testing.assert_array_equal(images(tmp_path)[0], np.moveaxis(pages, 0, -1))
    save(tmp_path / "cat/b.tif", pages[0])
    with pytest.raises(tffrun.Error, match=r"a\.tif has 5 pages, and .*b\.tif has 1"):
        images(tmp_path)


def test_an_opaque_alpha_channel_is_none(tmp_path, caplog):
    save(tmp_path / "cat/a.png", np.full((2, 2, 4), 255, "u1"))

    assert images(tmp_path).shape == (1, 2, 2, 3) and not caplog.messages


@pytest.mark.parametrize(
    ("pixels", "value", "loss"),
    [
        (np.full((2, 2, 3), 7, "u1"), 7, "are in colour, and are made grey"),
        (np.full((2, 2), 7 * 256 + 9, "u2"), 7, "keep only the upper 8"),
        (np.full((2, 2, 2), 7, "u1"), 7, "alpha channel, which is left out"),
    ],
)
def test_what_a_settled_form_loses_is_said(tmp_path, caplog, pixels, value, loss):
    save(tmp_path / "cat/a.png", pixels)

    found = images(tmp_path, schema={"image": Column("number", (2, 2), "uint8")})

    assert found.tolist() == [[[value] * 2] * 2] and loss in caplog.text


def test_colour_in_the_test_split_alone_is_kept(tmp_path, caplog):
    save(tmp_path / "train/cat/a.png", np.full((2, 2), 9, "u1"))
    save(tmp_path / "test/cat/a.png", np.full((2, 2, 3), (1, 2, 3), "u1"))

    found = reading.read(tmp_path)

    assert found.test.columns["image"][0, 0, 0].tolist() == [1, 2, 3]
    assert "are grey, and get three equal channels" in caplog.text
