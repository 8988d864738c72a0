"""Records that are left in their files read as they do when the file is read whole."""

import numpy as np
import pandas as pd
from PIL import Image

from tests import reading
from tffrun.records.stores import is_in_memory

BY_SITE = {"client_column": "site", "ignore_columns": ["note"]}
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
    return reading.opened(path, most_bytes=most_bytes, **options)


def assert_reads_alike(path, options=BY_SITE):
    stored, whole = leave(path, options), leave(path, options, 10**6)
    assert is_in_memory(whole.train) and not is_in_memory(stored.train)
    for left, read in [(stored.train, whole.train), (stored.test, whole.test)]:
        if read is not None:
            assert left.schema == read.schema
            np.testing.assert_equal(
                *(e.read(ROWS, None).columns() for e in (left, read))
            )
            np.testing.assert_equal(left.owners, read.owners)
            np.testing.assert_equal(
                *(e.read(None, ["label"])["label"] for e in (left, read))
            )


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
        path = tmp_path / "ab"[number % 2] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((2, 3), number, "u1")).save(path)
    assert_reads_alike(tmp_path, {})


def test_what_cannot_be_read_by_client_is_read_whole_with_advice(tmp_path, caplog):
    caplog.set_level("INFO", "tffrun")
    np.savez_compressed(tmp_path / "a.npz", x=np.eye(2), y=[0, 1])
    assert is_in_memory(leave(tmp_path / "a.npz", {}).train)
    assert "not np.savez_compressed" in caplog.text
    scattered = TABLE.assign(Site=[1, 2] * 6)
    scattered.to_parquet(tmp_path / "a.parquet", row_group_size=4)
    assert is_in_memory(leave(tmp_path / "a.parquet").train)
    assert "sort it by" in caplog.text


def test_a_missing_value_is_named_by_its_place_in_the_file(tmp_path, caplog):
    TABLE.assign(age=[1] * 11 + [np.inf]).to_parquet(tmp_path / "a.parquet")

    records = leave(tmp_path / "a.parquet").train.read(ROWS, None)

    np.testing.assert_equal(records["age"], [1, 1, 1, 1, np.nan, 1])
    assert "row 12, column 'age': no finite value" in caplog.text
