"""Where the training contours' open ends lay, in terms of each patient's own anatomy."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.schema import Table
from nnunet_pelvic.structures.protocol import End, StructureSpec

Landmarks = dict[str, float]  # heights in mm, by name

OUTWARDS: dict[End, int] = {"superior": 1, "inferior": -1}
SITE = "site"  # the landmark that is the centre of the atlas
VOLUME_BELOW = {"bottom": 0.02, "middle": 0.5, "top": 0.98}  # not the very ends, which a few stray voxels would move
LANDMARKS_USED, LANDMARKS_KEPT = 3, 12
LANDMARK_SHARE = 0.5  # of its least volume in training; less than that is no guide
LEAST_SEEN = 0.5  # of the cases
BUILD_SPREAD = 0.03  # of a distance in the body, so that near landmarks win where few patients cannot tell
LONG_SHARE = 0.75  # of the training contours, which end before the level of a serial organ


def slice_heights(grid: Grid) -> NDArray[np.float64]:
    """The z in mm of each slice's middle."""
    indices = np.tile((np.array(grid.shape) - 1) / 2, (grid.shape[0], 1))
    indices[:, 0] = np.arange(grid.shape[0])
    return grid.to_patient(indices)[:, 2]


def heights_in(mask: Mask) -> Landmarks:
    """The z of the bottom, middle and top of a mask that is not empty."""
    counts = np.count_nonzero(mask.voxels, axis=(1, 2))
    below = np.cumsum([0, *counts]) / counts.sum()
    edges = mask.start[0] - 0.5 + np.arange(len(below))
    _, row, column = np.add(mask.start, np.divide(mask.voxels.shape, 2))
    slices = {part: np.interp(share, below, edges) for part, share in VOLUME_BELOW.items()}
    return {part: float(mask.grid.to_patient([k, row, column])[2]) for part, k in slices.items()}


def ends_at_scan_edge(mask: Mask, body: Mask) -> tuple[End, ...]:
    """The ends at which a mask reaches the last slice that shows the patient. Both are on one grid."""
    reached: dict[End, bool] = {
        "superior": mask.box[0].stop >= body.box[0].stop,
        "inferior": mask.box[0].start <= body.box[0].start,
    }
    return tuple(end for end in reached if reached[end])


def landmarks_of(spec: StructureSpec, mask: Mask) -> Landmarks:
    """What a structure offers: nothing if its length is a matter of choice, or if the scan may lack part of it."""
    if mask.empty or spec.open_ends or spec.union_of:
        return {}
    if mask.box[0].start == 0 or mask.box[0].stop == mask.grid.shape[0]:
        return {}
    return {f"{spec.name} {part}": height for part, height in heights_in(mask).items()}


class Level(Table):
    """One open end of one structure.

    Attributes:
        steps: The usual distance in mm from each landmark up to the end, the steadiest landmark first.
        long_mm: How far past the usual level the longer training contours went.
        furthest_mm: How far past it the longest went.
    """

    steps: tuple[tuple[str, float], ...]
    long_mm: float = 0.0
    furthest_mm: float = 0.0

    @classmethod
    def learn(cls, end: End, heights: Sequence[float], cases: Sequence[Landmarks]) -> Self:
        """From the height of that end, and the landmarks, in each case."""
        ranked = []
        for name in {name for case in cases for name in case}:
            steps = np.array([z - case[name] for z, case in zip(heights, cases, strict=True) if name in case])
            if len(steps) >= LEAST_SEEN * len(cases):
                usual = float(np.median(steps))
                spread = np.hypot(np.abs(steps - usual).mean(), BUILD_SPREAD * usual)
                ranked.append((spread, name, round(usual, 1)))
        steadiest: dict[str, tuple[str, float]] = {}  # one of each structure, or one bad contour would outvote the rest
        for _, name, step in sorted(ranked):
            steadiest.setdefault(name.rsplit(" ", 1)[0], (name, step))
        level = cls(steps=tuple(steadiest.values())[:LANDMARKS_KEPT])
        located = [(z, level.locate(case)) for z, case in zip(heights, cases, strict=True)]
        past = [OUTWARDS[end] * (z - at) for z, at in located if at is not None] or [0.0]
        long, furthest = np.quantile(past, [LONG_SHARE, 1]).clip(0).round(1)
        return cls(steps=level.steps, long_mm=long, furthest_mm=furthest)

    def locate(self, landmarks: Mapping[str, float]) -> float | None:
        """The usual level in this patient, or None if none of its landmarks was found."""
        heights = [landmarks[name] + step for name, step in self.steps if name in landmarks]
        return float(np.median(heights[:LANDMARKS_USED])) if heights else None
