import numpy as np
import pytest
from scipy import stats

from distreplay.core.intervals import estimate, in_words, mean_interval, rate_interval
from distreplay.core.scorer import Outcome


@pytest.mark.parametrize("count", [2, 3, 5, 30, 100, 20_000])
def test_the_interval_of_a_mean_is_students(count):
    values = np.random.default_rng(count).normal(0, 7, count)
    expected = stats.ttest_1samp(values, 0).confidence_interval(0.95)
    assert mean_interval(values.tolist()) == pytest.approx(expected, abs=1e-4 * np.ptp(expected))


@pytest.mark.parametrize("count", [1, 2, 10, 30, 100])
def test_the_interval_of_a_rate_is_wilsons_and_holds_any_true_rate(count):
    wins = np.arange(count + 1)
    found = np.array([rate_interval(won / count, count) for won in wins])
    expected = [stats.binomtest(won, count).proportion_ci(0.95, "wilsoncc") for won in wins]
    assert found == pytest.approx(np.array(expected))
    for rate in np.linspace(0, 1, 201):
        holds = (found[:, 0] <= rate) & (rate <= found[:, 1])
        assert stats.binom.pmf(wins, count, rate)[holds].sum() > 0.94


def test_one_episode_or_equal_ones_of_an_env_that_says_nothing_of_success():
    one = estimate([Outcome(-120.0, 5, None)])
    assert (one["return_interval"], one["success"], one["success_interval"]) == (None, None, None)
    assert in_words(one) == "return -120.0"
    assert estimate([Outcome(0.1, 5, None)] * 100)["return_interval"] == [0.1, 0.1]
