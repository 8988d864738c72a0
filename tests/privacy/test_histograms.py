"""One unit moves a private survey's histograms no more than is accounted for."""

import numpy as np
import pytest

from tffrun.privacy import histograms, randomness
from tffrun.records import private_statistics
from tffrun.records.options import Column
from tffrun.records.records import Records
from tffrun.records.statistics import Question


@pytest.mark.parametrize("seed", range(5))
def test_a_unit_adds_a_vector_of_norm_1(seed):
    rng = np.random.default_rng(seed)
    values, units = rng.zipf(1.1, 9000), rng.choice([0, 1, 2, 2, 2, 2, 2], 9000)

    def weights(kept):
        return histograms._weights(values[kept], units[kept])

    added = weights(units < 3).sub(weights(units < 2), fill_value=0)
    assert np.linalg.norm(added) == pytest.approx(1)
    assert np.count_nonzero(added.round(12)) <= 1000


def test_a_value_of_one_unit_passes_with_the_chance_delta():
    lone = np.arange(200_000)
    found = histograms.common_values(lone, lone, 3, 0.01, has_one_each=True)

    assert len(found) == pytest.approx(2000, abs=300)


def test_the_histograms_of_a_survey_add_up_to_its_noise(monkeypatch):
    """Each deviation shows in its noisy sums, once every draw is 1."""
    deviations = []

    class Draws:
        __array_priority__, __array_ufunc__ = 99, None

        def __init__(self, *shape):
            self.shape = shape

        def __rmul__(self, deviation):
            deviations.append(deviation)
            return np.zeros(self.shape)

    monkeypatch.setattr(randomness, "normal", Draws)
    rng = np.random.default_rng(0)
    columns = {"x": rng.normal(size=999), "y": rng.integers(2, size=999) * 1.0}
    columns["ward"] = rng.choice([b"a", b"b"], 999).astype(object)
    schema = {"x": Column("number"), "y": Column("number"), "ward": Column("text")}
    privacy = {"noise": 2.0, "delta": 1e-7, "by_client": False}
    question = Question(["x", "y"], ["ward", "y"], label="y", privacy=privacy)

    private_statistics.measure(Records(columns), np.array([999]), schema, question)

    assert len(deviations) == 7
    assert 0.85 / 2**2 < sum(each**-2 for each in deviations) <= 1 / 2**2


@pytest.mark.parametrize(
    "mean, deviation", [(0, 1), (60, 12), (-3e6, 1e6), (2e-7, 1e-7)]
)
def test_a_scale_is_found_without_bounds(mean, deviation):
    values = np.random.default_rng(0).normal(mean, deviation, 5000)
    values[0] = 1e30

    found = histograms.mean_and_deviation(
        values, np.arange(5000), 5000, 15, 1e-7, has_one_each=True
    )

    assert abs(found[0] - mean) < deviation / 2 and 0.5 < found[1] / deviation < 2
