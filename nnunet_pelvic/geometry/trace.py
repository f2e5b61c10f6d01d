"""From voxels to contours, slice by slice. Filling the result at voxel centres gives the same voxels back.

A *ring* is an ``(n, 2)`` array of continuous row and column indices. Holes run the other way round than outer rings.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnunet_pelvic.geometry.contours import Contours
from nnunet_pelvic.geometry.grid import Grid, bounding_box
from nnunet_pelvic.geometry.volume import Mask, Volume

Ring = NDArray[np.float64]

# In pixels. A smooth outline stays CLEARANCE / sqrt(2) from every voxel centre, which is more than dropping points
# and rounding coordinates can move it, so no voxel changes sides.
CLEARANCE = 0.06
SIMPLIFY_TOLERANCE = 0.035


def trace_mask(mask: Mask) -> Contours:
    """Outlines along the voxels' edges: they enclose exactly the mask's area, with a point at each corner only."""
    rings = [(k, ring) for k, plane in enumerate(mask.voxels) for ring in _edge_rings(plane)]
    return place([k for k, _ in rings], [ring for _, ring in rings], mask.grid, mask.start)


def trace(field: Volume, level: float = 0.0) -> Contours:
    """Smooth outlines of ``field > level``, interpolated between voxel centres and closed at the edge of the grid."""
    inside = field.array > level
    slices: list[int] = []
    rings: list[Ring] = []
    for k in np.flatnonzero(inside.any(axis=(1, 2))).tolist():
        _, rows, columns = bounding_box(inside[k : k + 1])
        top, left = max(rows.start - 1, 0), max(columns.start - 1, 0)
        around = np.s_[k, top : rows.stop + 1, left : columns.stop + 1]
        found = _level_rings(field.array[around].astype(float) - level, inside[around])
        slices += [k] * len(found)
        rings += [ring + np.array([top, left]) for ring in found]
    return place(slices, _simplified(rings), field.grid)


def place(slices: Sequence[int], rings: Sequence[Ring], grid: Grid, start: ArrayLike = (0, 0, 0)) -> Contours:
    """Each ring on its slice, in patient coordinates. Indices count from `start`."""
    if not rings:
        return Contours(())
    lengths = [len(ring) for ring in rings]
    indices = np.column_stack([np.repeat(slices, lengths), np.concatenate(rings)]) + np.asarray(start)
    return Contours(tuple(np.split(grid.to_patient(indices), np.cumsum(lengths)[:-1])))


def _edge_rings(plane: NDArray[np.bool_]) -> Iterator[Ring]:
    """Along a grid line, corners pair up into edges; a ring takes horizontal and vertical ones in turn."""
    padded = np.zeros(np.add(plane.shape, 2), dtype=bool)
    padded[1:-1, 1:-1] = plane
    changes = padded[:, 1:] ^ padded[:, :-1]
    above, below = changes[:-1], changes[1:]
    diagonal = above & below & (padded[:-1, 1:] ^ padded[1:, 1:])
    # Where two pixels touch diagonally, each has its own corner: first the left one's, then the right one's.
    doubled = np.flatnonzero(diagonal)
    corners = np.sort(np.concatenate([np.flatnonzero(above ^ below), doubled, doubled]))
    rows, columns = np.divmod(corners, above.shape[1])
    filled = padded[rows + 1, columns + 1]  # the pixel below and to the right
    is_lower = (np.arange(len(corners)) % 2 == 0) == filled
    downwards = np.lexsort((is_lower, rows, columns))
    partners = np.empty_like(downwards)
    partners[downwards] = downwards.reshape(-1, 2)[:, ::-1].ravel()

    points, vertical = np.column_stack([rows, columns]) - 0.5, partners.tolist()
    seen = bytearray(len(corners) // 2)
    first = 0
    while (first := seen.find(0, first)) >= 0:
        ring, corner = [], 2 * first
        while not seen[corner // 2]:
            seen[corner // 2] = 1
            ring += [corner, corner ^ 1]
            corner = vertical[corner ^ 1]
        yield points[ring if filled[2 * first] else ring[::-1]]


def _level_rings(values: NDArray[np.float64], inside: NDArray[np.bool_]) -> list[Ring]:
    """The zero lines of `values`; each ring ends with its first point again."""
    from contourpy import LineType, contour_generator

    # No size is zero, infinite or NaN, so that every crossing lies strictly between two voxel centres.
    sizes = np.abs(values)
    largest = sizes.max(initial=0, where=np.isfinite(sizes)) or 1.0
    sizes = np.fmax(np.fmin(sizes / largest, 1), 1e-6)
    # Mirrored about the level, which closes an outline on the outer edge of the last voxels.
    signed = -np.pad(sizes, 1, mode="edge")
    signed[1:-1, 1:-1][inside] *= -1
    rings = []
    for line in contour_generator(z=signed, line_type=LineType.Separate).lines(0):
        points = np.asarray(line)[:, ::-1] - 1
        whole = np.round(points)
        offsets = points - whole
        moved = np.copysign(np.maximum(np.abs(offsets), CLEARANCE), offsets)
        rings.append(whole + np.where(np.abs(offsets) > 1e-9, moved, 0))
    return rings


def _simplified(rings: list[Ring]) -> list[Ring]:
    """Douglas-Peucker on all rings at once. They come with their first point repeated, and leave without."""
    if not rings:
        return []
    points = np.concatenate(rings) @ np.array([1, 1j])
    lengths = np.array([len(ring) for ring in rings])
    ends = np.cumsum(lengths) - 1
    keep = np.zeros(len(points), dtype=bool)
    for third in range(4):
        keep[ends - (lengths - 1) * third // 3] = True
    pending = np.flatnonzero(~keep)
    while pending.size:
        kept = np.flatnonzero(keep)
        following = np.searchsorted(kept, pending)
        begin = points[kept[following - 1]]
        chord, offset = points[kept[following]] - begin, points[pending] - begin
        distances = np.abs(offset - np.clip((offset / chord).real, 0, 1) * chord)
        farthest = np.zeros(len(kept))
        np.maximum.at(farthest, following, distances)
        unsettled = farthest[following] > SIMPLIFY_TOLERANCE
        chosen = np.flatnonzero(unsettled & (distances == farthest[following]))
        keep[pending[chosen[np.diff(following[chosen], prepend=-1) > 0]]] = True
        pending = pending[unsettled & ~keep[pending]]
    keep[ends] = False
    return np.split(np.column_stack([points.real, points.imag])[keep], np.cumsum(keep)[ends[:-1]])
