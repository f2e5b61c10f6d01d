"""The limits on a scan's geometry. They are judged from headers, before any memory is spent on voxels."""

import math

import numpy as np

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import Grid

MAX_VOXELS = 2**30  # 4,096 slices of 512 x 512
MAX_VOXELS_ALONG_AXIS = 8192
MIN_SPACING_MM = 0.05
MAX_SPACING_MM = 25.0
MAX_GAP_MM = 100.0  # between two slices
MAX_WIDTH_MM = 2000.0
MAX_LENGTH_MM = 5000.0
MAX_SPACE_M3 = 2.5
MAX_OFFSET_MM = 100_000.0  # from the origin of coordinates


def require_plausible(grid: Grid, source: object) -> None:
    """Refuse a canonical grid that no scanner or planning system makes. `source` names its file."""
    excess = _excess(grid)
    if excess is None and grid.uneven is not None:
        excess = _excess(grid.even())
    if excess:
        raise InputError(
            f"{source} has a geometry that no scan of a patient has: {excess}. Check its size, spacing, positions "
            "and their unit, and export it again."
        )


def _excess(grid: Grid) -> str | None:
    """The first limit that is passed."""
    if math.prod(grid.shape) > MAX_VOXELS or max(grid.shape) > MAX_VOXELS_ALONG_AXIS:
        size = " x ".join(map(str, grid.shape[::-1]))
        return f"{size} voxels, where the limit is {MAX_VOXELS:,} in all and {MAX_VOXELS_ALONG_AXIS:,} along one axis"
    for name, spacing in zip(("slices", "rows", "columns"), grid.spacing, strict=True):
        most = MAX_GAP_MM if name == "slices" else MAX_SPACING_MM  # phantoms are scanned in a few far slices
        if not MIN_SPACING_MM <= spacing <= most:
            return f"its {name} are {spacing:g} mm apart, where the limits are {MIN_SPACING_MM} and {most:g} mm"
    gap = np.diff(grid.planes).max(initial=0)
    if gap > MAX_GAP_MM:
        return f"two neighbouring slices are {gap:g} mm apart, where the limit is {MAX_GAP_MM:g} mm"
    length = grid.thicknesses.sum()
    if length > MAX_LENGTH_MM:
        return f"it is {length:g} mm long, where the limit is {MAX_LENGTH_MM:g} mm"
    widths = np.multiply(grid.shape, grid.spacing)[1:]
    if widths.max() > MAX_WIDTH_MM:
        return f"it is {widths.max():g} mm wide, where the limit is {MAX_WIDTH_MM:g} mm"
    space = length * widths.prod() / 1e9
    if space > MAX_SPACE_M3:
        return f"it covers {space:.3g} cubic metres, where the limit is {MAX_SPACE_M3}"
    offset = np.abs(grid.origin).max()
    if offset > MAX_OFFSET_MM:
        return f"it lies {offset:g} mm from the origin, where the limit is {MAX_OFFSET_MM:g} mm"
    return None
