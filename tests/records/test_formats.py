"""Gzipped tables, Parquet's types, LEAF's and TFF's files, and folders of texts."""

import gzip
import json

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tffrun
from tests import reading
from tests.reading import put, read


def leaf(**users):
    data = {user: {"x": x, "y": y} for user, (x, y) in users.items()}
    return json.dumps({"users": list(users), "user_data": data})


def test_gzipped_tables_are_clients_without_their_suffixes(tmp_path):
    put(tmp_path / "a.1.csv.gz", gzip.compress("x,y\n1,é\n".encode("cp1252")))
    put(tmp_path / "b.tsv.GZ", gzip.compress("x\ty\n2\té\n".encode("utf-16")))
    records = read(tmp_path).train
    assert records.owners.tolist() == ["a.1", "b"]
    assert records.lists == {"x": [1, 2], "y": ["é".encode()] * 2}


def test_parquet_text_stays_text(tmp_path):
    frame = pd.DataFrame({"zip": ["02139", "7"], "x": [0.1, 2], "site": 1, "y": [0, 1]})
    frame.to_parquet(path := tmp_path / "a.parquet")
    expected = {"zip": [b"02139", b"7"], "x": [0.1, 2], "y": [0, 1]}
    assert read(path, client_column="site").train.lists == expected
    assert read(path, client_column="site", most_bytes=0).train.lists == expected
    assert read(path, trusts_types=False).train.lists["zip"] == [2139, 7]
    put(tmp_path / "b.csv", "zip,x,site,y\n010,1,1,1\n")
    assert read(tmp_path).train.lists["zip"] == [b"02139", b"7", b"010"]


def test_a_float32_column_may_have_no_value_at_all(tmp_path):
    table = pa.table({"x": pa.array([None, None], pa.float32()), "y": [0, 1]})
    pq.write_table(table, path := tmp_path / "a.parquet")
    assert np.isnan(read(path).train.columns["x"]).all()


def test_parquet_lists_are_arrays_and_a_label_may_lack_steps(tmp_path):
    x = np.arange(12, dtype="u1").reshape(2, 2, 3)
    y = [[1, None], [2, 3]]
    kind = pa.list_(pa.list_(pa.uint8(), 3))
    table = pa.table({"x": pa.array(x.tolist(), kind), "y": y, "site": [1, 2]})
    pq.write_table(table, path := tmp_path / "a.parquet", row_group_size=1)
    for options in {}, {"client_column": "site", "most_bytes": 0}:
        records = read(path, **options).train
        np.testing.assert_array_equal(records.columns["x"], x, strict=True)
        np.testing.assert_equal(records.columns["y"], np.array(y, float))
    pq.write_table(pa.table({"x": [[1, 2], [3]], "y": [0, 1]}), path)
    with pytest.raises(tffrun.Error, match="row 2, column 'x': a list of 1 values"):
        read(path)


def test_an_npz_label_may_lack_steps(tmp_path):
    y = np.array([[[1, np.nan]] * 2, [[2, 3]] * 2])
    np.savez(path := tmp_path / "a.npz", x=np.eye(2), y=y)
    np.testing.assert_equal(read(path).train.columns["y"], y)
    np.testing.assert_equal(read(path, most_bytes=0).train.columns["y"], y)


def test_leaf_folders_are_splits(tmp_path):
    put(tmp_path / "train/0.json", leaf(b=([[1, 0.5, 0, 0]], [3]), none=([], [])))
    put(tmp_path / "train/1.json", leaf(a=([[0, 0, 0, 1], [1, 1, 1, 1]], [4, 5])))
    put(tmp_path / "test/0.json", leaf(a=([[1, 2, 3, 4]], [6])))
    source = read(tmp_path)
    assert source.train.owners.tolist() == ["b", "a", "a"]
    assert source.train.lists == {
        "x": [[1, 0.5, 0, 0], [0, 0, 0, 1], [1, 1, 1, 1]],
        "y": [3, 4, 5],
    }
    assert read(tmp_path, image_size=2).test.lists["x"] == [[[1, 2], [3, 4]]]


def test_leaf_text_stays_as_it_is(tmp_path):
    path = put(tmp_path / "a.json", leaf(lear=(["to be", "12 "], [" ", "o"])))
    assert read(path).train.lists == {"x": [b"to be", b"12 "], "y": [b" ", b"o"]}
    put(path, leaf(u=([["1", "Mon Apr 06", "NO_QUERY", "u", "so good"]], [1])))
    assert read(path).train.lists == {"x": [b"so good"], "y": [1]}


def test_tff_hdf5_files_are_read_whole_or_by_client(tmp_path, digits, assert_holds):
    for split, (x, y) in zip(("train", "test"), digits, strict=True):
        with h5py.File(tmp_path / f"fed_{split}.h5", "w") as file:
            for client, rows in ("f0", slice(2)), ("f1", slice(2, None)):
                file[f"examples/{client}/pixels"] = x[rows]
                file[f"examples/{client}/label"] = y[rows]
                file[f"examples/{client}/note"] = ["é"] * len(y[rows])
            file.create_group("examples/none")
    source = read(tmp_path)
    assert_holds(source, digits, "pixels")
    assert source.test.owners.tolist() == ["f0", "f0", "f1"]
    assert source.test.columns["note"][0] == "é".encode()
    records, sizes = reading.opened(tmp_path, most_bytes=0).train.read(["f1", "none"])
    np.testing.assert_equal(records["pixels"], digits[0][0][2:])
    assert sizes.tolist() == [3, 0]


def test_class_folders_of_texts(tmp_path):
    put(tmp_path / "train/neg/1.txt", "Bad.\r\nVery, bad.\r".encode("utf-16"))
    put(tmp_path / "train/pos/1.TXT", "Très bon".encode("cp1252"))
    put(tmp_path / "test/pos/1.txt", "12".encode("utf-8-sig"))
    source = read(tmp_path)
    assert source.train.lists == {
        "text": [b"Bad.\nVery, bad.\n", "Très bon".encode()],
        "label": [b"neg", b"pos"],
    }
    assert source.test.lists == {"text": [b"12"], "label": [b"pos"]}


def test_loose_texts_are_clients(tmp_path):
    put(tmp_path / "train/lear.txt", "Blow,\r\nwinds\n")
    put(tmp_path / "train/puck.txt", "")
    put(tmp_path / "test/lear.txt", "Never")
    for records in read(tmp_path / "train").train, read(tmp_path).train:
        assert records.owners.tolist() == ["lear", "puck"]
        assert records.lists == {"text": [b"Blow,\nwinds\n", b""]}
    assert read(tmp_path).test.lists == {"text": [b"Never"]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.unknown", "PK"),
        ("a.json", "[1, 2]"),
        ("a.json", '{"a": 1}\n{"a": 2}'),
        ("a.json", "[" * 100_000),
        ("a.json", leaf(u=([[1], [1, 2]], [0, 1]))),
        ("a.json", leaf(u=([[1, 2]], [0]), v=([[1, 2, 3]], [0]))),
        ("a.json", leaf(u=([["a"]], [{"target_tokens": []}]))),
        ("a.h5", "no"),
        ("a.sqlite", "no"),
        ("folder/a.wav", "RIFF"),
    ],
    ids=lambda value: value[:12],
)
def test_a_refusal_names_the_way_in(tmp_path, name, content):
    put(tmp_path / name, content)
    with pytest.raises(tffrun.Error, match="module:function"):
        read(tmp_path / name.split("/")[0])


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("scan.dcm", "", "DICOM"),
        ("folder/study/IM0001", "\0" * 128 + "DICM", "DICOM"),
        ("brain.nii.gz", "", "NIfTI"),
        ("old.xls", "", "Save it as .xlsx"),
    ],
    ids=lambda value: value[:12].strip("\0"),
)
def test_a_known_format_that_is_not_read_is_named(tmp_path, name, content, kind):
    put(tmp_path / name, content)

    with pytest.raises(tffrun.Error, match=f"does not read .*{name}.* {kind}"):
        read(tmp_path / name.split("/")[0])
