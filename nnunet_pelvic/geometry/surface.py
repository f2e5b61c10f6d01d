"""The smooth surface through a structure's contours, as its cross-section at any height.

A cross-section is a picture of signed distances in its own plane, negative inside. Follow one pixel through the slices,
and its distances draw the profile of the nearest wall. Between two slices that profile is:

- an arc, which bends as little as the slices below and above allow, so that spheres, cones and prisms are exact;
- a step half-way, where the outline jumps between two straight walls;
- a cap, where a piece or a hole ends: a dome if it narrows so as to close before the next slice, else flat half-way.

What reaches the first or the last slice of the scan is taken to go on straight.
"""

from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
import shapely
from numpy.typing import NDArray
from pykdtree.kdtree import KDTree

from nnunet_pelvic.geometry.contours import fill_rings
from nnunet_pelvic.geometry.solid import Solid

Picture = NDArray[np.float32]
Window = tuple[slice, slice]

FAR = np.float32(1e4)
COARSE = 4  # pixels; away from the outlines that matter, distances are interpolated between points this far apart
PIXELS_ACROSS, FINEST_MM, COARSEST_MM = 110, 0.4, 1.0
STEP_RATIO = 16  # an outline that moves this many times as far as its neighbours do is a step
NARROWING_MM = 0.25  # a piece that narrows less than this towards its end is flat there
LATE_APEX = 1.2  # in slices; a dome that would close later than this contradicts the empty slice
HORIZON_MM = 30.0  # past the margin; distances beyond it are slow to find, and change nothing
AROUND_CAP_MM = 15.0


@dataclass(frozen=True)
class Lattice:
    """The pixels of every cross-section, and the distances between which they are exact."""

    corner: NDArray[np.float64]
    shape: tuple[int, int]
    pixel_mm: float
    exact_mm: tuple[float, float]

    @classmethod
    def around(cls, solid: Solid, outside_mm: float, inside_mm: float) -> "Lattice":
        bounds = shapely.total_bounds(solid.regions).reshape(2, 2)
        size = bounds[1] - bounds[0] + 2 * outside_mm
        pixel = float(np.clip(np.sqrt(size.prod()) / PIXELS_ACROSS, FINEST_MM, COARSEST_MM))
        rows, columns = np.ceil(size / pixel).astype(int) + 5
        return cls(bounds[0] - outside_mm - 2.3 * pixel, (rows, columns), pixel, (-inside_mm, outside_mm))

    def window(self, region: shapely.Geometry, margin_mm: float) -> Window:
        low = (np.subtract(region.bounds[:2], margin_mm) - self.corner) / self.pixel_mm
        high = (np.add(region.bounds[2:], margin_mm) - self.corner) / self.pixel_mm
        rows, columns = map(slice, np.maximum(low, 0).astype(int), np.minimum(high + 2, self.shape).astype(int))
        return rows, columns

    def distances(self, region: shapely.Geometry, window: Window | None = None) -> Picture:
        """From each pixel to the region's outline."""
        window = window or (slice(0, self.shape[0]), slice(0, self.shape[1]))
        first = np.array([part.start for part in window])
        rows, columns = (part.stop - part.start for part in window)
        if region.is_empty:
            return np.full((rows, columns), FAR)
        in_pixels = shapely.transform(region, lambda points: (points - self.corner) / self.pixel_mm - first)
        rings = shapely.get_rings(shapely.get_parts(in_pixels))
        inside = fill_rings([shapely.get_coordinates(ring) for ring in rings], (rows, columns))
        tree = KDTree(shapely.get_coordinates(shapely.segmentize(rings, 0.7)).astype(np.float32), leafsize=24)

        down, along = _interpolation(rows), _interpolation(columns)
        nodes = COARSE * np.indices((down.shape[1], along.shape[1]), np.float32).reshape(2, -1).T
        horizon = (max(np.abs(self.exact_mm)) + HORIZON_MM) / self.pixel_mm
        coarse = tree.query(np.ascontiguousarray(nodes), distance_upper_bound=horizon)[0].reshape(down.shape[1], -1)
        coarse = np.minimum(coarse, np.float32(horizon))
        lengths = down @ coarse @ along.T
        inwards, outwards = np.abs(self.exact_mm) / self.pixel_mm + COARSE * 0.75
        near = np.flatnonzero(lengths < np.where(inside, np.float32(inwards), np.float32(outwards)))
        lengths.flat[near] = tree.query(np.column_stack(np.divmod(near, columns)).astype(np.float32))[0]
        return np.negative(lengths, where=inside, out=lengths) * np.float32(self.pixel_mm)


@cache
def _interpolation(size: int) -> Picture:
    """The matrix that takes values at every `COARSE` pixels to all `size` pixels."""
    offsets = np.arange(size)[:, None] / COARSE - np.arange(-(-size // COARSE) + 1)
    return np.maximum(1 - np.abs(offsets), 0).astype(np.float32)


@dataclass(frozen=True)
class _Cap:
    """The end of a piece (`sign` 1) or of a hole (-1), which begins on a slice at height `base`.

    Attributes:
        depth: How far behind that slice the centre of a dome lies; None for a flat end.
    """

    window: Window
    distances: Picture
    sign: int
    base: float
    length: float
    radius: float
    depth: float | None

    def draw(self, section: Picture, height: float) -> None:
        rise = abs(height - self.base)
        if rise > self.length:
            return
        narrower = 0.0
        if self.depth is not None:
            narrower = self.radius - max(self.radius**2 - 2 * self.depth * rise - rise**2, 0) ** 0.5
        part = section[self.window]
        part[...] = self.sign * np.minimum(self.sign * part, self.distances + np.float32(narrower))


@dataclass(frozen=True)
class _Gap:
    """What goes on from one slice to the next, and the caps of what does not. `change` is NaN around those."""

    lower: Picture
    upper: Picture
    change: Picture
    caps: list[_Cap]


class Surface:
    """Ask for cross-sections roughly in the order of their heights: only those of `kept` slices are remembered."""

    def __init__(self, solid: Solid, lattice: Lattice, kept: int) -> None:
        self.regions = solid.regions
        self.heights = solid.grid.planes.tolist()
        self.lattice = lattice
        self.on_slice = lru_cache(kept + 4)(lambda k: lattice.distances(self.regions[k]))
        self._gap = lru_cache(kept + 4)(self._find_gap)
        self._profile = lru_cache(kept)(self._find_profile)

    def above_slice(self, k: int, rise: float) -> Picture:
        """The cross-section this far above slice `k`, and below the next."""
        gap = self._gap(k)
        thickness = self.heights[k + 1] - self.heights[k]
        section = gap.lower.copy()
        if not (self.regions[k].is_empty or self.regions[k + 1].is_empty):
            pixels, change, bend, slope, step = self._profile(k)
            # The arc is bend * u² + slope * u + rest = 0, where u is the distance less that on the lower slice.
            rest = bend * np.float32(rise * (rise - thickness)) - change * np.float32(rise)
            arc = -2 * rest / (slope + np.sqrt(np.abs(slope * slope - 4 * bend * rest)))
            section.ravel()[pixels] += arc + step * ((change if rise > thickness / 2 else 0) - arc)
        for cap in gap.caps:
            cap.draw(section, self.heights[k] + rise)
        return section

    def _find_profile(self, k: int) -> tuple[NDArray[np.intp], Picture, Picture, Picture, Picture]:
        """The pixels whose profile comes near enough to matter, and for each its change, bend, slope and step."""
        gap = self._gap(k)
        thickness = self.heights[k + 1] - self.heights[k]
        inmost, outmost = self.lattice.exact_mm
        spare = thickness / 2 + 2 * self.lattice.pixel_mm  # for an arc's bulge, and for tracing
        is_near = np.minimum(gap.lower, gap.upper) < outmost + spare
        is_near &= np.maximum(gap.lower, gap.upper) > inmost - spare
        pixels = np.flatnonzero(is_near)
        change = gap.upper.take(pixels) - gap.lower.take(pixels)
        size = np.abs(change) + np.float32(1e-6)
        bends = []
        neighbours = np.zeros_like(change)
        for other in (k - 1, k + 1):
            if not 0 <= other < len(self.heights) - 1:
                bends.append(np.full_like(change, np.nan))
                continue
            moved = self._gap(other).change.take(pixels)
            rise = self.heights[other + 1] - self.heights[other]
            with np.errstate(divide="ignore", invalid="ignore"):
                bends.append(_bend(change, thickness, moved, rise) * (1 if other < k else -1))
            neighbours = np.fmax(neighbours, np.abs(moved) * np.float32(thickness / rise))
        gentler = np.maximum(np.fmin(*bends), np.minimum(np.fmax(*bends), 0))  # 0 if they disagree
        gentler[~np.isfinite(gentler) | np.isnan(gap.change.take(pixels))] = 0
        limit = np.float32(0.999 * thickness) / size  # or the arc would rise past a slice
        bend = np.maximum(np.minimum(gentler, limit), -limit)
        step = np.clip(2 - STEP_RATIO * neighbours / size, 0, 1)
        return pixels, change, bend, thickness - bend * change, step

    def _find_gap(self, k: int) -> _Gap:
        sections = [self.on_slice(k), self.on_slice(k + 1)]
        ends = [self._caps(k, k + 1), self._caps(k + 1, k)]
        if self.regions[k].is_empty or self.regions[k + 1].is_empty:
            nothing = np.full(self.lattice.shape, FAR)
            return _Gap(nothing, nothing, np.full_like(nothing, np.nan), ends[0] + ends[1])
        change = sections[1] - sections[0]
        going_on = [section.copy() if caps else section for section, caps in zip(sections, ends, strict=True)]
        # Where the nearest outline ends, that of the other slice stands in for what goes on.
        for side, caps in enumerate(ends):
            for cap in caps:
                own, other = (cap.sign * sections[index][cap.window] for index in (side, 1 - side))
                nearest = np.abs(cap.distances - own) < self.lattice.pixel_mm / 2
                going_on[side][cap.window][nearest] = cap.sign * np.maximum(own, other)[nearest]
                change[cap.window][nearest] = np.nan
        return _Gap(going_on[0], going_on[1], change, sorted(ends[0] + ends[1], key=lambda cap: cap.sign))

    def _caps(self, k: int, towards: int) -> list[_Cap]:
        """Those of the pieces and holes of slice `k` that the slice beside it lacks."""
        beyond = self.regions[towards]
        shapely.prepare(beyond)
        caps = []
        for piece in () if self.regions[k].is_empty else shapely.get_parts(self.regions[k]):
            if not beyond.intersects(piece):
                caps.append(self._cap(piece, 1, k, towards))
                continue
            holes = (shapely.Polygon(ring) for ring in piece.interiors)
            caps += [self._cap(hole, -1, k, towards) for hole in holes if beyond.contains(hole)]
        return caps

    def _cap(self, piece: shapely.Polygon, sign: int, k: int, towards: int) -> _Cap:
        window = self.lattice.window(piece, max(np.abs(self.lattice.exact_mm)) + AROUND_CAP_MM)
        room = abs(self.heights[towards] - self.heights[k])
        radius = 2 * piece.area / piece.length
        distances = self.lattice.distances(piece, window)
        flat = _Cap(window, distances, sign, self.heights[k], room / 2, radius, None)
        behind = 2 * k - towards
        earlier = shapely.get_parts(self.regions[behind]) if 0 <= behind < len(self.regions) else ()
        if sign > 0:
            outlines = [shapely.Polygon(part.exterior) for part in earlier if part.intersects(piece)]
        else:
            outlines = [shapely.Polygon(ring) for part in earlier for ring in part.interiors]
        before = shapely.union_all([outline for outline in outlines if outline.intersects(piece)])
        if before.is_empty:
            return flat
        rim = shapely.line_interpolate_point(piece.exterior, np.arange(16) / 16, normalized=True)
        outwards = np.where(shapely.intersects(before, rim), 1, -1)
        widening = float(np.median(outwards * shapely.distance(before.boundary, rim)))
        if widening < NARROWING_MM:
            return flat
        # The sphere through this outline and the one before it.
        back = abs(self.heights[behind] - self.heights[k])
        depth = ((radius + widening) ** 2 - radius**2 + back**2) / (2 * back)
        apex = float(np.hypot(radius, depth)) - depth
        if apex > LATE_APEX * room:
            return flat
        return _Cap(window, distances, sign, self.heights[k], min(apex, 0.99 * room), radius, depth)


def _bend(change: Picture, thickness: float, moved: Picture, rise: float) -> NDArray:
    """The coefficient of the circle through this gap's two points and the far one of the gap below."""
    return (thickness * moved - change * rise) / (moved * (moved + change) + rise * (rise + thickness))
