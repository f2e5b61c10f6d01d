"""Summaries, paired tests and agreement. An infinite value (a missed structure) is the worst one, never left out."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, nan

import numpy as np
from numpy.typing import ArrayLike, NDArray

RESAMPLES = 4000
ALPHA = 0.05
DECIMALS = 9  # differences below this are rounding, and count as ties


@dataclass(frozen=True)
class MetricSummary:
    """`low` and `high` bound the 95% percentile-bootstrap interval of the mean. One value has no spread: NaN."""

    n: int
    mean: float
    sd: float
    median: float
    low: float
    high: float


def summarise(values: ArrayLike) -> MetricSummary:
    """Summarise one or more values. The resampling is seeded, so a report can be reproduced."""
    from scipy import stats

    sample = np.sort(np.asarray(values, dtype=float))
    with np.errstate(invalid="ignore"), warnings.catch_warnings():  # differences may be infinite in both directions
        warnings.simplefilter("ignore", stats.DegenerateDataWarning)
        mean, median = float(sample.mean()), float(np.median(sample))
        if len(sample) < 2:
            return MetricSummary(1, mean, nan, median, nan, nan)
        resampled = stats.bootstrap([sample], np.mean, n_resamples=RESAMPLES, method="percentile", random_state=0)
    # SciPy's own interval interpolates between two means, which gives NaN if one of them is infinite.
    low, high = np.quantile(resampled.bootstrap_distribution, [ALPHA / 2, 1 - ALPHA / 2], method="nearest").tolist()
    return MetricSummary(len(sample), mean, float(sample.std(ddof=1)) if np.isfinite(mean) else inf, median, low, high)


def differences(first: ArrayLike, second: ArrayLike) -> NDArray[np.float64]:
    """``second - first``, where two misses tie."""
    a, b = np.asarray(first, dtype=float), np.asarray(second, dtype=float)
    return np.subtract(b, a, out=np.zeros(len(a)), where=a != b).round(DECIMALS)


def signed_rank_sum(paired_differences: ArrayLike) -> float:
    """The direction that `wilcoxon` tests: positive if the second values are the larger."""
    from scipy import stats

    changes = np.asarray(paired_differences, dtype=float)
    changes = changes[changes != 0]
    return float(np.sign(changes) @ stats.rankdata(np.abs(changes)))


def wilcoxon(paired_differences: ArrayLike) -> float:
    """The p value of the two-sided Wilcoxon signed-rank test. Pairs that are equal are dropped, as Wilcoxon did."""
    from scipy import stats

    changes = np.asarray(paired_differences, dtype=float)
    changes = changes[changes != 0]
    if not changes.size:
        return 1.0
    # The exact distribution, which also holds with tied ranks: each doubled rank is added or not, by a fair coin.
    ranks = np.rint(2 * stats.rankdata(np.abs(changes))).astype(int)
    smaller = min(ranks[changes > 0].sum(), ranks[changes < 0].sum())
    chances = np.zeros(smaller + 1)
    chances[0] = 1
    for rank in ranks:
        chances[rank:] = chances[rank:] + chances[: max(smaller + 1 - rank, 0)]
        chances /= 2
    return min(1.0, 2 * float(chances.sum()))


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down correction of one family of tests."""
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1)).clip(max=1)
    return corrected.tolist()


def weighted_kappa(first: ArrayLike, second: ArrayLike) -> float:
    """Cohen's kappa with linear weights, for two observers' ratings of the same items. NaN if no rating varies."""
    a, b = np.asarray(first, dtype=float), np.asarray(second, dtype=float)
    by_chance = np.mean([np.abs(a - rating).mean() for rating in b])
    return float(1 - np.abs(a - b).mean() / by_chance) if by_chance else nan
