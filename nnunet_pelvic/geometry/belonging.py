"""Whether masks, or a second copy of a CT, belong to a scan."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import Grid, box_between
from nnunet_pelvic.geometry.volume import COMPARED_HU, Mask, Volume

ROUNDING_MM = 0.06  # exporters often round positions to 0.1 mm
LEAST_SHARE_INSIDE = 0.5  # of a mask that has voxels of its own kind
SAME_VALUE_HU = 20
MOST_SHARE_DIFFERENT = 0.002  # of the voxels of two copies that were not resampled
RESAMPLED_SCAN_CORRELATION = 0.97
COMPARED_POINTS = 200_000
LEAST_SHARE_COMPARED = 0.5  # of the smaller scan


def require_on_scan(shapes: Iterable[object], scan: Grid, source: object, *, vouched: bool = True) -> None:
    """Refuse masks that were made for another scan, or saved without their position. Contours are passed over.

    Args:
        source: Names where the masks come from.
        vouched: Whether something else says that they are this patient's: a shared folder, a case's name, or an equal
            CT. If so they may have voxels of their own. If not, their grid is the only evidence, and must be the CT's.
    """
    for mask in shapes:
        if not isinstance(mask, Mask):
            continue
        belongs = _lies_in(mask, scan) if vouched else _is_grid_of(mask.grid, scan)
        if not belongs:
            raise InputError(
                f"{source} does not fit the CT, so it has lost its position or belongs to another scan: it has "
                f"{mask.grid}, and the CT has {scan}. Check that it is this patient's, and save "
                "it with the CT's origin, spacing and direction."
            )


def _fills(grid: Grid, scan: Grid) -> bool:
    """Whether it is the scan's grid, or the same space in other voxels."""
    return any(grid.matches(whole, ROUNDING_MM) for whole in (scan, scan.even(), scan.with_shape(grid.shape)))


def _is_grid_of(grid: Grid, scan: Grid) -> bool:
    """Whole slices that merely lie within the scan are no evidence: any shorter scan from the same scanner could."""
    if _fills(grid, scan):
        return True
    start = np.round(scan.to_index(grid.origin))
    stop = start + grid.shape
    if (start < 0).any() or (stop > scan.shape).any() or grid.shape[1:] == scan.shape[1:]:
        return False
    return grid.matches(scan.crop(box_between(start, stop)), ROUNDING_MM)


def _lies_in(mask: Mask, scan: Grid) -> bool:
    grid = mask.grid
    if mask.empty or grid.matches(scan.even()):
        return True
    if sorted(grid.shape) == sorted(scan.shape):  # it was made voxel for voxel, so each must be in its place
        probes = np.array([*((k, 0, 0) for k in range(grid.shape[0])), np.subtract(grid.shape, 1)])
        return bool(np.abs(scan.to_index(grid.to_patient(probes)) - probes).max() < 0.5)
    corners = np.array(list(np.ndindex(2, 2, 2))) * mask.voxels.shape + mask.start - 0.5
    edges = scan.to_index(grid.to_patient(corners)) + 0.5
    length_inside = np.ptp(np.clip(edges, 0, scan.shape), axis=0)
    if np.allclose(edges, np.round(edges), atol=0.1):  # on the scan's own voxels: the CT may have been cropped since
        return bool((length_inside > 0.5).all())
    share_inside = length_inside / np.minimum(np.ptp(edges, axis=0), scan.shape)
    return bool(share_inside.min() >= LEAST_SHARE_INSIDE)


def same_scan(first: Volume, second: Volume) -> bool:
    """Whether two CTs show the same in the same place, though one may be cropped or resampled.

    Two patients can share a grid, so only the images can tell.
    """
    small, large = sorted((first.evened(), second.evened()), key=_space)
    step = max(round((small.array.size / COMPARED_POINTS) ** (1 / 3)), 1)
    values = small.array[::step, ::step, ::step]
    indices = np.indices(values.shape).reshape(3, -1).T * step
    at = large.grid.to_index(small.grid.to_patient(indices))
    inside = ((at > -0.5) & (at < np.subtract(large.grid.shape, 0.5))).all(axis=1)
    if inside.mean() < LEAST_SHARE_COMPARED:
        return False
    at = at[inside]
    ours = _comparable(values.ravel()[inside])
    same_spacing = np.allclose(small.grid.spacing, large.grid.spacing, rtol=0.01)
    on_centres = np.abs(at - np.round(at)).max() * min(large.grid.spacing) <= 2 * ROUNDING_MM
    if same_spacing and on_centres:
        theirs = _comparable(large.array[tuple(np.round(at).astype(int).T)])
        return bool(np.mean(np.abs(ours - theirs) > SAME_VALUE_HU) <= MOST_SHARE_DIFFERENT)
    from scipy.ndimage import map_coordinates

    theirs = _comparable(map_coordinates(large.array, at.T, np.float32, order=1, mode="nearest"))
    if not np.ptp(ours) or not np.ptp(theirs):
        return np.allclose(ours, theirs, atol=SAME_VALUE_HU)
    return bool(np.corrcoef(ours, theirs)[0, 1] >= RESAMPLED_SCAN_CORRELATION)


def _space(ct: Volume) -> float:
    return float(np.prod(ct.grid.shape) * np.prod(ct.grid.spacing))


def _comparable(values: NDArray) -> NDArray[np.float64]:
    return np.clip(values.astype(float), *COMPARED_HU)


def require_same_scan(theirs: Volume, ours: Volume, source: object) -> None:
    """Refuse structures whose own CT, `theirs`, is not the scan `ours`. `source` names where they come from."""
    if not same_scan(theirs, ours):
        raise InputError(
            f"{source} belongs to another scan: its CT does not show what this patient's CT shows in the same place. "
            "Give the structures that were made on this CT."
        )
