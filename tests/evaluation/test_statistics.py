from math import inf

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from nnunet_pelvic.evaluation.statistics import differences, holm, summarise, weighted_kappa, wilcoxon


@given(st.integers(0, 2**32), st.integers(1, 45))
def test_wilcoxon_is_scipys_exact_test(seed, n):
    changes = np.random.default_rng(seed).normal(0.3, 1, n)
    assert wilcoxon(changes) == pytest.approx(stats.wilcoxon(changes, method="exact").pvalue)


def test_wilcoxon_stays_exact_with_ties_and_zeros():
    changes = [1, 1, -1, 2, 2, 0, 3, -2, 4]
    assert wilcoxon(changes) == pytest.approx(stats.wilcoxon(changes, method=stats.PermutationMethod()).pvalue)
    assert wilcoxon([0, 0]) == 1


def test_a_miss_takes_the_worst_rank_and_two_misses_tie():
    changes = differences([1, 1, inf, 1], [2, inf, inf, 0.5])
    assert changes.tolist() == [1, inf, 0, -0.5]
    assert wilcoxon(changes) == wilcoxon([1, 99, -0.5])


def test_holm_steps_down():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])


def test_the_bootstrap_interval_is_scipys():
    values = np.random.default_rng(1).normal(10, 2, 40)
    summary = summarise(values)
    interval = stats.bootstrap([values], np.mean, method="percentile", random_state=2).confidence_interval
    assert (summary.low, summary.high) == pytest.approx(interval, abs=0.05)
    assert summary.sd == pytest.approx(stats.tstd(values))


def test_a_miss_makes_the_mean_infinite_and_moves_the_median():
    summary = summarise([1, 2, 3, inf])
    assert (summary.mean, summary.median, summary.high) == (inf, 2.5, inf)


def test_kappa_by_hand():
    # They disagree by 1/4 on average, and by 18/16 if paired at random.
    assert weighted_kappa([1, 2, 3, 4], [1, 2, 3, 3]) == pytest.approx(1 - 0.25 / 1.125)
