"""Epsilon against closed forms and `dp_accounting`, and the ledger that keeps it."""

import dp_accounting
import numpy as np
import pytest
from scipy import optimize, stats

import tffrun
from tffrun.privacy import accounting, randomness
from tffrun.privacy.ledger import Ledger, OverBudget
from tffrun.privacy.releases import DpSgd, Release

DELTA = 1e-5


@pytest.mark.parametrize("noise, steps", [(10, 100), (0.7, 1), (300, 5), (1, 50)])
def test_epsilon_is_just_above_the_exact_one_for_the_gaussian_mechanism(noise, steps):
    def delta(epsilon, mu=steps**0.5 / noise):
        tails = stats.norm.logcdf([mu / 2 - epsilon / mu, -mu / 2 - epsilon / mu])
        return np.exp(tails[0]) - np.exp(epsilon + tails[1])

    exact = optimize.brentq(lambda epsilon: delta(epsilon) - DELTA, 0, 200)
    found = accounting.epsilon([Release(noise, steps=steps)], DELTA)
    assert exact <= found < 1.005 * exact


def test_sampled_steps_and_a_survey_compose_as_in_dp_accounting():
    gaussian = dp_accounting.GaussianDpEvent
    theirs = dp_accounting.pld.PLDAccountant().compose(gaussian(8))
    theirs.compose(dp_accounting.PoissonSampledDpEvent(0.02, gaussian(1.1)), 900)
    releases = [Release(1.1, 0.02, 450)] * 2 + [Release(8, delta=DELTA / 2)]

    found = accounting.epsilon(releases, DELTA)

    assert 1 <= found / theirs.get_epsilon(DELTA / 2) < 1.01
    assert accounting.epsilon(releases, DELTA / 2) == np.inf


@pytest.mark.parametrize("budget", [0.05, 3, 60])
def test_the_noise_for_a_budget_nearly_uses_it_up(budget):
    def spent(noise):
        return accounting.epsilon([Release(noise, 0.1, 200)], DELTA)

    assert 0.99 * budget < spent(accounting.noise_for(budget, spent)) <= budget


def test_the_worst_client_is_not_always_the_smallest():
    each = [[DpSgd(2, 20).release(size)] for size in (5, 20, 21, 400)]

    worst = accounting.worst_epsilon(each, DELTA)

    assert (
        worst == accounting.epsilon(each[2], DELTA) > accounting.epsilon(each[0], DELTA)
    )


def test_a_ledger_forgets_nothing_and_stops_at_its_budget(tmp_path):
    path, step = tmp_path / "ledger", Release(5)
    budget = accounting.epsilon([step] * 3, DELTA)
    one, other = (Ledger(path, DELTA, budget) for _ in range(2))
    one.spend([("a", step), ("b", step)])
    other.spend([(None, step)])
    with path.open("a") as file:
        file.write('[["a", [5, 1.')  # As a crash leaves it.
    one.spend([("a", step)])

    for entries in [("a", step)], [(None, step)], [("b", step)] * 2:
        with pytest.raises(OverBudget):
            Ledger(path, DELTA, budget).spend(entries)
    other.spend([("b", step)])
    assert one.epsilon == budget
    path.write_text("nonsense\n" + path.read_text())
    with pytest.raises(tffrun.Error, match="is damaged"):
        Ledger(path, DELTA).spend([])


def test_the_systems_randomness_has_the_right_distributions():
    assert stats.kstest(randomness.normal(200_000), "norm").pvalue > 1e-9
    drawn = len(randomness.poisson_sample(100_000, 0.3))
    assert stats.binomtest(drawn, 100_000, 0.3).pvalue > 1e-9
