"""A structure as a stack of cross-sections on cells much finer than the dose grid."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.contours import (
    FLAT_MM,
    MAX_CROSSINGS,
    MAX_SLAB_MM,
    SAME_PLANE_MM,
    Contours,
    distinct_planes,
    plane_through_origin,
)
from nnunet_pelvic.geometry.grid import Grid, shape3, triple
from nnunet_pelvic.geometry.volume import Mask

USUAL_CELLS, MAX_CELLS = 120_000, 1_000_000  # in the box around a structure
FINEST_CELL_MM = 0.05
LINES_A_CELL = 8
THICKEST_SLICE_MM = MAX_SLAB_MM + SAME_PLANE_MM


@dataclass(frozen=True, eq=False)
class Sections:
    """Attributes:
    cover: For each plane, the share of each cell that is inside.
    outline: For each plane, the cells that the outline passes through, even where it encloses no area.
    grid: The cells' centres.
    joined: For each pair of successive planes, whether they are neighbouring slices rather than two sides of a gap.
    thickness: The thickness of each plane's slice, in mm.
    """

    cover: NDArray[np.float32]
    outline: NDArray[np.bool_]
    grid: Grid
    joined: NDArray[np.bool_]
    thickness: NDArray[np.float64]

    def holds(self, points: NDArray) -> NDArray[np.bool_]:
        """Which points ``(n, 3)`` are certainly inside: on the planes on both sides, in a cell clear of the outline."""
        at = self.grid.to_index(points).round(3).T
        below, above = np.floor(at[0]).astype(int), np.ceil(at[0]).astype(int)
        row, column = (np.rint(at[axis]).astype(int).clip(0, self.grid.shape[axis] - 1) for axis in (1, 2))
        held = (below >= 0) & (above < len(self.cover))
        below, above = below * held, above * held
        held &= (below == above) | np.append(self.joined, False)[below]
        return held & (self.cover[below, row, column] == 1) & (self.cover[above, row, column] == 1)


def _cell_size(box_area: float, planes: int, coarsest: float) -> float:
    usual, least = np.sqrt(box_area * planes / np.array([USUAL_CELLS, MAX_CELLS]))
    return float(max(min(usual, coarsest), least, FINEST_CELL_MM))


def _border(cover: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Cells that are partly inside, or inside and next to one that is outside. The box's own border is outside."""
    inside = cover > 0
    inner = cover == 1
    inner[:, 1:-1, 1:-1] &= inside[:, :-2, 1:-1] & inside[:, 2:, 1:-1] & inside[:, 1:-1, :-2] & inside[:, 1:-1, 2:]
    return inside & ~inner


def mask_sections(mask: Mask, coarsest_mm: float) -> Sections:
    """Voxels are divided into cells, or grouped into them if they are very many."""
    used = np.flatnonzero(mask.voxels.any(axis=(1, 2)))
    cover, spacing = mask.voxels[used].astype(np.float32), np.array(mask.grid.spacing)
    wanted = _cell_size(cover[0].size * spacing[1] * spacing[2], len(used), coarsest_mm)
    step = np.ones(3)
    for axis in (1, 2):
        if spacing[axis] >= wanted:
            parts = round(spacing[axis] / wanted)
            cover, step[axis] = cover.repeat(parts, axis), 1 / parts
        elif (group := round(wanted / spacing[axis])) > 1:
            cover, step[axis] = np.add.reduceat(cover, range(0, cover.shape[axis], group), axis) / group, group
    cover = np.pad(cover, ((0, 0), (1, 1), (1, 1)))
    corner = mask.grid.to_patient([0, *(np.add(mask.start, -0.5 - step / 2)[1:])])
    first = Grid(shape3((1, *cover.shape[1:])), triple(spacing * step), triple(corner), mask.grid.axes)
    slices = used + mask.start[0]
    grid = Grid.from_planes(mask.grid.planes[slices], first)
    return Sections(cover, _border(cover), grid, np.diff(used) == 1, mask.grid.thicknesses[slices])


def _lie_on(planes: NDArray, stack: NDArray) -> bool:
    """Whether those of `planes` that are within the range of `stack` were drawn on the same slices."""
    within = planes[(planes > stack[0] - SAME_PLANE_MM) & (planes < stack[-1] + SAME_PLANE_MM)]
    return bool(len(within)) and np.abs(stack[:, None] - within).min(axis=0).max() <= SAME_PLANE_MM


def _slicing(planes: NDArray, others: list[NDArray]) -> tuple[NDArray[np.bool_], NDArray] | None:
    """Which planes are neighbours, and how thick their slices are, judged by all planes that were contoured on."""
    related = [stack for stack in others if _lie_on(planes, stack)]
    stacks = (planes, *(related or (others if len(planes) < 3 else ())))
    medians = [np.median(np.diff(stack)) for stack in stacks if len(stack) > 1]
    medians = [gap for gap in medians if gap <= THICKEST_SLICE_MM] or ([] if len(planes) < 3 else medians)
    if not medians:
        return None
    gaps, usual = np.diff(planes), sorted(medians)[(len(medians) - 1) // 2]
    known = distinct_planes(np.concatenate([planes, *related]))
    steps = np.pad(np.diff(known), 1)
    # A wide step is a thick slice if a step beside it is as wide; otherwise nothing was drawn there.
    beside = np.minimum(1.5 * np.maximum(steps[:-2], steps[2:]), THICKEST_SLICE_MM)
    is_slice = np.pad(steps[1:-1] <= np.maximum(beside, 1.5 * usual), 1)
    at = np.searchsorted(known, planes + SAME_PLANE_MM) - 1
    regular = gaps <= 1.5 * min(usual, np.median(gaps) if len(gaps) else usual)
    joined = regular | ((np.diff(at) == 1) & is_slice[at[:-1] + 1])
    slices = np.where(is_slice, steps, np.nan)
    below, above = slices[at], slices[at + 1]
    thickness = np.nan_to_num(np.fmin(below, above), nan=usual)
    return joined, thickness


def _rough_planes(contours: Contours, normal: NDArray) -> NDArray[np.float64]:
    """How far along `normal` the planes of these contours lie; none if they lie another way."""
    firsts, middles = (
        np.array([p[len(p) * i // 2] for p in contours.polygons]).reshape(-1, 3) @ normal for i in (0, 1)
    )
    return distinct_planes(firsts) if np.abs(firsts - middles).max(initial=0) < FLAT_MM else np.empty(0)


def contour_sections(
    contours: Contours, coarsest_mm: float, others: list[Contours], scan: Grid | None, fallback_mm: float
) -> tuple[Sections, bool]:
    """The sections, and whether the slice thickness had to be taken as `fallback_mm`.

    Slice positions come from `scan`, the CT's grid, or else from the `others` of the same structure set.
    """
    axes = contours.axes()
    level = plane_through_origin(axes)
    planes, plane_of_polygon = contours.planes(level)
    if scan is not None and scan.shape[0] > 1 and abs(axes[0] @ scan.axes[0]) > 0.9999:
        stacks = [np.sort(axes[0] @ scan.origin + scan.planes * (axes[0] @ scan.axes[0]))]
    else:
        stacks = [stack for other in others if len(stack := _rough_planes(other, axes[0]))]
    slicing = _slicing(planes, stacks)
    joined, thickness = slicing or (np.zeros(len(planes) - 1, bool), np.full(len(planes), fallback_mm))

    points = np.concatenate(contours.polygons) @ axes[1:].T
    low, size = points.min(axis=0), np.ptp(points, axis=0)
    wanted = _cell_size((size + coarsest_mm).prod(), len(planes), coarsest_mm)
    counts = np.maximum(np.ceil(size / wanted), 1).astype(int)
    cell = np.where(size > 0, size / counts, wanted)
    shape = (len(planes), int(counts[0]) + 2, int(counts[1]) + 3)
    lengths = np.array([len(polygon) for polygon in contours.polygons])
    cover, outline = _cover((points - low) / cell + 1, lengths, plane_of_polygon.repeat(lengths), shape)
    first = Grid((1, *shape[1:]), triple([1, *cell]), triple([0, *(low - cell / 2)] @ axes), level.axes)
    return Sections(cover, outline, Grid.from_planes(planes, first), joined, thickness), slicing is None


def _cover(
    points: NDArray, lengths: NDArray, plane: NDArray, shape: tuple[int, int, int]
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """The share of each cell inside polygons (even-odd): exact along a row, on `LINES_A_CELL` lines across it."""
    following = np.arange(len(points)) + 1
    following[lengths.cumsum() - 1] -= lengths
    y, x = points[:, 0] * LINES_A_CELL - 0.5, points[:, 1]
    first_line = np.ceil(np.minimum(y, y[following])).astype(int)
    crossings = np.ceil(np.maximum(y, y[following])).astype(int) - first_line
    if crossings.sum() > MAX_CROSSINGS:
        raise InputError("Its contours are too intricate, which is past the limit. Smooth the structure.")
    edge = np.arange(len(points)).repeat(crossings)
    line = np.arange(len(edge)) + (first_line - crossings.cumsum() + crossings)[edge]
    end = following[edge]
    at = x[edge] + (line - y[edge]) * (x[end] - x[edge]) / (y[end] - y[edge])
    line += plane[edge] * shape[1] * LINES_A_CELL
    order = np.argsort(line * float(shape[2]) + at)
    at, cells = at[order], line[order] // LINES_A_CELL * shape[2] + at[order].astype(int)
    sign = np.resize(np.array([1, -1]) / LINES_A_CELL, len(at))  # every line enters and leaves by turns
    beyond = sign * (at % 1)
    steps = np.bincount(np.r_[cells, cells + 1], np.r_[sign - beyond, beyond], np.prod(shape))
    cover = steps.reshape(shape).cumsum(axis=2).round(6).clip(0, 1).astype(np.float32)
    outline = _border(cover)
    outline.flat[cells] = True
    outline[plane, *points.astype(int).T] = True
    return cover, outline
