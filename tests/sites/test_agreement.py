"""Another unit or spelling is found, and an honest difference is let through."""

import json

import numpy as np
import pandas as pd
import pytest

import tffrun
from tests.sites.conftest import patients
from tffrun.records import agreement
from tffrun.records.statistics import Moments, Statistics, Summary

RNG = np.random.default_rng(0)


def normal(mean, deviation):
    return RNG.normal(mean, deviation, 300)


def skewed(median, sigma):
    return median * RNG.lognormal(0, sigma, 300)


def blamed(*sites, label=""):
    """Takes each site's numbers or values, and returns those that would stop a run."""
    are_numbers = isinstance(sites[0], np.ndarray)
    told = [
        Statistics(summaries={"x": Summary(moments=(Moments.of(each),))})
        if are_numbers
        else Statistics(counts={"x": dict.fromkeys(each, 9)})
        for each in sites
    ]
    moments = agreement.moments_in(sum(told, Statistics()))
    told = list(map(agreement.roughened, told))
    probe = agreement.Pooled({}, {}, moments=moments)
    spreads = [agreement.standing_out(own, probe) for own in told]
    pooled = agreement.Pooled.of(told, spreads, [] if are_numbers else ["x"], label)
    sent = json.dumps(vars(pooled) | {"moments": moments})
    pooled = agreement.Pooled(**json.loads(sent))
    found = (list(agreement.findings(own, pooled, label)) for own in told)
    return [
        at for at, own in enumerate(found) if any(f.kind != "population" for f in own)
    ]


@pytest.mark.parametrize(
    "usual, other",
    [
        (skewed(1, 0.3), skewed(88.4, 0.3)),  # Creatinine
        (skewed(100, 0.3), skewed(100 / 18, 0.25)),  # Glucose
        (normal(75, 14), normal(78, 15) * 2.2046),  # Pounds
        (normal(170, 9), normal(1.72, 0.1)),
        (normal(170, 9), normal(168, 9) / 2.54),
        (normal(37, 0.6), normal(37.2, 0.7) * 1.8 + 32),
        (normal(37, 0.6), normal(37, 0.6) + 273.15),
        (skewed(5, 0.6), skewed(50, 0.6)),
        (skewed(5, 1.2), skewed(5000, 1.2)),
        (normal(0, 1), normal(0, 1000)),
    ],
)
def test_another_unit_is_blamed_on_the_site_that_has_it(usual, other):
    assert blamed(usual, other, usual[::2], usual[1::2]) == [1]
    assert len(blamed(usual, other)) == 1
    assert len(blamed(usual, usual, other, other)) == 2


@pytest.mark.parametrize(
    "one, other",
    [
        (RNG.uniform(0, 18, 300), RNG.uniform(18, 90, 300)),  # Ages
        (normal(8, 4), normal(80, 6)),
        (normal(6, 4), normal(55, 18)),
        (normal(25, 10), normal(78, 16)),  # Children's weights
        (skewed(1, 0.3), skewed(2, 0.5)),
        (skewed(1000, 1), skewed(4000, 1)),
        (normal(2010, 1), normal(2022, 0.5)),  # Years
        (normal(10001, 20), normal(94100, 30)),  # Postcodes
        (1.0 * (np.arange(9000) < 5), 1.0 * (np.arange(300) < 200)),
        (np.full(50, 1.0), np.full(50, 700.0)),
    ],
)
def test_an_honest_difference_in_numbers_stops_nothing(one, other):
    assert (
        blamed(one, other) == blamed(one, one, other) == blamed(other, other, one) == []
    )


@pytest.mark.parametrize(
    "usual, other, label",
    [
        (["yes", "no"], ["Y", "N"], ""),
        (["yes", "no"], ["N"], ""),
        (["male", "female"], ["M", "F", "U", "X"], ""),
        (["home", "admitted"], ["in", "out"], "x"),
        (["yes", "no", "unknown"], ["True", "False", "unknown"], ""),
        (["male", "female", "other"], ["M", "F", "other"], ""),
        (["sent home", "admitted"], ["Sent_Home", "admitted"], ""),
        (["benign", "malignant"], ["B", "M"], "x"),
        (["yes", "no"], ["ja", "nein"], "x"),
        ([0, 1], [1, 2], "x"),
        ([0, 1], [-1, 1], "x"),
    ],
)
def test_another_spelling_is_blamed_on_the_site_that_has_it(usual, other, label):
    assert blamed(usual, other, usual, label=label) == [1]
    assert blamed(usual, usual, usual, other, other, label=label) == [3, 4]
    assert blamed(usual, usual, other, other, label=label)


@pytest.mark.parametrize(
    "sites, label",
    [
        ([["ward a", "ward b"], ["icu", "day care"]], ""),
        ([["A", "B", "O"], ["A", "B", "AB", "O"]], ""),
        ([["I", "II"], ["II", "III", "IV"]], "x"),
        ([["N", "S"], ["F", "G"]], ""),
        ([["E11", "I10"], ["E11.9", "I10.1"]], ""),
        ([["cat", "dog"], ["bird", "fish"]], "x"),
        ([["yes"], ["no"], ["yes", "no"]], "x"),
        ([[0, 1], [2, 3], [4, 5]], "x"),
        ([[0, 1], [1, 2], [0, 2]], "x"),
    ],
)
def test_sites_with_other_values_stop_nothing(sites, label):
    assert blamed(*sites, label=label) == []


def test_a_dry_run_names_site_and_column_and_a_flag_excuses_it(
    consortium, tmp_path, caplog
):
    south = patients(2).replace({"smoker": {"yes": "Y", "no": "N"}})
    consortium.start("east", patients(0).assign(age=RNG.uniform(0, 18, 200)))
    consortium.start("north", patients(1))
    consortium.start("south", south.assign(level=south.level * 88.4))
    settings = {"data": "workers", "dry_run": True, "out": tmp_path / "run"}

    with consortium.listen(["east", "north", "south"]) as cluster:
        with pytest.raises(tffrun.Error) as raised:
            tffrun.train(cluster, **settings)
        plan = tffrun.train(cluster, **settings, may_differ=["Level", "smoker"])

    _, unit, spelling, advice = str(raised.value).splitlines()
    assert "At south, column 'level' seems to be in another unit" in unit
    assert "has 'N', 'Y', where other sites have 'no', 'yes', as at east" in spelling
    assert advice.endswith("--may_differ=level,smoker.")
    assert "At east, column 'age' differs a lot" in caplog.text
    assert "No site seems to have another unit" in str(plan)
    assert not (tmp_path / "run").exists()


def test_predicting_says_when_a_column_is_far_outside(cluster, tmp_path, caplog):
    trained = patients(0).assign(level=lambda rows: rows.level * 88.4)
    tffrun.train(cluster, data=trained, model="logreg", rounds=1, out=tmp_path / "run")

    def warned(rows):
        caplog.clear()
        tffrun.predict(tmp_path / "run", rows, tmp_path / "out.csv")
        return [line for line in caplog.messages if "far outside" in line]

    assert not warned(trained[:50]) and not warned(trained[:1])
    (unit,) = warned(patients(1))
    assert "'level'" in unit and "another unit" in unit
    (far,) = warned(trained[:1].assign(age=700))
    assert "'age'" in far
    assert len(pd.read_csv(tmp_path / "out.csv")) == 1
