"""Margins and walls, as true distances from a structure's smooth surface.

A margin sweeps a ball over the structure; with a radius of its own towards each side, the ball is made of eight
octants of ellipsoids. Each slice of the result is the union of the nearby cross-sections, each widened by the ball's
cross-section at that height. Shrinking is growing what lies outside.
"""

from collections.abc import Iterator
from functools import cache, lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray
from threadpoolctl import ThreadpoolController

from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.solid import Solid, below_zero
from nnunet_pelvic.geometry.surface import FAR, Lattice, Picture, Surface

Reach = NDArray[np.float64]  # (3, 2): in mm, towards the lower and the higher values of DICOM's x, y and z

TOLERANCE_MM = 0.1  # of each way in which the ball is approximated
TOUCH_MM = 1e-3  # a slice that the ball only touches is reached
FINE_SLICES_MM = 0.6  # for a result that is itself the start of another margin
EXACT_BELOW_MM = 1.0  # a side that moves less than this gets the original outline as its bound


def with_margin(solids: list[Solid], margins: ArrayLike, wall_mm: float | None = None) -> Solid:
    """The union of `solids`, grown by the positive margins and then shrunk by the negative ones.

    Args:
        margins: One number, or as `Reach`.
        wall_mm: To keep only the inner rim of this thickness.
    """
    reach = np.broadcast_to(np.asarray(margins, float), (3, 2))
    outwards = np.maximum(reach, 0)
    inwards = np.maximum(-reach, 0)
    grid = solids[0].grid
    fine, true_slices = _subdivided(grid)
    if outwards.any():
        target = fine if inwards.any() or wall_mm else grid
        solids = [_swept(solid, outwards, target, 1) for solid in solids]  # singly, or one may hide another's end
    solid = solids[0]
    for other in solids[1:]:
        solid |= other
    if inwards.any():
        solid = _swept(solid, inwards[:, ::-1], fine if wall_mm else grid, -1)
    whole = solid if solid.grid is grid else Solid(solid.regions[true_slices], grid)
    return whole - _swept(solid, np.full((3, 2), wall_mm), grid, -1) if wall_mm else whole


def _subdivided(grid: Grid) -> tuple[Grid, NDArray[np.intp]]:
    """A grid with slices between these, and where these are in it. None lies half-way, where flat ends are."""
    gaps = np.diff(grid.planes)
    parts = np.ceil(gaps / FINE_SLICES_MM).astype(int) // 2 * 2 + 1
    starts = np.concatenate([[0], np.cumsum(parts)])
    return Grid.from_planes(np.interp(np.arange(starts[-1] + 1), starts, grid.planes), grid), starts


def _swept(solid: Solid, reach: Reach, grid: Grid, sign: int) -> Solid:
    """On the slices of `grid`: the solid grown (`sign` 1), or what is left when its surroundings grow (-1)."""
    result = Solid.nothing(grid)
    if solid.empty:
        return result
    heights = solid.grid.planes
    widest = float(reach[:2].max())
    lattice = Lattice.around(solid, widest, 0) if sign > 0 else Lattice.around(solid, 0, widest)
    down, up = reach[2]
    kept = int((np.searchsorted(heights, heights + down + up) - np.arange(len(heights))).max()) + 2
    sweep = _Sweep(Surface(solid, lattice, kept), reach, sign, _discs(reach, grid))
    lowest = heights[max(solid.slices[0] - 1, 0)] - (down if sign > 0 else 0)
    highest = heights[min(solid.slices[-1] + 1, len(heights) - 1)] + (up if sign > 0 else 0)
    with _thread_pools().limit(limits=1):  # the calls are so short that threads double their cost on a busy machine
        for k in np.flatnonzero((grid.planes > lowest - TOUCH_MM) & (grid.planes < highest + TOUCH_MM)):
            result.regions[k] = below_zero(sweep.at(float(grid.planes[k])), lattice.corner, lattice.pixel_mm)
    if solid.grid is grid and reach[:2].min() < EXACT_BELOW_MM:
        return result | solid if sign > 0 else result & solid
    return result


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


class _Sweep:
    def __init__(self, surface: Surface, reach: Reach, sign: int, discs: list[tuple[float, float, float]]) -> None:
        self.surface = surface
        self.down, self.up = reach[2].tolist()
        self.sign = sign
        self.discs = discs
        self.heights = np.array(surface.heights)
        self.middles = (self.heights[1:] + self.heights[:-1]) / 2
        self.filled = np.array([not region.is_empty for region in surface.regions])
        steps = int(np.ceil(np.pi / 2 / np.sqrt(8 * TOLERANCE_MM / reach.max())))
        sines = np.sin(np.linspace(0, np.pi / 2, steps + 1)[1:])
        self.offsets = np.setdiff1d(np.concatenate([self.down * sines, -self.up * sines]), [0])
        self._at_middle = lru_cache(surface.on_slice.cache_parameters()["maxsize"])(self._both_sides_of_middle)

    def at(self, height: float) -> Picture:
        """The result's cross-section."""
        nearest = np.minimum if self.sign > 0 else np.maximum
        result = np.full(self.surface.lattice.shape, self.sign * FAR)
        for level, section in self._sections(height):
            if section is None:  # nothing there: it adds nothing, or takes away everything
                if self.sign < 0:
                    return np.full_like(result, FAR)
                continue
            rise = level - height
            share = min(abs(rise) / max(self.down if rise > 0 else self.up, TOUCH_MM), 1) if abs(rise) > TOUCH_MM else 0
            scale = (1 - share**2) ** 0.5
            for row, column, radius in self.discs if scale else [(0.0, 0.0, 0.0)]:
                moved = _shifted(section, np.multiply((row, column), scale / self.surface.lattice.pixel_mm))
                nearest(result, moved - np.float32(self.sign * scale * radius), out=result)
        return result

    def _sections(self, height: float) -> Iterator[tuple[float, Picture | None]]:
        """Those that the ball meets: the slices, the levels of flat ends, and levels at even angles on the ball."""
        low = height - self.up - TOUCH_MM
        high = height + self.down + TOUCH_MM
        for k in np.flatnonzero((self.heights >= low) & (self.heights <= high)).tolist():
            yield self.heights[k], self.surface.on_slice(k) if self.filled[k] else None
        for k in np.flatnonzero((self.middles >= low) & (self.middles <= high)).tolist():
            yield self.middles[k], self._at_middle(k) if self.filled[k : k + 2].any() else None
        for level in (height + np.append(self.offsets, 0)).tolist():
            k = int(np.searchsorted(self.heights, level)) - 1
            if not 0 <= k < len(self.middles):
                continue  # past the scan, the end slice stands for what lies there, and it is nearer
            taken = self.heights[k], self.middles[k], self.heights[k + 1]
            if min(abs(level - other) for other in taken) > TOUCH_MM:
                rise = float(level - self.heights[k])
                yield level, self.surface.above_slice(k, rise) if self.filled[k : k + 2].any() else None

    def _both_sides_of_middle(self, k: int) -> Picture:
        middle = float(self.middles[k] - self.heights[k])
        below, above = (self.surface.above_slice(k, middle + nudge) for nudge in (-TOUCH_MM, TOUCH_MM))
        return np.minimum(below, above) if self.sign > 0 else np.maximum(below, above)


def _discs(reach: Reach, grid: Grid) -> list[tuple[float, float, float]]:
    """A few discs whose union is the ball's widest cross-section: down the columns, along the rows, and the radius."""
    if np.ptp(reach[:2]) == 0:
        return [(0.0, 0.0, float(reach[0, 0]))]
    angles = np.linspace(0, 2 * np.pi, 360, endpoint=False)
    normals = np.column_stack([np.cos(angles), np.sin(angles)])
    radii = np.where(normals > 0, reach[:2, 1], reach[:2, 0])
    rim = normals * radii
    steps = np.linspace(0, 1, int(np.clip(reach[:2].max() / (4 * TOLERANCE_MM), 10, 50)) + 1)
    x, y = (np.unique(np.concatenate([-low * steps, high * steps])) for low, high in reach[:2])
    centres = np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)
    depths = (np.linalg.norm(rim, axis=1) - centres @ normals.T).min(axis=1)  # to the nearest tangent
    inner = depths > -1e-9
    centres, depths = centres[inner], np.maximum(depths[inner], 0)
    gaps = np.abs((centres @ (1, 1j))[:, None] - rim @ (1, 1j)) - depths[:, None]
    covers = gaps <= gaps.min(axis=0) + TOLERANCE_MM
    chosen = [int(depths.argmax())]
    while not (covered := covers[chosen].any(axis=0)).all():
        chosen.append(int(covers[:, ~covered].sum(axis=1).argmax()))
    in_plane = centres[chosen] @ np.array(grid.axes)[1:, :2].T
    return [(row, column, radius) for (row, column), radius in zip(in_plane.tolist(), depths[chosen], strict=True)]


def _shifted(picture: Picture, pixels: NDArray[np.float64]) -> Picture:
    """Moved by a distance that need not be whole. Its edges are continued."""
    for axis in np.flatnonzero(pixels).tolist():
        whole, part = divmod(float(pixels[axis]), 1)
        indices = np.arange(picture.shape[axis]) - int(whole)
        near = picture.take(indices, axis, mode="clip")
        picture = near + np.float32(part) * (picture.take(indices - 1, axis, mode="clip") - near)
    return picture
