"""Whatever a file holds, a reader gives records or a tffrun.Error."""

import contextlib
import gzip
import io
import json
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tffrun
from tests import reading
from tffrun.records.formats import examples
from tffrun.records.options import ReadOptions

quick = settings(max_examples=80, derandomize=True, database=None, deadline=None)

PARTS = [*',;\t|"\n\r .-/:\0éT', "1", "13", "2023", "05", "1e999", "Jan", "pm", "Total"]
CELLS = st.lists(st.sampled_from(PARTS), max_size=6).map("".join) | st.sampled_from(
    ["", "1,5", "1.250", "01/02/23", "2023-01-05", "31/01/2023 10:00", "24:00", "44931"]
)
TABLES = st.lists(st.tuples(CELLS, CELLS), max_size=4).map(
    lambda rows: "a;y\n" + "".join(f"{a};{y}\n" for a, y in rows)
)
OPTIONS = st.fixed_dictionaries(
    {
        "client_column": st.sampled_from([None, None, None, "a", "x"]),
        "date_columns": st.sampled_from([(), (), ("a",)]),
        "date_format": st.sampled_from(
            [None, "unix", "excel", "%d/%m/%y", "%H%M", "%d%d"]
        ),
    }
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=6,
)
DAMAGE = st.lists(st.tuples(st.integers(0, 999), st.binary(max_size=3)), max_size=3)


@pytest.fixture(scope="module")
def survives(tmp_path_factory):
    def survives(contents, options):
        folder = tmp_path_factory.mktemp("fuzz")
        for name, content in contents.items():
            (path := folder / name).write_bytes(content)
        path = folder if len(contents) > 1 else path
        for most_bytes in None, 0:
            with contextlib.suppress(tffrun.Error):
                found = reading.read(path, most_bytes=most_bytes, **options).train
                (count,) = {len(values) for values in found.columns.values()}
                assert count > 0

    return survives


def damaged(content, damage):
    for at, new in damage:
        at %= len(content)
        content = content[:at] + new + content[at + max(len(new), 1) :]
    return content


@quick
@given(TABLES, OPTIONS)
def test_cells(survives, text, options):
    survives({"a.csv": text.encode()}, options)


@quick
@given(TABLES, st.sampled_from(["utf-8", "utf-16", "cp1252"]), st.booleans(), DAMAGE)
def test_bytes_of_a_table(survives, text, encoding, packed, damage):
    content = (
        gzip.compress(text.encode(encoding), mtime=0)
        if packed
        else text.encode(encoding)
    )
    survives({"a.csv" + ".gz" * packed: damaged(content, damage)}, {})


@quick
@given(st.lists(st.fixed_dictionaries({"x": VALUES, "y": VALUES}), max_size=2), OPTIONS)
def test_leaf(survives, clients, options):
    content = {
        "users": list(range(len(clients))),
        "user_data": dict(enumerate(clients)),
    }
    survives({"a.json": json.dumps(content).encode()}, options)


@quick
@given(st.sampled_from([np.savez, np.savez_compressed]), DAMAGE, OPTIONS)
def test_npz(survives, save, damage, options):
    save(content := io.BytesIO(), a=[44931.5, 1], y=["a", "b"])
    survives({"a.npz": damaged(content.getvalue(), damage)}, options)


@quick
@given(DAMAGE)
def test_idx(survives, damage):
    content = struct.pack(">HBBI", 0, 8, 1, 4) + bytes(4)
    pair = {"images-idx1-ubyte": damaged(content, damage), "labels-idx1-ubyte": content}
    survives(pair, {})


@quick
@given(DAMAGE)
def test_examples(damage):
    example = b"\n\x0e\n\x0c\n\x01y\x12\x07\x1a\x05\n\x03\x01\x02\x03"
    with contextlib.suppress(tffrun.Error):
        found = examples.sheet([example, damaged(example, damage)], ReadOptions(), "")
        assert found.columns["y"][0].tolist() == [1, 2, 3]
