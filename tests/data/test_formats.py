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
from tffrun.apps.data import files
from tffrun.apps.data.records import ReadOptions
from tffrun.apps.data.stored import StoredClients


def read(path, **options):
    return files.read(path, ReadOptions(**options))


def leave(path, **options):
    return files.read_or_leave(path, ReadOptions(**options), 0, by_client=True)


def as_lists(records):
    return {name: values.tolist() for name, values in records.columns.items()}


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def leaf(**users):
    data = {user: {"x": x, "y": y} for user, (x, y) in users.items()}
    return json.dumps({"users": list(users), "user_data": data})


def test_gzipped_tables_are_clients_without_their_suffixes(tmp_path):
    put(tmp_path / "a.1.csv.gz", gzip.compress("x,y\n1,é\n".encode("cp1252")))
    put(tmp_path / "b.tsv.GZ", gzip.compress("x\ty\n2\té\n".encode("utf-16")))
    records = read(tmp_path).train
    assert records.owners.tolist() == ["a.1", "b"]
    assert as_lists(records) == {"x": [1, 2], "y": ["é".encode()] * 2}


def test_parquet_text_stays_text(tmp_path):
    frame = pd.DataFrame({"zip": ["02139", "7"], "x": [0.1, 2], "site": 1, "y": [0, 1]})
    frame.to_parquet(path := tmp_path / "a.parquet")
    expected = {"zip": [b"02139", b"7"], "x": [0.1, 2], "y": [0, 1]}
    assert as_lists(read(path, client_column="site").train) == expected
    stored = leave(path, client_column="site").train
    assert as_lists(stored.take(np.arange(2))) == expected
    assert as_lists(read(path, predates_format_3=True).train)["zip"] == [2139, 7]
    put(tmp_path / "b.csv", "zip,x,site,y\n010,1,1,1\n")
    assert as_lists(read(tmp_path).train)["zip"] == [b"02139", b"7", b"010"]


def test_parquet_lists_are_arrays_and_a_label_may_lack_steps(tmp_path):
    x = np.arange(12, dtype="u1").reshape(2, 2, 3)
    y = [[1, None], [2, 3]]
    kind = pa.list_(pa.list_(pa.uint8(), 3))
    table = pa.table({"x": pa.array(x.tolist(), kind), "y": y, "site": [1, 2]})
    pq.write_table(table, path := tmp_path / "a.parquet", row_group_size=1)
    stored = leave(path, client_column="site").train
    for records in read(path).train, stored.take(np.arange(2)):
        np.testing.assert_array_equal(records.columns["x"], x, strict=True)
        np.testing.assert_equal(records.columns["y"], np.array(y, float))
    np.testing.assert_equal(stored.index.columns["y"], np.array(y, float))
    pq.write_table(pa.table({"x": [[1, 2], [3]], "y": [0, 1]}), path)
    with pytest.raises(tffrun.Error, match="row 2, column 'x': a list of 1 values"):
        read(path)


def test_an_npz_label_may_lack_steps(tmp_path):
    y = np.array([[[1, np.nan]] * 2, [[2, 3]] * 2])
    np.savez(path := tmp_path / "a.npz", x=np.eye(2), y=y)
    np.testing.assert_equal(read(path).train.columns["y"], y)
    np.testing.assert_equal(leave(path).train.index.columns["y"], y)


def test_leaf_folders_are_splits(tmp_path):
    put(tmp_path / "train/0.json", leaf(b=([[1, 0.5, 0, 0]], [3]), none=([], [])))
    put(tmp_path / "train/1.json", leaf(a=([[0, 0, 0, 1], [1, 1, 1, 1]], [4, 5])))
    put(tmp_path / "test/0.json", leaf(a=([[1, 2, 3, 4]], [6])))
    source = read(tmp_path)
    assert source.train.owners.tolist() == ["b", "a", "a"]
    assert as_lists(source.train) == {
        "x": [[1, 0.5, 0, 0], [0, 0, 0, 1], [1, 1, 1, 1]],
        "y": [3, 4, 5],
    }
    assert as_lists(read(tmp_path, image_size=2).test)["x"] == [[[1, 2], [3, 4]]]


def test_leaf_text_stays_as_it_is(tmp_path):
    path = put(tmp_path / "a.json", leaf(lear=(["to be", "12 "], [" ", "o"])))
    assert as_lists(read(path).train) == {"x": [b"to be", b"12 "], "y": [b" ", b"o"]}
    put(path, leaf(u=([["1", "Mon Apr 06", "NO_QUERY", "u", "so good"]], [1])))
    assert as_lists(read(path).train) == {"x": [b"so good"], "y": [1]}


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
    stored = leave(tmp_path / "fed_train.h5").train
    assert isinstance(stored, StoredClients)
    assert as_lists(stored.read("f1")) == as_lists(source.train.take(slice(2, None)))
    assert not len(stored.read("none"))


def test_class_folders_of_texts(tmp_path):
    put(tmp_path / "train/neg/1.txt", "Bad.\r\nVery, bad.\r".encode("utf-16"))
    put(tmp_path / "train/pos/1.TXT", "Très bon".encode("cp1252"))
    put(tmp_path / "test/pos/1.txt", "12".encode("utf-8-sig"))
    source = read(tmp_path)
    assert as_lists(source.train) == {
        "text": [b"Bad.\nVery, bad.\n", "Très bon".encode()],
        "label": [b"neg", b"pos"],
    }
    assert as_lists(source.test) == {"text": [b"12"], "label": [b"pos"]}


def test_loose_texts_are_clients(tmp_path):
    put(tmp_path / "train/lear.txt", "Blow,\r\nwinds\n")
    put(tmp_path / "train/puck.txt", "")
    put(tmp_path / "test/lear.txt", "Never")
    for records in read(tmp_path / "train").train, read(tmp_path).train:
        assert records.owners.tolist() == ["lear", "puck"]
        assert as_lists(records) == {"text": [b"Blow,\nwinds\n", b""]}
    assert as_lists(read(tmp_path).test) == {"text": [b"Never"]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.xlsx", "PK"),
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
