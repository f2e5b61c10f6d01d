"""The solid between a structure's cross-sections, as weighted points.

The area of the section follows a monotone cubic from plane to plane, and its outline moves from one contour to the
next in order of distance. Each end reaches at most half a slice beyond its last plane.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from nnunet_pelvic.evaluation.dvh.sections import Sections

LEAST_POINTS, MOST_POINTS = 60_000, 2_000_000
CHUNK = 50_000
SPREAD = 1.2207440846057596 ** -np.arange(1.0, 4.0)  # Roberts' sequence, which fills a cube evenly

# Upright columns: each one's cell, the share of that cell which it fills, and the heights (mm) of its two ends.
Columns = tuple[NDArray[np.intp], NDArray, NDArray, NDArray]


def _slopes(heights: NDArray, areas: NDArray) -> NDArray[np.float64]:
    """The area's slope at each plane, limited so that a cubic never leaves the range of its two ends."""
    if len(heights) < 2:
        return np.zeros(1)
    secants = np.pad(np.diff(areas) / np.diff(heights), 1, mode="edge")
    limits = np.sort(3 * np.array([secants[:-1], secants[1:]]), axis=0)
    slopes = np.gradient(areas, heights, edge_order=2 if len(heights) > 2 else 1)
    return np.clip(slopes, np.minimum(limits[1], 0), np.maximum(limits[0], 0))


def _turns(cells: NDArray, share: NDArray, near: NDArray, far: NDArray) -> tuple[NDArray, NDArray[np.bool_]]:
    """For cells that are inside on one plane only: how far (0 to 1) the outline has moved when it passes each.

    `near` and `far` are distances, in cells, to the outline on that plane and on the other. Also tells which cells
    belong to a part, or a hole, that has no counterpart to move to.
    """
    region = np.zeros(near.shape, dtype=bool)
    region.flat[cells] = True
    piece = ndimage.label(region, np.ones((3, 3)))[0].ravel()[cells] - 1
    inner, outer = near.ravel()[cells], far.ravel()[cells]
    tie_break = cells * SPREAD[0] % 1
    order = np.argsort(piece + (inner + tie_break) / (inner + outer + 1))
    totals = np.bincount(piece, share)
    reached = np.empty(len(cells))
    reached[order] = share[order].cumsum(dtype=float) - share[order] / 2
    moves = (np.bincount(piece, inner <= 1) > 0) & (np.bincount(piece, outer <= 1) > 0)
    return (reached - (totals.cumsum() - totals)[piece]) / totals[piece], ~moves[piece]


def _between(
    covers: NDArray, distances: tuple[NDArray, NDArray], heights: NDArray, slopes: NDArray
) -> Iterator[Columns]:
    """The columns between two neighbouring planes. `slopes` are the area's, as multiples of its mean slope."""
    lower, upper = covers.reshape(2, -1)
    both = np.minimum(lower, upper)
    cells = np.flatnonzero(both)
    yield cells, both[cells], np.full(len(cells), heights[0]), np.full(len(cells), heights[1])
    t = np.linspace(0, 1, 33)
    progress = t * t * (3 - 2 * t) + t * (1 - t) * (slopes[0] * (1 - t) - slopes[1] * t)
    for side, cover in enumerate((lower, upper)):
        cells = np.flatnonzero(cover > both)
        if len(cells):
            share = cover[cells] - both[cells]
            turn, alone = _turns(cells, share, distances[side], distances[1 - side])
            end = np.where(alone, 0.5, np.interp(1 - turn if side else turn, progress, t))
            yield cells, share, np.full(len(cells), heights[side]), heights[0] + end * (heights[1] - heights[0])


def _run(sections: Sections, planes: NDArray[np.intp]) -> tuple[list[Columns], float]:
    """The columns of planes that follow each other without a gap, and their volume in cells x mm."""
    heights, areas = sections.grid.planes[planes], sections.cover[planes].sum(axis=(1, 2), dtype=float)
    gaps, slopes = np.diff(heights), _slopes(heights, areas)
    volume = float(gaps @ (areas[:-1] + areas[1:]) / 2 - gaps**2 @ np.diff(slopes) / 12)

    distance = lru_cache(2)(lambda k: ndimage.distance_transform_cdt(~sections.outline[k]))
    columns: list[Columns] = []
    for i, k in enumerate(planes[:-1]):
        change = areas[i + 1] - areas[i]
        relative = slopes[i : i + 2] * gaps[i] / change if change else np.ones(2)
        columns += _between(sections.cover[k : k + 2], (distance(k), distance(k + 1)), heights[i : i + 2], relative)
    for end, outwards in ((0, -1), (-1, 1)):
        # The cubic adds to what whole slices would hold, and the end gives that back as far as it can. So the volume is
        # area x thickness, as in planning systems, unless the outline closes to a point.
        thickness = gaps[end] if len(gaps) else sections.thickness[planes[end]]
        cap = max(0.0, areas[end] * thickness / 2 + outwards * slopes[end] * thickness**2 / 12)
        cells = np.flatnonzero(sections.cover[planes[end]])
        if cap and len(cells):
            reach = min(cap / areas[end], thickness / 2)
            share = sections.cover[planes[end]].ravel()[cells] * (cap / areas[end] / reach)
            columns.append(
                (cells, share, np.full(len(cells), heights[end]), np.full(len(cells), heights[end] + outwards * reach))
            )
            volume += cap
    return columns, volume


class SampledSolid:
    """Attributes:
    sections: What it was built from.
    volume_cc: Zero if the sections enclose nothing.
    """

    def __init__(self, sections: Sections) -> None:
        self.sections, self._grid = sections, sections.grid
        runs = [
            _run(sections, run)
            for run in np.split(np.arange(len(sections.cover)), np.flatnonzero(~sections.joined) + 1)
        ]
        self._columns = [
            np.concatenate(field) for field in zip(*(part for parts, _ in runs for part in parts), strict=True)
        ]
        self.volume_cc = sum(volume for _, volume in runs) * self._grid.spacing[1] * self._grid.spacing[2] / 1000

    def points(self, voxel_cc: float) -> Iterator[tuple[NDArray[np.float64], NDArray[np.float64]]]:
        """Batches of points ``(n, 3)`` in patient coordinates, each with a weight in proportion to its volume.

        There is about one for every `voxel_cc`, and many more in a small structure.
        """
        count = len(self._columns[0])
        repeats = max(1, round(np.clip(self.volume_cc / voxel_cc, LEAST_POINTS, MOST_POINTS) / count))
        for start in range(0, count, CHUNK):
            cells, share, bottom, top = (field[start : start + CHUNK].repeat(repeats) for field in self._columns)
            place = np.outer(SPREAD, start * repeats + np.arange(len(cells))) + 0.5
            place -= np.floor(place)
            place[0] = bottom + place[0] * (top - bottom)
            # Points in cells on the outline keep closer to the centre, so that they stray less outside.
            place[1:] = (place[1:] - 0.5) * np.minimum(share, 1) + np.divmod(cells, self._grid.shape[2])
            steps = np.array([1, *self._grid.spacing[1:]])[:, None] * self._grid.axes
            yield place.T @ steps + self._grid.origin, share * np.abs(top - bottom)
