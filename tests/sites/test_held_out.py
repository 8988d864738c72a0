"""How a site censors the totals of its held-out records."""

import numpy as np
import pytest
from sklearn import metrics

from tffrun.modeling.scores import SQUASH, Scores
from tffrun_worker.guard import held_out
from tffrun_worker.guard.rules import Forbidden

BINS = 1 << 17
RANKING = "ranks", "rank_variances", "pairs_lost"


def told_of(labels, odds):
    ranks = np.zeros((1, 2, BINS), np.float32)
    places = ((1 + odds / (SQUASH + np.abs(odds))) * BINS / 2).astype(int)
    np.add.at(ranks[0], (labels, places), 1)
    return held_out.censored(RANKING, [ranks, 0 * ranks, np.zeros(1, np.float32)], 5)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "sites, records, share",
    [(1, 40, 0.5), (2, 100, 0.3), (4, 200, 0.1), (3, 5000, 0.02)],
)
def test_no_bin_has_few_records_and_the_auc_stays(seed, sites, records, share):
    rng = np.random.default_rng(seed)
    labels = (rng.random((sites, records)) < share).astype(int)
    odds = rng.normal(1.5 * labels + 0.3 * np.arange(sites)[:, None] - 2)

    told = list(map(told_of, labels, odds))

    for counts, variances, _ in told:
        assert counts[counts > 0].min() >= 5 and counts.sum() == records
        assert not variances[counts == 0].any()
    sums = dict(zip(RANKING, map(sum, zip(*told, strict=True)), strict=True))
    sums |= {"labels": 1, "loss": 0, "hits": 0}
    found = Scores(["auc", "pr_auc"], "classification", 1).of(sums)
    exact = labels.ravel(), odds.ravel()
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(*exact), abs=0.005)
    assert found["pr_auc"] == pytest.approx(
        metrics.average_precision_score(*exact), abs=0.03
    )


def test_the_scores_of_a_class_with_few_records_do_not_leave():
    labels, odds = np.r_[np.ones(4, int), np.zeros(50, int)], np.linspace(-3, 3, 54)

    for a, b in zip(
        told_of(labels, odds), told_of(labels, odds + 2 * labels), strict=True
    ):
        assert not (a.any() or b.any())


def counts_of(cells):
    cells = np.array(cells, np.float32)
    return [cells.ravel(), np.stack([cells.diagonal(), cells.sum(0), cells.sum(1)])]


def test_counts_are_exact_unless_one_is_small():
    totals = counts_of([[21, 7], [0, 13]])

    told = held_out.censored(["confusion", "by_class"], totals, 5)

    np.testing.assert_equal(told, totals)


def test_rounded_counts_are_near_and_right_on_average():
    rng = np.random.default_rng(0)
    sites = [counts_of(9 * np.eye(10) + rng.poisson(0.1, (10, 10))) for _ in range(200)]

    told = [held_out.censored(["confusion", "by_class"], each, 5) for each in sites]

    for (cells, by_class), (exact, _) in zip(told, sites, strict=True):
        assert not (cells % 5).any() and not (by_class % 5).any()
        assert np.abs(cells - exact).max() < 5 and not cells[exact == 0].any()
    scores = Scores(["f1"], "classification")
    rounded, true = (
        scores.of(
            {
                "by_class": sum(site[1] for site in each),
                "labels": 1,
                "loss": 0,
                "hits": 0,
            }
        )
        for each in (told, sites)
    )
    assert rounded["f1"] == pytest.approx(true["f1"], abs=0.005)


def test_the_curve_of_a_keras_metric_has_no_step_at_one_records_score():
    scores = np.array([3, 20, 41, 42, 44, 120, 121, 150, 170, 189])
    found = np.float32([(scores >= threshold).sum() for threshold in range(200)])
    totals = [found, 10 - found, np.float32(17), np.float32([0.5, 3])]

    hits, misses, *others = held_out.censored(["own"] * 4, totals, 5)

    assert {at: step for at, step in enumerate(np.diff(hits)) if step} == {
        30: -5,
        150: -5,
    }
    np.testing.assert_array_equal(hits + misses, 10)
    assert [each.tolist() for each in others] == [17, [0.5, 3]]


@pytest.mark.parametrize(
    "names", [[], ["scores"], ["loss"], ["confusion", "loss"], ["pairs_lost"]]
)
def test_a_total_without_a_rule_does_not_leave(names):
    with pytest.raises(Forbidden, match="only the sums of the trainer's metrics"):
        held_out.censored(names, [np.ones(40, np.float32)], 5)
