"""The closed outlines of one ROI, from the items of its Contour Sequence."""

import re
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.dicom.elements import Elements, code, exactly, numbers, optional_number, raw
from nnunet_pelvic.geometry.contours import Contours
from nnunet_pelvic.geometry.limits import MAX_LENGTH_MM, MAX_OFFSET_MM, MAX_WIDTH_MM
from nnunet_pelvic.geometry.repeats import without_repeats

# Contour Geometric Types, without what separates their words.
CLOSED = ("CLOSEDPLANAR", "INTERPOLATEDPLANAR", "")
XOR = "CLOSEDPLANARXOR"
OPEN = "OPENPLANAR"
NO_AREA = ("POINT", "OPENNONPLANAR")
MAX_ACROSS_ROWS_MM = 8e6  # front to back and back again; a body outline on 2,000 slices has 2e6


def outlines(contours: list[Elements]) -> Contours | None:
    """None if there are only marks, such as points. Raises `ValueError` with the cause if the ROI is faulty."""
    kinds = [_letters(code(contour, "ContourGeometricType")) for contour in contours]
    plain, exclusive, lines = [], [], []
    for contour, kind in zip(contours, kinds, strict=True):
        if kind in NO_AREA:
            continue
        if kind not in (*CLOSED, XOR, OPEN):
            raise ValueError(f"a contour has the type {code(contour, 'ContourGeometricType')[:20]!r}")
        points = points_of(contour)
        if len(points) < 3:
            continue
        if kind == XOR:
            exclusive.append(points)  # here a repeat is meant to cancel
        elif kind == OPEN and not np.array_equal(points[0], points[-1]):
            lines.append(points)
        else:
            plain.append(points)
    if len(lines) > 1 or (lines and (plain or exclusive)):
        raise ValueError(f"{len(lines)} of its contours are open lines, which enclose nothing")
    if plain or exclusive:
        _require_within_limits(plain + exclusive)
        return Contours((*without_repeats(plain), *exclusive))
    return None if any(raw(contour, "ContourData") for contour in contours) else Contours(())


@lru_cache(16)
def _letters(kind: str) -> str:
    return re.sub("[ _]", "", kind.upper())


def points_of(contour: Elements) -> NDArray[np.float64]:
    values = numbers(contour, "ContourData")
    declared = optional_number(contour, "NumberOfContourPoints") or 0
    count = values.size // 3
    points_lost = declared > count + (count >= 3)  # some programs count a closing point that they do not write
    if values.size % 3 or points_lost:
        raise ValueError(f"a contour has {values.size} coordinates for {declared:.0f} points")
    points = values.reshape(-1, 3)
    if raw(contour, "ContourOffsetVector").strip():  # retired; it leads from the points to the middle of their slab
        return points + exactly(contour, "ContourOffsetVector", 3)
    return points


def _require_within_limits(polygons: list[NDArray[np.float64]]) -> None:
    coordinates = np.concatenate([polygon.T for polygon in polygons], axis=1)
    low, high = coordinates.min(axis=1), coordinates.max(axis=1)
    if np.abs([low, high]).max() > MAX_OFFSET_MM:
        raise ValueError(f"a contour lies more than {MAX_OFFSET_MM / 1000:g} m from the origin")
    for span, limit in zip(high - low, (MAX_WIDTH_MM, MAX_WIDTH_MM, MAX_LENGTH_MM), strict=True):
        if span > limit:
            raise ValueError(f"its contours span {span:g} mm, where the limit is {limit:g} mm")
    steps = np.abs(np.diff(coordinates[1]))
    steps[np.cumsum([len(polygon) for polygon in polygons[:-1]], dtype=int) - 1] = 0  # from one polygon to the next
    if steps.sum() > MAX_ACROSS_ROWS_MM:
        raise ValueError(f"its contours are longer than the limit of {MAX_ACROSS_ROWS_MM / 1e6:g} km")
