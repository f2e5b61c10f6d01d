"""A structure as exact polygons on the slices of a scan, and what can be done to it slice by slice."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import shapely
from contourpy import FillType, contour_generator
from numpy.typing import NDArray

from nnunet_pelvic.geometry.contours import DECIMALS, Contours, plane_of_each_slice
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.trace import place, trace
from nnunet_pelvic.geometry.volume import Mask, Volume

NOTHING = shapely.Polygon()
SLIVER_MM = 0.02  # what is thinner than this is left by rounding, where two outlines run together
SPECK_MM2 = 0.01
PINHOLE_MM2 = 0.5  # a margin's islands and holes below this lie within its tolerance, and only clutter
SIMPLIFY_MM = 0.03
STAIRS_PIXELS = 0.6  # the Gaussian that takes the stairs out of a mask's outline

Regions = NDArray[np.object_]


@dataclass(frozen=True, eq=False, repr=False)
class Solid:
    """Attributes:
    regions: For each slice of `grid`, a polygon or several, in mm down the columns and along the rows from voxel 0.
    """

    regions: Regions
    grid: Grid

    @classmethod
    def nothing(cls, grid: Grid) -> Self:
        return cls(np.full(grid.shape[0], NOTHING), grid)

    @classmethod
    def of(cls, shape: Contours | Mask, grid: Grid) -> Self:
        """Contours keep their points. A mask gets a smooth outline around the same voxel centres."""
        contours = _smooth_outline(shape.on(grid)) if isinstance(shape, Mask) else shape
        polygons = [polygon for polygon in contours.polygons if len(polygon) >= 3]
        solid = cls.nothing(grid)
        if not polygons:
            return solid
        planes, plane_of_polygon = Contours(tuple(polygons)).planes(grid)
        points = grid.to_index(np.concatenate(polygons))[:, 1:] * grid.spacing[1:]
        owners = np.repeat(np.arange(len(polygons)), [len(polygon) for polygon in polygons])
        pieces = shapely.make_valid(shapely.polygons(shapely.linearrings(points, indices=owners)))
        filled = np.full(len(planes), NOTHING)
        for plane, piece in zip(plane_of_polygon, pieces, strict=True):
            area = without_slivers(piece)
            filled[plane] = area if filled[plane].is_empty else without_slivers(filled[plane] ^ area)
        sources = plane_of_each_slice(planes, grid)
        solid.regions[sources >= 0] = filled[sources[sources >= 0]]
        return solid

    @property
    def slices(self) -> NDArray[np.intp]:
        """Those that it lies on."""
        return np.flatnonzero(~shapely.is_empty(self.regions))

    @property
    def empty(self) -> bool:
        return not self.slices.size

    @property
    def volume_cc(self) -> float:
        return float(shapely.area(self.regions) @ self.grid.thicknesses) / 1000

    @property
    def centre(self) -> NDArray[np.float64]:
        """Its centre of volume in the plane of the slices. It must not be empty."""
        weights = shapely.area(self.regions) * self.grid.thicknesses
        centres = shapely.get_coordinates(shapely.centroid(self.regions[self.slices]))
        return np.average(centres, axis=0, weights=weights[self.slices])

    @property
    def skipped_slices(self) -> int:
        """How many slices lack it in gaps of one or two, with the structure going on across them."""
        below, above = self.slices[:-1], self.slices[1:]
        gaps = above - below - 1
        short = (gaps > 0) & (gaps <= 2)
        goes_on = shapely.intersects(self.regions[below[short]], self.regions[above[short]])
        return int(gaps[short][goes_on].sum())

    def contours(self) -> Contours:
        pieces, slices = shapely.get_parts(self.regions, return_index=True)
        rings, owners = shapely.get_rings(pieces, return_index=True)
        indices = [shapely.get_coordinates(ring)[:-1] / self.grid.spacing[1:] for ring in rings]
        placed = place(slices[owners].tolist(), indices, self.grid)
        return Contours(tuple(polygon.round(DECIMALS) for polygon in placed.polygons))  # as a file will have them

    def __or__(self, other: "Solid") -> "Solid":
        return self._with(shapely.union(self.regions, other.regions))

    def __and__(self, other: "Solid") -> "Solid":
        return self._with(shapely.intersection(self.regions, other.regions))

    def __sub__(self, other: "Solid") -> "Solid":
        return self._with(shapely.difference(self.regions, other.regions))

    def envelope(self, radius_mm: float | None = None) -> "Solid":
        """On each slice, all that a disc of this radius cannot reach from outside; without one, the convex hull."""
        if radius_mm is None:
            return self._with(shapely.convex_hull(self.regions))
        closed = self.nothing(self.grid)
        for k in self.slices:
            pieces = shapely.get_parts(self.regions[k].buffer(radius_mm))
            filled = shapely.union_all(shapely.polygons(shapely.get_exterior_ring(pieces)))
            closed.regions[k] = filled.buffer(-radius_mm)
        return closed | self

    def between(self, low_mm: float, high_mm: float) -> "Solid":
        """Only the slices at these distances from the first, both included."""
        kept = (self.grid.planes >= low_mm) & (self.grid.planes <= high_mm)
        return replace(self, regions=np.where(kept, self.regions, np.array(NOTHING)))

    def half(self, through: NDArray[np.float64], *, left: bool) -> "Solid":
        """What lies on one side of the sagittal plane through a point, which is given as `centre` is."""
        leftwards = np.array(self.grid.axes)[1:, 0]
        reach = 1e4 * leftwards * (1 if left else -1)
        along = np.array([-reach[1], reach[0]])
        side = shapely.Polygon(through + np.array([along, along + reach, reach - along, -along]))
        return self._with(shapely.intersection(self.regions, side))

    def in_image(self) -> "Solid":
        """Itself, if it lies wholly within the rows and columns of its grid; otherwise the part that does."""
        spacing = np.array(self.grid.spacing[1:])
        image = shapely.box(*(-spacing / 2), *((np.array(self.grid.shape[1:]) - 0.5) * spacing))
        if self.empty or image.buffer(SLIVER_MM).contains(shapely.box(*shapely.total_bounds(self.regions))):
            return self
        return self._with(shapely.intersection(self.regions, image))

    def _with(self, regions: Regions) -> "Solid":
        tidy = self.nothing(self.grid)
        for k in np.flatnonzero(~shapely.is_empty(regions)):
            tidy.regions[k] = without_slivers(regions[k])
        return tidy


def without_slivers(geometry: shapely.Geometry) -> shapely.Geometry:
    """Only its areas: without the points, lines, specks and hairline holes that are left where outlines touch."""
    if geometry.geom_type == "Polygon" and not shapely.get_num_interior_rings(geometry):
        return geometry if _is_substantial(geometry) else NOTHING
    kept = []
    for piece in shapely.get_parts(shapely.get_parts(geometry)):
        if _is_substantial(piece):
            holes = [ring for ring in piece.interiors if _is_substantial(shapely.Polygon(ring))]
            kept.append(shapely.Polygon(piece.exterior, holes))
    return kept[0] if len(kept) == 1 else shapely.MultiPolygon(kept)


def _is_substantial(piece: shapely.Geometry) -> bool:
    return bool(piece.area > max(SPECK_MM2, SLIVER_MM * piece.length / 2))


def below_zero(values: NDArray, corner: NDArray, pixel_mm: float) -> shapely.Geometry:
    """Where a picture is negative, interpolated between its pixels. The first of them lies at `corner`."""
    if not values.min() < 0:
        return NOTHING
    pieces = []
    tracer = contour_generator(z=values, fill_type=FillType.OuterOffset)
    for points, starts in zip(*tracer.filled(-np.inf, -1e-6), strict=True):  # type: ignore[misc]
        outer, *holes = np.split(np.asarray(points)[:, ::-1] * pixel_mm + corner, np.asarray(starts)[1:-1])
        if shapely.Polygon(outer).area > PINHOLE_MM2:
            pieces.append(shapely.Polygon(outer, [hole for hole in holes if shapely.Polygon(hole).area > PINHOLE_MM2]))
    return without_slivers(shapely.simplify(shapely.MultiPolygon(pieces), SIMPLIFY_MM, preserve_topology=False))


def _smooth_outline(mask: Mask) -> Contours:
    from scipy.ndimage import gaussian_filter

    if mask.empty:
        return Contours(())
    box = mask.padded_box(np.multiply(mask.grid.spacing, (0, 3, 3)))
    inside = mask.within(box)
    blurred = gaussian_filter(inside.astype(np.float32), STAIRS_PIXELS, mode="nearest", axes=(1, 2)) - 0.5
    field = np.where(inside, np.maximum(blurred, 0.1), np.minimum(blurred, -0.1))
    return trace(Volume(field, mask.grid.crop(box)))
