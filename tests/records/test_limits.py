import gzip
import io
import struct
import tracemalloc
import zipfile
import zlib

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import tffrun
from tests import reading
from tffrun.records import limits


def refused(path, message, **options):
    with pytest.raises(tffrun.Error, match=message):
        reading.read(path, **options)


def test_a_long_cell_is_read(tmp_path):
    (path := tmp_path / "a.csv").write_text(f"a,b\n1,{'x' * 200_000}\n")
    assert reading.read(path).train.columns["b"][0] == b"x" * 200_000


@pytest.mark.parametrize(
    ("start", "repeated", "message"),
    [
        ("", "12,", "line 1: the row is longer.*on a line"),
        ('a,b\n1,"', "x\n", "line 2: the row is longer.*quotation mark"),
        ("a,b\n", '"\n",', "line 2: the row is longer"),
    ],
)
def test_a_long_row_is_not_read(tmp_path, monkeypatch, start, repeated, message):
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 1000)
    monkeypatch.setattr("tffrun.records.formats.grids._CHARACTERS_A_PIECE", 1000)
    (path := tmp_path / "a.csv").write_text(start + repeated * 2_000_000)
    tracemalloc.start()
    refused(path, message)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5 * path.stat().st_size  # The bytes and their text, but no cells.


def test_too_many_columns(tmp_path):
    (path := tmp_path / "a.csv").write_text("a," * limits.COLUMNS + "a\n")
    refused(path, "line 1 has 65,537 columns, and the limit is 65,536")


def test_files_that_unpack_to_too_much(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_TEXT", (1 << 20, 200))
    monkeypatch.setattr(limits, "UNPACKED_ARRAYS", (1 << 20, 200))
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"a,b\n" * 500_000))
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros(500_000))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("examples/a/x", (10**12,), "f4", chunks=(10,))
    text = pa.DictionaryArray.from_arrays([0] * 100_000, ["x" * 10**6])
    pq.write_table(pa.table({"x": text}), tmp_path / "a.parquet", store_schema=False)
    for path in tmp_path.iterdir():
        refused(path, f"{path.name} unpacks to over")


def test_an_array_that_claims_more_than_it_has(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f8", "fortran_order": False, "shape": (10**11, 8)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue() + bytes(64))
    refused(tmp_path / "a.npz", "needs 6,400,000,000,000 bytes, but it has 64")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("side", "image_size", "message"),
    [
        (8, 10**10, "--image_size=10000000000 is over the limit"),
        (5000, None, "5000x5000 pixels.*Set --image_size"),
        (12_000, 8, "more pixels than the limit"),
        (10**6, 8, "more pixels than the limit"),
    ],
)
def test_images_that_are_too_large(tmp_path, side, image_size, message):
    (tmp_path / "a").mkdir()
    Image.new("1", (min(side, 5000),) * 2).save(path := tmp_path / "a/0.png")
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    refused(tmp_path, message, image_size=image_size)


def test_the_memory_that_counts_is_the_containers(tmp_path, monkeypatch):
    monkeypatch.setattr("tffrun.engines.host.available_memory", lambda: 20 << 20)
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros(4 << 20))

    refused(tmp_path / "a.npz", "would take 32 MB, and 20 MB of memory are free")
