"""Outlines that an export holds more than once. Under the even-odd rule, a repeat would cancel its original."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.geometry.contours import SAME_PLANE_MM, Contours

ROUNDING_MM = 0.15  # positions are often rounded to 0.1 mm; a wall that is thinner than this was not drawn
MAX_SHIFT_MM = 1.0  # of a repeat from its original; less for outlines whose radius is under 4 mm
MAX_SAMPLES = 200_000  # along one outline


def without_repeats(polygons: Sequence[NDArray[np.float64]]) -> tuple[NDArray[np.float64], ...]:
    """Each outline once, wherever its repeats start, whichever way they run and however many points they have.

    A repeat follows its original closely and encloses the same area. A hole encloses less, by that of its wall.
    """
    distinct = tuple({polygon.tobytes(): polygon for polygon in map(_one_turn, polygons)}.values())
    if len(distinct) < 2:
        return distinct
    axes = Contours(distinct).axes()
    points = np.concatenate(distinct) @ axes.T
    starts = np.cumsum([0, *map(len, distinct[:-1])])
    outlines = np.split(points[:, 1:], starts[1:])
    repeats: set[int] = set()
    for earlier, later in _alike(np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)):
        if later not in repeats and _same_outline(outlines[earlier], outlines[later]):
            repeats.add(later)
    return tuple(polygon for index, polygon in enumerate(distinct) if index not in repeats)


def _one_turn(polygon: NDArray[np.float64]) -> NDArray[np.float64]:
    """A polygon that goes round the same points again and again, cut to its first turn."""
    stored = (polygon + 0.0).tobytes()  # which gives both zeros the same bytes
    point = stored[: polygon[0].nbytes]
    if stored.find(point, 3 * len(point), len(stored) // 2 + len(point)) < 0:  # nearly always, and quickly told
        return polygon
    for turn in np.flatnonzero(polygon[: len(polygon) // 2 + 1, 0] == polygon[0, 0]):
        if turn >= 3 and np.array_equal(polygon[turn:], polygon[:-turn]):
            return polygon[:turn]
    return polygon


def _planes(heights: NDArray[np.float64]) -> NDArray[np.intp]:
    """A number for each height's plane. Heights a rounding apart share one, unless the planes really are so close."""
    ordered = np.sort(heights)
    firsts = np.flatnonzero(np.diff(ordered, prepend=-np.inf) > ROUNDING_MM)
    depths = np.maximum.reduceat(ordered, firsts) - ordered[firsts]
    coarse = len(firsts) > 1 and np.diff(ordered[firsts]).min() > 4 * ROUNDING_MM
    if not coarse or depths.max() > 2 * ROUNDING_MM:
        firsts = np.flatnonzero(np.diff(ordered, prepend=-np.inf) > SAME_PLANE_MM)
    return np.searchsorted(ordered[firsts], heights, side="right")


def _alike(low: NDArray[np.float64], high: NDArray[np.float64]) -> Iterator[tuple[int, int]]:
    """Pairs of polygons on one plane whose boxes nearly agree, each in the file's order."""
    planes = _planes((low[:, 0] + high[:, 0]) / 2)
    boxes = np.hstack([low[:, 1:], high[:, 1:]])
    order = np.lexsort((boxes[:, 0], planes))
    for lag in range(1, len(order)):
        first, second = order[:-lag], order[lag:]
        near = (planes[first] == planes[second]) & (boxes[second, 0] - boxes[first, 0] <= MAX_SHIFT_MM)
        if not near.any():
            return
        near &= np.abs(boxes[first] - boxes[second]).max(axis=1) <= MAX_SHIFT_MM
        yield from zip(np.minimum(first, second)[near].tolist(), np.maximum(first, second)[near].tolist(), strict=True)


def _same_outline(one: NDArray[np.float64], other: NDArray[np.float64]) -> bool:
    from pykdtree.kdtree import KDTree

    areas = np.array([_area(one), _area(other)])
    length = (_distances_along(one)[-1] + _distances_along(other)[-1]) / 2
    if not areas.min() or np.ptp(areas) / length > ROUNDING_MM:
        return False
    radius = 2 * areas.min() / length
    reach = np.clip(radius / 4, ROUNDING_MM, MAX_SHIFT_MM)
    samples = [_sampled(outline, reach / 3) for outline in (one, other)]
    return all(KDTree(ours).query(theirs)[0].max() <= reach for ours, theirs in (samples, samples[::-1]))


def _area(outline: NDArray[np.float64]) -> float:
    following = np.roll(outline, -1, axis=0)
    return abs(float(outline[:, 0] @ following[:, 1] - outline[:, 1] @ following[:, 0])) / 2


def _distances_along(outline: NDArray[np.float64]) -> NDArray[np.float64]:
    """From the first point to each point, and lastly back to the first."""
    return np.append(0, np.hypot(*(np.roll(outline, -1, axis=0) - outline).T).cumsum())


def _sampled(outline: NDArray[np.float64], step: float) -> NDArray[np.float64]:
    along = _distances_along(outline)
    at = np.linspace(0, along[-1], min(int(along[-1] / step) + 2, MAX_SAMPLES))
    return np.column_stack([np.interp(at, along, np.append(values, values[0])) for values in outline.T])
