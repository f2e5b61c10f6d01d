"""Closed planar contours, and the voxels inside them."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import CANONICAL_AXES, Grid, triple
from nnunet_pelvic.geometry.volume import Mask

SAME_PLANE_MM = 0.06  # positions are often rounded to 0.1 mm
DECIMALS = 4  # of a millimetre, in a file
ON_SLICE = 0.1  # in slices: a contour this near a slice was drawn on it
FLAT = 0.25  # in slices: how far a contour may lean out of the slice plane
FLAT_MM = 0.5  # the same, where there are no slices
MAX_SLAB_MM = 10.0  # contours further apart than this are separate pieces, not coarse slices
TIE = 1e-6  # in voxels: a centre this near an edge lies on it
MAX_CROSSINGS = 16_000_000  # of edges with voxel rows; a body outline on 2,000 slices has 4 million


@dataclass(frozen=True, eq=False)
class Contours:
    """Polygons ``(n, 3)`` in patient coordinates, each closed implicitly. Those of one plane combine even-odd."""

    polygons: tuple[NDArray[np.float64], ...]

    def __repr__(self) -> str:
        return f"Contours({len(self.polygons)} polygons)"

    @property
    def empty(self) -> bool:
        return not self.polygons

    def axes(self) -> NDArray[np.float64]:
        """Unit vectors across the contours' planes, down their columns and along their rows."""
        heights = np.concatenate(self.polygons)[:, 2]
        starts = np.cumsum([0, *map(len, self.polygons[:-1])])
        if (np.maximum.reduceat(heights, starts) - np.minimum.reduceat(heights, starts)).max() < SAME_PLANE_MM:
            return np.array(CANONICAL_AXES)
        areas = (np.cross(p - p[0], np.roll(p, -1, axis=0) - p[0]).sum(axis=0) for p in self.polygons)
        normal = max(areas, key=np.linalg.norm)
        if not normal.any():
            return np.array(CANONICAL_AXES)
        normal *= np.sign(normal[np.abs(normal).argmax()]) / np.linalg.norm(normal)
        down = np.cross(normal, np.eye(3)[np.abs(normal).argmin()])
        down /= np.linalg.norm(down)
        return np.array([normal, down, np.cross(down, normal)])

    def planes(self, grid: Grid) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        """The planes that hold contours, in increasing mm from `grid`'s first slice, and each polygon's plane."""
        if self.empty:
            return np.zeros(0), np.zeros(0, np.intp)
        starts = np.cumsum([0, *(len(polygon) for polygon in self.polygons[:-1])])
        depths = (np.concatenate(self.polygons) - grid.origin) @ np.linalg.inv(grid.axes)[:, 0]
        low, high = np.minimum.reduceat(depths, starts), np.maximum.reduceat(depths, starts)
        lean = (high - low).max()
        if not lean <= FLAT * grid.thicknesses.min():
            raise InputError(
                f"A contour leans {lean:.3g} mm out of the slice plane, so it was not drawn on these slices. "
                "Export the structures on the axial slices of this scan."
            )
        middles = (low + high) / 2
        ordered = np.sort(middles)
        first = np.flatnonzero(np.diff(ordered, prepend=-np.inf) > SAME_PLANE_MM + lean)
        lowest, highest = ordered[first], np.maximum.reduceat(ordered, first)
        if (highest - lowest).max() > 2 * SAME_PLANE_MM + lean:
            raise InputError(
                f"Contour planes lie less than {SAME_PLANE_MM + lean:.2g} mm apart and cannot be told from each "
                "other. Export the structures on the slices of this scan."
            )
        return (lowest + highest) / 2, np.searchsorted(lowest, middles, side="right") - 1

    def on(self, grid: Grid) -> Mask:
        """The voxels of `grid` whose centres are inside.

        Contours drawn on the slices fill those slices only. Otherwise each contour plane stands for a slab reaching
        half-way to its neighbours, and a slice takes the plane in whose slab it lies. A centre exactly on an edge is
        inside on the side of the lower indices, so that structures sharing an edge never share a voxel.
        """
        planes, plane_of_polygon = self.planes(grid)
        sources = plane_of_each_slice(planes, grid)
        slices = np.flatnonzero(sources >= 0)
        if not slices.size:
            return Mask(np.zeros((0, 0, 0), dtype=bool), grid)
        used, layer_of_slice = np.unique(sources[slices], return_inverse=True)
        kept = np.flatnonzero(np.isin(plane_of_polygon, used))
        points = grid.to_index(np.concatenate([self.polygons[i] for i in kept]))[:, 1:]
        sizes = [len(self.polygons[i]) for i in kept]
        layers, corner = _fill(points, sizes, np.searchsorted(used, plane_of_polygon[kept]), grid.shape[1:])
        if not len(layers) == len(slices) == slices[-1] - slices[0] + 1:
            spread = np.zeros((slices[-1] - slices[0] + 1, *layers.shape[1:]), dtype=bool)
            spread[slices - slices[0]] = layers[layer_of_slice]
            layers = spread
        return Mask.from_array(layers, grid, (slices[0], *corner))


def plane_through_origin(axes: Iterable[Iterable[float]] = CANONICAL_AXES) -> Grid:
    """What to give `Contours.planes` where there is no scan."""
    across, down, along = (triple(list(axis)) for axis in axes)
    return Grid((1, 1, 1), (FLAT_MM / FLAT, 1, 1), axes=(across, down, along))


def distinct_planes(heights: NDArray[np.float64]) -> NDArray[np.float64]:
    """These heights in order, each plane once."""
    heights = np.sort(heights)
    return heights[np.diff(heights, prepend=-np.inf) > SAME_PLANE_MM]


def grid_of_contours(shapes: Iterable[Contours], pixel_mm: float) -> Grid:
    """The slices that these axial contours were drawn on, and those that they skip; each is a single pixel."""
    drawn = [shape for shape in shapes if not shape.empty]
    stacks = []
    for shape in drawn:
        with suppress(InputError):  # one that is not axial says nothing of the slices
            stacks.append(shape.planes(plane_through_origin())[0])
    planes = distinct_planes(np.concatenate([np.zeros(0), *stacks]))
    if len(planes) < 2:
        raise InputError("All contours lie on one plane, so the slice thickness is unknown. Export the CT with them.")
    step = np.quantile(np.diff(planes), 0.5, method="lower")
    between = [np.linspace(a, b, max(round((b - a) / step), 1), endpoint=False) for a, b in pairwise(planes)]
    x, y, _ = np.floor(drawn[0].polygons[0][0]) + pixel_mm / 2
    pixel = Grid((1, 1, 1), (1.0, pixel_mm, pixel_mm), (x, y, 0.0))
    return Grid.from_planes(np.concatenate([*between, planes[-1:]]), pixel)


def locate(planes: NDArray, grid: Grid) -> tuple[NDArray[np.intp], NDArray[np.bool_], NDArray[np.bool_]]:
    """For planes in mm from the first slice: the nearest slice, whether each is on it, and whether in the scan."""
    at, thicknesses = grid.planes, grid.thicknesses
    nearest = np.searchsorted((at[1:] + at[:-1]) / 2, planes)
    tolerance = max(ON_SLICE * thicknesses.min(), SAME_PLANE_MM)
    within = (planes > at[0] - thicknesses[0] / 2) & (planes <= at[-1] + thicknesses[-1] / 2)
    return nearest, np.abs(planes - at[nearest]) <= tolerance, within


def plane_of_each_slice(planes: NDArray, grid: Grid) -> NDArray[np.intp]:
    """The index of the contour plane that fills each slice, or -1."""
    sources = np.full(grid.shape[0], -1, np.intp)
    nearest, on_slice, within = locate(planes, grid)
    if on_slice[within].all() and np.diff(nearest[within]).all():
        sources[nearest[within]] = np.flatnonzero(within)
        return sources
    gaps = np.diff(planes)
    step = np.sort(gaps)[(len(gaps) - 1) // 2] if len(gaps) else np.inf
    if step > (MAX_SLAB_MM if len(gaps) > 1 else grid.spacing[0]):
        sources[nearest[within]] = np.flatnonzero(within)
        return sources
    # A gap is bridged if it is no wider than the usual one, or than a slice: anything wider separates two pieces.
    reach = np.concatenate([[step], np.where(gaps < max(1.5 * step, grid.spacing[0]), gaps, step), [step]]) / 2
    at = grid.planes + TIE
    slab = np.searchsorted(planes - reach[:-1], at, side="right") - 1
    return np.where((slab >= 0) & (at < (planes + reach[1:])[slab]), slab, sources)


def fill_rings(rings: list[NDArray], shape: tuple[int, int]) -> NDArray[np.bool_]:
    """The pixels of one picture whose centres are inside these polygons of continuous row and column indices."""
    (layer,), (top, left) = _fill(np.concatenate(rings), list(map(len, rings)), np.zeros(len(rings), np.intp), shape)
    inside = np.zeros(shape, dtype=bool)
    inside[top : top + layer.shape[0], left : left + layer.shape[1]] = layer
    return inside


def _fill(
    points: NDArray, sizes: list[int], layer_of_polygon: NDArray, picture: tuple[int, int]
) -> tuple[NDArray[np.bool_], NDArray]:
    """Even-odd scan conversion of all polygons at once: ``(layers, rows, columns)``, and its first row and column."""
    y, x = np.ascontiguousarray(points.T) - TIE
    corner = np.clip(np.ceil([y.min(), x.min()]), 0, picture).astype(np.intp)
    stop = np.clip(np.ceil([y.max(), x.max()]), 0, picture).astype(np.intp)
    shape = (layer_of_polygon.max() + 1, *(stop - corner))

    here = np.arange(len(y))
    following = here + 1
    following[np.cumsum(sizes) - 1] -= sizes
    # Every edge is walked towards higher rows, so the two sides of a keyhole's channel cancel exactly.
    rising = y <= y[following]
    low, high = np.where(rising, here, following), np.where(rising, following, here)
    next_row = np.clip(np.ceil(y), corner[0], stop[0]).astype(np.intp)
    counts = next_row[high] - next_row[low]
    if counts.sum() > MAX_CROSSINGS:
        raise InputError(
            f"A structure's contours cross the voxel rows more than {MAX_CROSSINGS:,} times, which is past the limit. "
            "Smooth the structure, or leave it out of the export."
        )
    edge = np.repeat(here, counts)
    low, high = low[edge], high[edge]
    rows = next_row[low] + np.arange(len(edge)) - (np.cumsum(counts) - counts)[edge]
    crossings = x[low] + (rows - y[low]) * (x[high] - x[low]) / (y[high] - y[low])
    columns = np.clip(np.ceil(crossings), corner[1], stop[1]).astype(np.intp)

    # Each row has an even number of crossings, so in memory order they switch between outside and inside.
    layers = np.repeat(layer_of_polygon, sizes)[edge]
    switches = np.sort((layers * shape[1] + rows - corner[0]) * shape[2] + columns - corner[1])
    runs = np.diff(switches, prepend=0, append=np.prod(shape))
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(shape), corner
