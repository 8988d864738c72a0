"""Records that are left in their files read as they do when the file is read whole."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import tffrun
from tffrun.apps.data import files
from tffrun.apps.data.records import ReadOptions, Source
from tffrun.apps.data.stored import StoredSource

BY_SITE = ReadOptions(client_column="site", ignore_columns=("note",))
ROWS = np.array([7, 2, 3, 4, 11, 0])
TABLE = pd.DataFrame(
    {
        "Site": np.repeat([10, 7, 8], 4),
        "age": [np.nan, *np.arange(11) / 4],
        "ward": pd.Categorical([" east", "süd", None] * 4),
        "smokes": [True, False] * 6,
        "note": [[1, 2]] * 12,
        "label": np.arange(12) % 3,
    }
)


def leave(path, options=BY_SITE, most_bytes=0):
    return files.read_or_leave(path, options, most_bytes, by_client=True)


def assert_reads_alike(path, options=BY_SITE):
    stored, whole = leave(path, options), files.read(path, options)
    assert isinstance(stored, StoredSource)
    for left, read in [(stored.train, whole.train), (stored.test, whole.test)]:
        if read is not None:
            np.testing.assert_equal(left.take(ROWS).columns, read.take(ROWS).columns)
            np.testing.assert_equal(left.index.owners, read.owners)
            np.testing.assert_equal(left.index.columns["label"], read.columns["label"])
    assert isinstance(leave(path, options, most_bytes=10**6), Source)


def test_an_npz(tmp_path):
    x = np.arange(72, dtype=">f4").reshape(12, 2, 3)
    arrays = {"X": x, "label": ["é", "b"] * 6, "site": TABLE.Site}
    splits = {f"{n}_train": v for n, v in arrays.items()}
    splits |= {f"{n}_test": v[::-1] for n, v in arrays.items()}
    np.savez(tmp_path / "a.npz", **splits, note=1)
    assert_reads_alike(tmp_path / "a.npz")


def test_a_parquet_file(tmp_path):
    TABLE.to_parquet(tmp_path / "a.parquet", row_group_size=5)
    assert_reads_alike(tmp_path / "a.parquet")


def test_a_folder_of_images(tmp_path):
    for number in range(12):
        path = tmp_path / "ab"[number % 2] / ("deep/" * (number % 3)) / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((2, 3), number, "u1")).save(path)
    assert_reads_alike(tmp_path, ReadOptions())


def test_what_cannot_be_read_by_client_is_read_whole_with_advice(tmp_path, caplog):
    caplog.set_level("INFO", "tffrun")
    np.savez_compressed(tmp_path / "a.npz", x=np.eye(2), y=[0, 1])
    assert isinstance(leave(tmp_path / "a.npz", ReadOptions()), Source)
    assert "not np.savez_compressed" in caplog.text
    scattered = TABLE.assign(Site=[1, 2] * 6)
    scattered.to_parquet(tmp_path / "a.parquet", row_group_size=4)
    assert isinstance(leave(tmp_path / "a.parquet"), Source)
    assert "sort it by" in caplog.text


def test_a_bad_value_is_named_by_its_place_in_the_file(tmp_path):
    x = np.ones((12, 2))
    x[11] = np.inf
    np.savez(tmp_path / "a.npz", x=x, y=np.arange(12))
    with pytest.raises(tffrun.Error, match="'x' is not finite at index 11"):
        leave(tmp_path / "a.npz", ReadOptions()).train.take(ROWS)
    TABLE.assign(age=x[:, 0]).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(tffrun.Error, match=r"row 12, column 'age'.* infinite"):
        leave(tmp_path / "a.parquet").train.take(ROWS)
