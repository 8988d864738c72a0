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
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize(
    "matrix, expected",
    [
        ([[21, 7], [0, 13]], [[21, 7], [0, 13]]),
        ([[21, 1], [4, 13]], [[20, 0], [5, 15]]),
    ],
)
def test_counts_are_exact_unless_one_is_small(matrix, expected):
    def totals(cells):
        cells = np.array(cells, np.float32)
        return [cells.ravel(), np.stack([cells.diagonal(), cells.sum(0), cells.sum(1)])]

    told = held_out.censored(["confusion", "by_class"], totals(matrix), 5)

    for found, wanted in zip(told, totals(expected), strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_the_counts_in_a_keras_metric_move_in_steps_of_min_count():
    totals = [np.float32([17, 16, 9, 1]), np.float32(17), np.float32([0.5, 3])]

    told = held_out.censored(["own"] * 3, totals, 5)

    assert [each.tolist() for each in told] == [[15, 15, 10, 0], 17, [0.5, 3]]


@pytest.mark.parametrize(
    "names", [[], ["scores"], ["loss"], ["confusion", "loss"], ["pairs_lost"]]
)
def test_a_total_without_a_rule_does_not_leave(names):
    with pytest.raises(Forbidden, match="only the sums of the trainer's metrics"):
        held_out.censored(names, [np.ones(40, np.float32)], 5)
