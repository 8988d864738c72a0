"""Data that a program has in memory."""

import numpy as np
import pandas as pd
import pytest

import tffrun
from tests import reading
from tffrun.modeling.user_code import Given

FRAME = pd.DataFrame({"Net Pay": [1.5, None], "zip": ["02139", "7"], 3: [True, False]})
COLUMNS = {"net_pay": [1.5, np.nan], "zip": [b"02139", b"7"], "3": [b"True", b"False"]}
X = np.eye(2)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (FRAME, COLUMNS),
        (FRAME.set_index("zip").set_index(np.array([7, 5]), append=True), COLUMNS),
        ((FRAME, pd.Series(["a", None], index=[9, 4])), COLUMNS | {"y": [b"a", b""]}),
        ((FRAME, [0, 1]), COLUMNS | {"y": [0, 1]}),
        ((X, X), {"x": X.tolist(), "y": X.tolist()}),
        (
            {"Image": X, "label": ["a", None]},
            {"image": X.tolist(), "label": [b"a", b""]},
        ),
        (
            pd.DataFrame({"a": [1, "?"], "b": [X, X]}),
            {"a": [1, np.nan], "b": [X.tolist()] * 2},
        ),
    ],
)
def test_frames_and_arrays_are_columns(data, expected):
    np.testing.assert_equal(reading.read(Given(data)).train.lists, expected)


@pytest.mark.parametrize("pair", [(FRAME, FRAME[:1]), ((X, [0, 1]), (X[:1], [0]))])
def test_a_pair_is_a_training_and_a_test_split(pair):
    found = reading.read(Given(pair))

    assert [
        len(next(iter(part.columns.values()))) for part in vars(found).values()
    ] == [2, 1]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, [1, 2, 3]), "differ in length"),
        (FRAME[:0], "holds no records"),
        ((FRAME.assign(y=1), [0, 1]), "both x and y have a column 'y'"),
        (pd.DataFrame({"a": [X, X[:1]]}), "several shapes"),
        ({1, 2}, "Expected a DataFrame"),
    ],
)
def test_what_is_no_data_is_refused(data, message):
    with pytest.raises(tffrun.Error, match=message):
        reading.read(Given(data))


def test_a_dict_may_name_the_splits():
    frame = pd.DataFrame({"x": pd.cut([1, 5], [0, 2, 9]), "label": [0, 1]})

    found = reading.read(Given({"test": frame[1:], "train": frame[:1]}))

    assert (found.train.lists["x"], found.test.lists["x"]) == ([b"(0, 2]"], [b"(2, 9]"])


def test_x_and_y_in_different_orders_are_refused():
    frame = pd.DataFrame({"x": [1, 2, 3]})

    with pytest.raises(tffrun.Error, match="same index in different orders"):
        reading.read(Given((frame[::-1], frame.x)))
