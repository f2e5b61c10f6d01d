"""Whether a stack lacks slices between its ends."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

WIDE_GAP = 1.5  # times the narrowest gap, or a slice's thickness: one missing slice doubles the distance


def missing_slices(
    planes: ArrayLike,
    numbers: Sequence[float | None],
    thicknesses: Sequence[float | None],
    *,
    more_are_listed: bool = False,
) -> str | None:
    """The gap that shows slices to be missing, in words; None if every wide gap may be the scanner's own.

    Args:
        planes: Each slice's height in mm, increasing.
        numbers: Their instance numbers.
        thicknesses: Their stated thicknesses in mm.
        more_are_listed: Whether a structure set lists these slices and others.
    """
    heights = np.asarray(planes, dtype=float)
    gaps = np.diff(heights)
    if not gaps.size:
        return None
    wide = gaps > WIDE_GAP * gaps.min()
    steps = np.abs(np.diff(np.array(numbers, dtype=float)))
    numbered = bool(steps[~wide].min() > 0)
    stated = np.array([thickness or np.nan for thickness in thicknesses])
    uncovered = gaps > WIDE_GAP * np.maximum(stated[:-1], stated[1:])

    # A run of equal wide gaps is a coarser part of the scan, but a lone one of whole slices looks like a loss.
    like_a_loss = _lone(gaps) & _whole_slices(gaps)
    lost = like_a_loss & uncovered
    if numbered:
        lost |= steps > np.median(steps[~wide])
    else:
        lost |= uncovered
    if more_are_listed or not numbered:
        lost |= like_a_loss
    lost &= wide
    if not lost.any():
        return None
    at = np.argmax(np.where(lost, gaps, 0))
    return (
        f"there is a gap of {gaps[at]:.4g} mm after z = {heights[at]:g} mm, where others are {gaps.min():.3g} mm apart"
    )


def _lone(gaps: NDArray) -> NDArray[np.bool_]:
    alike = np.isclose(gaps[1:], gaps[:-1], rtol=0.1)
    return ~np.append(alike, False) & ~np.append(False, alike)


def _whole_slices(gaps: NDArray) -> NDArray[np.bool_]:
    slices = gaps / gaps.min()
    return np.abs(slices - np.round(slices)) < 0.05
