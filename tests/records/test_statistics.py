"""Statistics against NumPy on all records, and tokens against TensorFlow's."""

import json

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tffrun.modeling.tokens import RESERVED, Text
from tffrun.records import statistics, tokens
from tffrun.records.options import Column
from tffrun.records.records import Records
from tffrun.records.statistics import Question, Statistics

rng = np.random.default_rng(0)


def measured(values, **question):
    column = Column("text" if values.dtype == object else "number", values.shape[1:])
    found = statistics.measure(
        Records({"x": values}), {"x": column}, Question(["x"], **question)
    )
    return Statistics.from_json(json.loads(json.dumps(found.to_json())))


@pytest.mark.parametrize("shape", [(), (3,), (4, 2)])
@pytest.mark.parametrize(("mean", "deviation"), [(0, 1), (1e9, 1e-3)])
def test_the_moments_of_sites_add_up_to_those_of_all(shape, mean, deviation):
    values = rng.normal(mean, deviation, (90, *shape))
    values[rng.random(values.shape) < 0.1] = np.nan

    total = measured(values[:1]) + measured(values[1:70]) + measured(values[70:])

    moments, others = total.summaries["x"].moments[-1], tuple(range(max(len(shape), 1)))
    np.testing.assert_allclose(moments.mean, np.nanmean(values, others))
    np.testing.assert_allclose(moments.deviation, np.nanstd(values, others), 1e-4)


def test_a_constant_has_no_deviation():
    total = measured(np.full(7, 0.1)) + measured(np.full(1000, 0.1))

    assert total.summaries["x"].moments[0].deviation == 0


def test_counts_add_up_in_sorted_order():
    parts = [b"b", b"", b"b"], [b"\xff", b"b", b"a"]

    one, other = (measured(np.array(part, object), counted=["x"]) for part in parts)

    assert list((one + other).counts["x"].items()) == [
        ("a", 1),
        ("b", 3),
        ("\udcff", 1),
    ]


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        ([*rng.normal(18, 4, 200), *[-200] * 9], (-200,)),
        ([*rng.normal(18, 4, 200), *[999] * 9], (999,)),
        ([*rng.integers(90, size=200), *[-1] * 9], (-1,)),
        ([*rng.lognormal(size=200), *[0] * 99], ()),
        ([*rng.normal(18, 4, 200), 999], ()),
        ([0, 1, 50] * 50, ()),
    ],
)
def test_a_code_for_no_value_stands_apart_and_repeats(values, codes):
    assert measured(np.array(values, float)).summaries["x"].codes == codes


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(
    st.lists(
        st.text(" \t\r\n\0aB1'\u2019.!äİΣς€😀\u00a0\u0301中", max_size=9),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from(["words", "chars"]),
)
def test_the_tokens_that_are_counted_are_those_that_the_model_gets(texts, unit):
    texts = np.array([text.encode() for text in texts], object)
    found, sizes = tokens.split(texts, unit)
    vocabulary = [*RESERVED, *dict.fromkeys(found.to_pylist()), "unused"]

    ids = Text(unit, 30, vocabulary).ids(tf.constant(texts)).numpy()

    assert (ids > 0).sum(1).tolist() == sizes.tolist()
    assert [vocabulary[each] for each in ids[ids > 0]] == found.to_pylist()
