"""Words add up to what the totals add up to, or else to an error."""

import math

import ml_dtypes
import numpy as np
import pytest

from tffrun.privacy.fixed_point import Layout, Overflow


def summed(*sites):
    layout = Layout.of([sites[0]])
    words = sum(layout.encode([each]) for each in sites)
    if (suited := layout.suited(words)) != layout:
        words = sum(suited.encode([each]) for each in sites)
        assert suited.suited(words) == suited
    (total,), is_finite = suited.decode(words)
    assert (total.dtype, total.shape) == (sites[0].dtype, sites[0].shape)
    return total if is_finite else None


@pytest.mark.parametrize("dtype, reach", [(np.float32, 36), (np.float64, 300)])
def test_a_small_array_is_exact_whatever_its_numbers(dtype, reach):
    rng = np.random.default_rng(0)
    sites = rng.normal(size=(5, 500)) * 10 ** rng.uniform(-reach - 9, reach, (5, 500))
    sites = sites.astype(dtype)
    sites[1, :99] = -sites[0, :99]

    exact = np.array([math.fsum(column) for column in sites.T.tolist()], dtype)
    np.testing.assert_allclose(summed(*sites), exact, rtol=np.finfo(dtype).eps)


@pytest.mark.parametrize("size", [1e-36, 1e-9, 1e-3, 1, 1e6, 1e30])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64])
def test_a_large_array_is_rounded_less_than_its_dtype_rounds(dtype, size):
    sites = (np.random.default_rng(1).normal(size=(7, 50, 40)) * size).astype(dtype)

    exact, eps = sites.astype(np.clongdouble).sum(0), np.finfo(dtype).eps
    assert (abs(summed(*sites) - exact) <= eps * (abs(exact) + size / 10)).all()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("count", [3, 3000])
def test_half_precision(dtype, count):
    assert (summed(np.full(count, 1.5, dtype), np.full(count, -4, dtype)) == -2.5).all()


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64, np.uint32, np.uint64])
def test_integers_are_exact_up_to_their_limits_and_an_error_beyond(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    first = np.array([high - 5, low + 5, 0], dtype)

    assert summed(first, np.array([5, 0, 7], dtype)).tolist() == [high, low + 5, 7]
    for beyond in [[6, 0, 0], [0, -6, 0]][: 2 if low else 1]:
        with pytest.raises(Overflow, match=np.dtype(dtype).name):
            summed(first, np.array(beyond, dtype))


@pytest.mark.parametrize("count", [1, 2000])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_overflow_and_nan_are_never_a_number(dtype, count):
    huge = np.full(count, np.finfo(dtype).max * 0.75, dtype)

    with pytest.raises(Overflow):
        summed(huge, huge)
    assert (summed(huge, -huge) == 0).all()
    for fault in np.nan, np.inf:
        assert summed(huge, np.r_[fault, huge[1:]].astype(dtype)) is None


def test_a_total_that_does_not_fit_does_not_lay_the_others_bare():
    large = np.full(2000, 1e20, np.float32)
    words = Layout.of([large]).encode([large])[-2000:]

    assert len(set(words.tolist())) == 2000
