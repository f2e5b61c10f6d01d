"""A control chart for one series of values: CUSUMs of sequential normal scores.

Each value is ranked among the ones before it, and the rank is turned into a standard normal score. While nothing
changes these scores are independent, whatever the distribution of the values. So the rate of false alarms is the same
for every structure and clinic, and no single outlier can raise one. Ties, such as many unedited contours, lower it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

import numpy as np
from numpy.typing import NDArray

LEARNING = 10  # values that only serve as the first reference
MEMORY = 200  # a value is ranked among this many before it, at most
ALLOWANCE = 0.5  # taken off each score: half the shift, in standard deviations, that is found soonest
PROMPT_LIMIT = 4.5  # for what must be found soon; benchmarks/monitor.py measures how soon
STRICT_LIMIT = 8.0  # for the many other charts, which together must not add as many false alarms again
SAME_DRIFT = 30  # values after a signal within which the next belongs to the same drift
SETTLING = 20  # values after its last signal before a drift can be said to have ended
ENDED_RANK = 0.6  # the mean rank among the old values, from 0 to 1, below which the latest are like them again


@dataclass(frozen=True)
class Stretch:
    """A stretch of values that lie to one side of the usual, by their indices.

    Attributes:
        began: Where the evidence started to gather.
        signals: Each value at which it passed the limit.
    """

    rose: bool
    began: int
    signals: tuple[int, ...]


def reference(values: NDArray[np.float64], index: int) -> NDArray[np.float64]:
    """The values that the one at `index` is held against."""
    return values[max(index - MEMORY, 0) : index]


def rank(value: float, others: NDArray[np.float64]) -> float:
    """Where `value` lies among `others`, between 0 and 1. Among its equals it lies in the middle."""
    below = np.count_nonzero(others < value)
    tied = np.count_nonzero(others == value)
    return float(below + (tied + 1) / 2) / (len(others) + 1)


def normal_scores(values: NDArray[np.float64]) -> list[float]:
    """For each value, how many standard deviations it lies above its reference; 0 for the first few."""
    quantile = NormalDist().inv_cdf
    return [quantile(rank(value, reference(values, i))) if i >= LEARNING else 0.0 for i, value in enumerate(values)]


def cusum(scores: Sequence[float], limit: float, *, rising: bool) -> tuple[list[float], list[Stretch]]:
    """The evidence of a change in one direction after each score, as a share of `limit`; and where it passed 1."""
    evidence: list[float] = []
    runs: list[Stretch] = []
    total = 0.0
    began = 0
    for index, score in enumerate(scores):
        if total == 0:
            began = index
        total = max(total + (score if rising else -score) - ALLOWANCE, 0)
        evidence.append(total / limit)
        if total <= limit:
            continue
        total = 0
        if runs and began - runs[-1].signals[-1] <= SAME_DRIFT:
            runs[-1] = Stretch(rising, runs[-1].began, (*runs[-1].signals, index))
        else:
            runs.append(Stretch(rising, began, (index,)))
    return evidence, runs


def lasts(since: Sequence[float], before: NDArray[np.float64], *, rose: bool) -> bool:
    """Whether the values `since` a drift's last signal still differ from those `before` it, and are not the norm."""
    if len(since) < SETTLING:
        return True
    if len(since) >= MEMORY:
        return False
    mean = fmean(rank(value, before) for value in since[-SAME_DRIFT:])
    return (mean if rose else 1 - mean) > ENDED_RANK
