import gzip
import struct

import numpy as np
import pytest


@pytest.fixture
def digits():
    """Images and labels to train on, and to test on."""
    rng = np.random.default_rng(0)
    return [
        (rng.integers(256, size=(n, 28, 28), dtype="u1"), np.arange(n, dtype="u1"))
        for n in (5, 3)
    ]


@pytest.fixture
def write_idx(digits):
    def write(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for split, pair in zip(("train", "t10k"), digits, strict=True):
            for kind, array in zip(("images", "labels"), pair, strict=True):
                header = struct.pack(
                    f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape
                )
                path = folder / f"{split}-{kind}-idx{array.ndim}-ubyte.gz"
                path.write_bytes(gzip.compress(header + array.tobytes()))

    return write


@pytest.fixture
def assert_holds():
    def check(source, splits, name="image"):
        for records, (x, y) in zip((source.train, source.test), splits, strict=True):
            np.testing.assert_array_equal(records.columns[name], x)
            np.testing.assert_array_equal(records.columns["label"], y)

    return check
